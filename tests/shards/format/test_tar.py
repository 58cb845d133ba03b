"""Tars as other programs write them, whole and damaged."""

import bz2
import gzip
import lzma
import random
import subprocess
import tarfile
import tracemalloc

import pytest
import webdataset
from shards.helpers import flip, tar_bytes

from tensorway import UsageError
from tensorway.shards import Dataset, ShardError
from tensorway.shards.format import tar
from tensorway.shards.format.stream import zstd

MEMBERS = [("a.cls", b"1"), ("a.txt", b"one"), ("b.cls", b"2"), ("b.txt", b"two")]
SAMPLES = [{"__key__": "a", "cls": 1, "txt": "one"}, {"__key__": "b", "cls": 2, "txt": "two"}]


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / f"{len(list(tmp_path.glob('*.tar')))}.tar"
        path.write_bytes(data)
        return list(Dataset(path))

    return read


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_long_unicode_and_empty_members_read_as_in_webdataset(tmp_path, form, compress):
    keys = ["BZh", "d" * 90 + "/" + "e" * 60, "v1.2/größe-猫", *(["n" * 300] if form != tarfile.USTAR_FORMAT else [])]
    members = [(f"{key}.{suffix}", data) for key in keys for suffix, data in (("Seg.PNG", b"x" * 513), ("bin", b""))]
    path = tmp_path / "x.tar"
    path.write_bytes(compress(tar_bytes([("README", b"no dot"), ("__meta__/a.txt", b"no sample"), *members], form)))
    theirs = [
        {name: value for name, value in sample.items() if name not in ("__url__", "__local_path__")}
        for sample in webdataset.WebDataset([str(path)], shardshuffle=False)
    ]
    data = Dataset(path)
    assert list(data) == theirs == [{"__key__": key, "seg.png": b"x" * 513, "bin": b""} for key in keys]
    assert [data[key] for key in keys] == theirs


def test_a_name_that_is_not_utf8_is_kept(read):
    assert read(tar_bytes([("caf\udce9.b\udce9n", b"1")])) == [{"__key__": "caf\udce9", "b\udce9n": b"1"}]


def test_macos_litter_is_ignored_at_any_depth(read):
    litter = ["._a.cls", ".DS_Store", "x/.DS_Store", "x/y/._b.txt", "__MACOSX/a.cls", "./x/__MACOSX/y/b.txt"]
    assert read(tar_bytes([MEMBERS[0], *((name, b"junk") for name in litter), *MEMBERS[1:]])) == SAMPLES


@pytest.mark.parametrize("dotted", [(0, 1, 2, 3), (0, 3)])
def test_a_leading_dot_folder_is_no_part_of_the_key(read, dotted):
    assert read(tar_bytes([("./" * (at in dotted) + name, data) for at, (name, data) in enumerate(MEMBERS)])) == SAMPLES


def test_scattered_members_are_grouped(read):
    members = [MEMBERS[1], MEMBERS[2], ("filler", bytes(100_000)), MEMBERS[0], MEMBERS[3]]
    assert read(tar_bytes(members)) == SAMPLES


@pytest.mark.parametrize("form", ["gnu", "posix", "ustar", "v7"])
def test_what_the_tar_command_makes_of_a_folder_with_links(tmp_path, read, form):
    source = tmp_path / "source"
    (source / "sub").mkdir(parents=True)
    for name, data in MEMBERS:
        (source / name).write_bytes(data)
    (source / "sub/c.cls").hardlink_to(source / "a.cls")
    (source / "sub/c.txt").symlink_to("../link")
    (source / "link").symlink_to("here/b.txt")
    (source / "here").symlink_to(".")
    data = subprocess.run(["tar", "-c", f"--format={form}", "-C", source, "."], capture_output=True, check=True).stdout
    expected = [*SAMPLES, {"__key__": "sub/c", "cls": 1, "txt": "two"}]
    assert sorted(read(data), key=lambda sample: sample["__key__"]) == expected


@pytest.mark.parametrize("target", ["/etc/hostname", "../a.txt", "gone.txt", "c.txt", "a.txt/b.txt"])
@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_that_leads_to_no_member_is_an_error(read, kind, target):
    with pytest.raises(ShardError, match=r"offset 4096: 'c.txt' is a link to"):
        read(tar_bytes([*MEMBERS, ("c.txt", kind, target)]))


def test_every_cut_before_the_end_marker_is_named_with_its_offset(read):
    whole = tar_bytes(MEMBERS)
    for size in [0, 1, 300, 512, 513, 1023, 1024, 1100, 2048, 4095, 4096, 4100]:
        with pytest.raises(ShardError, match=rf"\.tar cannot be read at offset {size // 1024 * 1024}: "):
            read(whole[:size])


def zstd_with_checksum(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd_with_checksum])
def test_a_cut_or_damaged_compressed_shard_is_named_and_leaves_no_copy(read, home, compress):
    data = compress(tar_bytes([("a.bin", random.Random(0).randbytes(5000))]))
    for bad in (data[:-5], data[:2000], data[:2000] + bytes([data[2000] ^ 1]) + data[2001:]):
        with pytest.raises(ShardError, match=r"\.tar cannot be read at offset \d+ of the unpacked data"):
            read(bad)
    assert not [path for path in home.rglob("*") if path.is_file()]


