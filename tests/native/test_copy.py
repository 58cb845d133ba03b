import ctypes
import functools
import os
import platform
import random
from pathlib import Path

import pytest

import tensorway
from support import KIB, MIB, Program, value
from tensorway import _native, host

SUM_ONLY, COPY, STREAM = range(3)
KERNELS = _native.kernels()
TABLE = [functools.reduce(lambda crc, _: crc >> 1 ^ (0x82F63B78 * (crc & 1)), range(8), n) for n in range(256)]


def by_the_book(data, crc):
    crc ^= 0xFFFFFFFF
    for byte in data:
        crc = TABLE[(crc ^ byte) & 255] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def run_kernel(name, mode, data, crc=0, to_offset=0, from_offset=0):
    """Returns the checksum, and checks that exactly the right bytes were written."""
    source = ctypes.create_string_buffer(bytes(from_offset) + data)
    target = ctypes.create_string_buffer(b"\xee" * (to_offset + len(data) + 200))
    addresses = ctypes.addressof(target) + to_offset, ctypes.addressof(source) + from_offset
    crc = _native.run_kernel(KERNELS.index(name), mode, crc, *addresses, len(data))
    written = b"\xee" * len(data) if mode == SUM_ONLY else data
    assert target.raw[:-1] == b"\xee" * to_offset + written + b"\xee" * 200
    return crc


def test_the_cpus_instructions_are_used_where_it_has_them():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512f", "vpclmulqdq"}, "vpclmulqdq": {"avx2", "vpclmulqdq"}, "sse4.2": {"sse4_2"}}
    if platform.machine() == "aarch64":
        needs = {"armv8-crc": {"crc32"}}
    assert [*(name for name, needed in needs.items() if needed <= flags), "portable"] == KERNELS


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("mode", [SUM_ONLY, COPY, STREAM])
def test_every_kernel_computes_crc32c_at_every_length_and_alignment(kernel, mode):
    assert run_kernel(kernel, mode, b"123456789") == 0xE3069283
    chance = random.Random(1)
    for size in [*range(1100), *chance.sample(range(1100, 9000), 60)]:
        data, seed = chance.randbytes(size), chance.getrandbits(32)
        assert run_kernel(kernel, mode, data, seed, chance.randrange(64), chance.randrange(64)) == by_the_book(
            data, seed
        )


def test_kernels_agree_on_a_large_buffer():
    data = value("large", 5 * MIB + 77)
    assert len({run_kernel(kernel, mode, data, 7, 3, 5) for kernel in KERNELS for mode in range(3)}) == 1


def test_a_checksum_joined_from_threads_and_pieces_equals_the_sequential_one(node):
    chance = random.Random(2)

    def in_pieces(view):
        cuts = sorted(chance.randrange(len(view) + 1) for _ in range(chance.randrange(chance.choice([40, 4000]))))
        return [view[start:end] for start, end in zip([0, *cuts], [*cuts, len(view)], strict=True)]

    with (
        tensorway.connect(node.address, transport="shm") as shm,
        tensorway.connect(node.address, transport="tcp") as tcp,
    ):
        for number in range(20):
            values = [value((number, n), chance.choice([9, KIB, 200 * KIB, 2 * MIB]) + n) for n in range(4)]
            buffers = [bytearray(len(each)) for each in values]
            writer, reader = (shm, tcp) if number % 2 else (tcp, shm)
            assert writer.put(list("abcd"), [in_pieces(memoryview(each)) for each in values]).ok
            assert reader.get_into(list("abcd"), [in_pieces(memoryview(each)) for each in buffers]).ok
            assert buffers == values


@pytest.mark.parametrize("cpus", [1, 2])
def test_helper_threads_stay_within_the_cpu_allowance(node, cpus):
    if host.cpu_allowance() < cpus:
        pytest.skip("this machine has one CPU")
    source = """
        import psutil
        os.sched_setaffinity(0, map(int, sys.argv[2:]))
        assert tensorway.connect(sys.argv[1]).put(["k"], [bytes(16 << 20)]).ok
        print(psutil.Process().num_threads())
    """
    with Program(source, node.address, *sorted(os.sched_getaffinity(0))[:cpus]) as program:
        assert program.read() == str(cpus)
