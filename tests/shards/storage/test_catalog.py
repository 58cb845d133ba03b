import gzip
import io
import os
import shutil
import struct
import tarfile
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from shards.helpers import flip, pack, sample, tar_bytes
from xxhash import xxh3_64_intdigest

from tensorway import VersionError
from tensorway.shards import Dataset, ShardError
from tensorway.shards.format import index, scan
from tensorway.shards.storage import disk
from tensorway.shards.storage.catalog import Catalog
from tensorway.shards.storage.sources import find_shards

ALL = list(map(sample, range(53)))


@pytest.fixture
def scans(monkeypatch):
    """The names of the shards that have been read whole."""
    names, real = [], scan.scan
    monkeypatch.setattr(scan, "scan", lambda name, *rest: names.append(name.rpartition("/")[2]) or real(name, *rest))
    return names


def drop_indexes(folder):
    for path in folder.glob("*.twindex"):
        path.unlink()


@pytest.mark.parametrize("index_dir", [None, "indexes"])
def test_a_payload_that_changed_under_the_same_headers_is_not_indexed_until_the_user_says(folder, tmp_path, index_dir):
    index_dir = index_dir and tmp_path / index_dir
    flip(folder / "shard-000001.tar", 2048 + 1536, keep_time=False)
    for _ in range(2):
        with pytest.raises(ShardError, match=r"shard-000001.tar is damaged.*index --force"):
            Dataset(folder, index_dir=index_dir)
    Catalog(index_dir, rebuild=True).open_all(find_shards(folder))
    assert Dataset(folder, index_dir=index_dir)[11]["cls"] == 1


def test_a_change_that_was_accepted_elsewhere_outranks_the_index_beside(folder, tmp_path):
    flip(folder / "shard-000001.tar", 2048 + 1536)
    Catalog(tmp_path / "indexes", rebuild=True).open_all(find_shards(folder))
    assert Dataset(folder, index_dir=tmp_path / "indexes")[11]["cls"] == 1


def test_a_member_that_was_edited_and_archived_again_gets_a_new_index(tmp_path):
    for time, text in [(1, "one"), (2, "two")]:
        with tarfile.open(tmp_path / "x.tar", "w") as archive:
            for key in "abc":
                info = tarfile.TarInfo(f"{key}.txt")
                info.size, info.mtime = 3, time if key == "b" else 0
                archive.addfile(info, io.BytesIO(text.encode() if key == "b" else b"..."))
        os.utime(tmp_path / "x.tar", (time, time))
        assert Dataset(tmp_path)["b"]["txt"] == text


def test_openers_that_start_together_index_each_shard_once(folder, scans):
    drop_indexes(folder)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: list(Dataset(folder)), range(4))) == [ALL] * 4
    assert sorted(scans) == [f"shard-00000{number}.tar" for number in range(6)]
    assert len(list(folder.iterdir())) == 12


def test_an_index_moves_with_its_shard(folder, tmp_path, scans):
    assert list(Dataset(shutil.copytree(folder, tmp_path / "copy"))) == ALL
    assert not scans


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_stale_index_is_rebuilt(tmp_path, caplog, keeps_time):
    path = tmp_path / "x.tar"
    path.write_bytes(tar_bytes([("a.txt", b"1")]))
    os.utime(path, (1, 1))
    Dataset(path)
    path.write_bytes(tar_bytes([("bb.txt", b"22")]))
    if keeps_time:
        os.utime(path, (1, 1))
    assert list(Dataset(path)) == [{"__key__": "bb", "txt": "22"}]
    assert "x.tar has changed since it was indexed" in caplog.text