@pytest.mark.parametrize("offset", [0, 124, 150, 156, 400])
def test_a_damaged_header_is_named_with_its_offset(tmp_path, offset):
    path = tmp_path / "x.tar"
    path.write_bytes(tar_bytes(MEMBERS))
    assert list(Dataset(path)) == SAMPLES
    flip(path, 2048 + offset, keep_time=False)
    with pytest.raises(ShardError, match=r"x.tar cannot be read at offset 2048: a tar header is damaged"):
        Dataset(path)


def test_zeros_in_place_of_data_are_not_taken_for_the_end(read):
    whole = tar_bytes(MEMBERS)
    with pytest.raises(ShardError, match="offset 2048: a tar header is damaged"):
        read(whole[:2048] + bytes(512) + whole[2560:])
    with pytest.raises(ShardError, match="offset 2048: it has a hole"):
        read(whole[:2048] + bytes(5 << 20))


def test_tars_joined_by_cat_are_read_whole(read):
    assert read(tar_bytes(MEMBERS[:2]) + tar_bytes(MEMBERS[2:])) == SAMPLES
    assert read(gzip.compress(tar_bytes(MEMBERS[::2])) + gzip.compress(tar_bytes(MEMBERS[1::2]))) == SAMPLES
    assert read(tar_bytes(MEMBERS) * 2) == SAMPLES * 2


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_compressed_streams_may_be_padded_as_by_bsdtar_and_none_is_passed_over(read, compress):
    first, second = compress(tar_bytes(MEMBERS[:2])), compress(tar_bytes(MEMBERS[2:]))
    for padding in (bytes(4), bytes(100_000)):
        assert read(first + padding + second + padding) == SAMPLES
    with pytest.raises(ShardError, match="cut or damaged"):
        read(first + b"?" + second[1:])


def test_a_member_twice_in_one_sample_is_named(read):
    with pytest.raises(ShardError, match=r"offset 4096: 'a.CLS' comes twice in the sample 'a'"):
        read(tar_bytes([*MEMBERS, ("a.CLS", b"3")]))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
@pytest.mark.parametrize("size", [1 << 31, 1 << 70])
def test_a_declared_size_takes_no_memory(read, kind, size, compress):
    info = tarfile.TarInfo("a.bin")
    info.size, info.type = size, kind
    tracemalloc.start()
    try:
        with pytest.raises(ShardError, match=f"offset 0.* declares {size:,} bytes"):
            read(compress(info.tobuf(tarfile.GNU_FORMAT) + bytes(2048)))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, zstd.compress])
@pytest.mark.parametrize("members", [1, 1000])
def test_a_shard_that_unpacks_past_the_limit_is_refused_and_leaves_no_copy(read, home, monkeypatch, compress, members):
    monkeypatch.setattr("tensorway.shards.format.stream.ALWAYS_UNPACKED_BYTES", 1 << 20)
    monkeypatch.setattr("tensorway.shards.format.stream.MAX_UNPACKED_RATIO", 10)
    with pytest.raises(ShardError, match=r"limit .* is 1 MiB unpacked.*unpack it yourself"):
        read(compress(tar_bytes([(f"{key}.bin", bytes((2 << 20) // members)) for key in range(members)])))
    assert not [path for path in home.rglob("*") if path.is_file()]


def test_a_sparse_member_is_refused(tmp_path, read):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(1 << 20)
    for form in ("gnu", "posix"):
        command = ["tar", "-c", "--sparse", f"--format={form}", "-C", tmp_path, "a.bin"]
        with pytest.raises(ShardError, match=r"sparse member.*--no-read-sparse"):
            read(subprocess.run(command, capture_output=True, check=True).stdout)


def test_what_is_no_tar_or_has_no_samples_is_said_to_be_so(read):
    with pytest.raises(ShardError, match="not a tar"):
        read(b"<html>Not Found</html>" * 100)
    with pytest.raises(UsageError, match="no samples"):
        read(tar_bytes([]))


def test_random_damage_never_passes_for_fewer_samples(read):
    chance = random.Random(0)
    whole = tar_bytes([(f"{'k' * 120}{number}.bin", b"x" * 512) for number in range(3)], tarfile.PAX_FORMAT)
    for _ in range(60):
        data = bytearray(whole)
        data[chance.choice([0, 1024, 2048, 3072, 5120]) + chance.randrange(512)] ^= 1 << chance.randrange(8)
        try:
            assert len(read(bytes(data))) == 3
        except ShardError:
            continue


def test_a_member_too_large_for_ustar_gets_a_pax_size(tmp_path):
    header, _ = tar.file_header(b"a.bin", 9 << 30)
    with (tmp_path / "x.tar").open("wb") as file:
        file.write(header)
    with tarfile.open(tmp_path / "x.tar") as archive:
        assert (archive.firstmember.name, archive.firstmember.size) == ("a.bin", 9 << 30)
