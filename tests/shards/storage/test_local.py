import gc
import os
import random
import resource
import signal
from pathlib import Path

import pytest
from shards.helpers import flip, pack, sample

from support import Program
from tensorway.shards import Dataset, ShardError, Writer

ALL = list(map(sample, range(53)))


def test_a_shard_that_changes_under_an_open_dataset_is_named(folder):
    data = Dataset(folder)
    assert data[0] == ALL[0]
    os.truncate(folder / "shard-000000.tar", 3000)
    with pytest.raises(ShardError, match=r"shard-000000.tar was cut at offset"):
        data[5]
    pack(folder, 30, max_samples=7)
    with pytest.raises(ShardError, match=r"shard-000001.tar has changed"):
        data[15]


@pytest.fixture
def warm(monkeypatch):
    """Nothing is mapped after a read from the disk, which may be of a library's code."""
    monkeypatch.setattr("tensorway.shards.storage.local._blocks_read", lambda: 0)


def test_mapped_reads_leave_the_programs_own_sigbus_handler_in_place(tmp_path, warm):
    path = pack(tmp_path / "data", 42) / "shard-000000.tar"
    data, caught = Dataset(path), []
    before = signal.signal(signal.SIGBUS, lambda *_: caught.append(True))
    try:
        assert list(data) == list(data) == ALL[:42]
        os.truncate(path, 0)
        for _ in range(2):
            with pytest.raises(ShardError, match="was cut at offset"):
                data.__getitems__(range(42))
        assert not caught
        signal.raise_signal(signal.SIGBUS)
        assert caught
    finally:
        signal.signal(signal.SIGBUS, before)


@pytest.mark.parametrize("size", [3000, 40 * 2048 + 600])
def test_a_cut_under_a_mapped_shard_is_an_error_and_not_a_crash_or_zeros(tmp_path, size, warm):
    path = pack(tmp_path / "data", 42) / "shard-000000.tar"
    data = Dataset(path)
    assert list(data) == list(data) == ALL[:42]
    assert str(path) in Path("/proc/self/maps").read_text()
    os.truncate(path, size)
    with pytest.raises(ShardError, match=f"was cut at offset {size}"):
        data.__getitems__(range(41))
    del data
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("offset", [2, 600, 1536], ids=["key", "payload", "label"])
def test_a_flipped_bit_is_never_delivered(folder, offset, warm):
    data = Dataset(folder)
    assert list(data) == list(data) == ALL
    flip(folder / "shard-000001.tar", 2048 + offset)
    for read in (lambda: data[11], lambda: list(data), lambda: list(Dataset(folder))):
        with pytest.raises(
            ShardError, match=rf"shard-000001.tar differs from its index at offset {2048 + offset // 512 * 512}"
        ):
            read()
    assert data[12] == ALL[12]


def test_members_of_every_size_pass_their_checksums_in_any_order(tmp_path):
    chance = random.Random(0)
    sizes = [*range(330), 1023, 1024, 1025, 1088, 2048, 2049, 16 << 10, 100_001]
    samples = [{"__key__": str(size), "bin": chance.randbytes(size)} for size in sizes]
    with Writer(tmp_path) as out:
        for each in samples:
            out.write(each)
    data, order = Dataset(tmp_path), chance.choices(range(len(sizes)), k=1000)
    assert list(data) == samples
    assert data.__getitems__(order) == [samples[number] for number in order]


@pytest.mark.parametrize("damaged", [[0], [3], [4], [23], [9, 20]])
def test_a_read_that_threads_share_is_whole_or_names_its_first_damaged_member(tmp_path, damaged):
    chance = random.Random(0)
    samples = [{"__key__": str(number), "bin": chance.randbytes(300_000)} for number in range(24)]
    with Writer(tmp_path) as out:
        for each in samples:
            out.write(each)
    data, path = Dataset(tmp_path), tmp_path / "shard-000000.tar"
    assert data.__getitems__(range(24)) == samples
    offsets = [path.read_bytes().index(samples[number]["bin"]) for number in damaged]
    for offset in offsets:
        flip(path, offset + 299_999)
    with pytest.raises(ShardError, match=f"differs from its index at offset {offsets[0]}"):
        data.__getitems__(range(24))


def test_samples_read_alike_from_a_cold_cache(folder):
    data = Dataset(folder)
    for _ in range(3):
        for path in folder.glob("*.tar"):
            with path.open() as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert list(data) == ALL


def test_more_shards_than_descriptors_and_no_torch(tmp_path):
    source = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, {resource.getrlimit(resource.RLIMIT_NOFILE)[1]}))
        sys.modules["torch"] = sys.modules["lightning"] = None
        from tensorway import shards
        with shards.Writer(sys.argv[1], max_samples=1) as out:
            for number in range(100):
                out.write({{"__key__": str(number), "pyd": [number]}})
        print([sample["pyd"][0] for sample in shards.Dataset(sys.argv[1])] == list(range(100)))
        for name in ("Loader", "DataModule"):
            try:
                getattr(shards, name)
            except tensorway.MissingExtraError as error:
                print(error.args[1])
    """
    with Program(source, tmp_path / "data") as program:
        assert [program.read() for _ in range(3)] == ["True", "torch", "lightning"]