def test_damage_to_any_part_of_an_index_gets_it_rebuilt(folder):
    path = folder / "shard-000001.tar.twindex"
    whole = path.read_bytes()
    for offset in range(0, len(whole), 8):
        flip(path, offset)
        assert list(Dataset(folder / "shard-000001.tar")) == ALL[10:20]
        assert path.read_bytes() == whole
    for size in (0, 10, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert list(Dataset(folder)) == ALL


def test_a_newer_index_is_refused(folder):
    path = folder / "shard-000000.tar.twindex"
    rest = struct.pack("<I", 3) + path.read_bytes()[20:]
    path.write_bytes(b"TWINDEX\0" + struct.pack("<Q", xxh3_64_intdigest(rest)) + rest)
    with pytest.raises(VersionError, match="format version 3"):
        Dataset(folder)


@pytest.mark.parametrize("has_index_dir", [False, True])
def test_read_only_data_is_indexed_elsewhere_once(folder, tmp_path, home, scans, has_index_dir):
    drop_indexes(folder)
    folder.chmod(0o555)
    index_dir = tmp_path / "indexes" if has_index_dir else None
    assert list(Dataset(folder, index_dir=index_dir)) == list(Dataset(folder, index_dir=index_dir)) == ALL
    assert len(scans) == len(list(folder.iterdir())) == len(list((index_dir or home).rglob("*.twindex"))) == 6


def test_a_compressed_shard_is_unpacked_once_and_again_if_need_be(tmp_path, home, scans):
    path = tmp_path / "x.tgz"
    path.write_bytes(gzip.compress(tar_bytes([("a.txt", b"1")])))
    assert Dataset(path)[0] == Dataset(path)[0] == {"__key__": "a", "txt": "1"}
    assert len(scans) == 1
    [copy] = home.rglob("*.twcopy")
    copy.unlink()
    assert Dataset(path)[0]["txt"] == "1"
    path.write_bytes(gzip.compress(tar_bytes([("a.txt", b"changed")])))
    assert Dataset(path)[0]["txt"] == "changed"
    assert list(home.rglob("*.twcopy")) == [copy]


def test_an_index_that_points_outside_its_shard_is_refused(folder):
    path = folder / "shard-000000.tar.twindex"
    builder, header = index.Builder(), index.load(path).header
    builder.add(b"a", ("__key__", "bin"), [0, 1, xxh3_64_intdigest(b"0"), header.data_bytes - 9, 500, 0])
    forged = builder.finish(probe_offset=header.probe_offset, probe=header.probe, data_bytes=header.data_bytes)
    with disk.replacing(path, mtime_ns=path.stat().st_mtime_ns) as file:
        forged.write(file)
    with pytest.raises(ShardError, match="does not fit"):
        Dataset(folder)[0]


def test_an_index_whose_count_of_fields_is_off_by_a_whole_byte_is_refused(tmp_path):
    path = pack(tmp_path, 64) / "shard-000000.tar.twindex"
    forge(path, {"layouts": [["__key__", *"abcdef"]]})
    with pytest.raises(ShardError, match="does not fit"):
        Dataset(tmp_path)


def forge(path, change_header=None, change_body=lambda body: body):
    """Changes an index, and gives it the checksum and the time that make it look sound."""
    data, time = path.read_bytes(), path.stat().st_mtime_ns
    end = 24 + int.from_bytes(data[20:24], "little")
    header = msgspec.msgpack.encode(msgspec.msgpack.decode(data[24:end]) | (change_header or {}))
    summed = struct.pack("<II", 1, len(header)) + header + change_body(data[end:])
    path.write_bytes(data[:8] + struct.pack("<Q", xxh3_64_intdigest(summed)) + summed)
    os.utime(path, ns=(time, time))


@pytest.mark.parametrize("layout", [["a", "bin", "cls"], ["__key__", "bin", "bin"], ["__key__", "bin", "\\"]])
def test_an_index_with_impossible_names_is_rebuilt(folder, layout):
    forge(folder / "shard-000000.tar.twindex", {"layouts": [layout]})
    assert list(Dataset(folder)) == ALL


@pytest.mark.parametrize(
    ("part", "change"),
    [("keys", lambda body: body[:-1]), ("keys", lambda body: body + b"\0"), ("columns", lambda body: b"\1" + body[1:])],
)
def test_an_index_that_contradicts_itself_is_refused(folder, part, change):
    forge(path := folder / "shard-000000.tar.twindex", change_body=change)
    with pytest.raises(ShardError, match=r"000000.tar.twindex contradicts itself.*--force"):
        getattr(index.load(path), part)()


def test_an_index_goes_elsewhere_if_its_place_is_taken(folder, home):
    drop_indexes(folder)
    (folder / "shard-000000.tar.twindex").mkdir()
    assert list(Dataset(folder)) == ALL
    assert len(list(home.rglob("*.twindex"))) == 1
