"""Sources, random access, and the life of an index."""

import gc
import gzip
import os
import pickle
import resource
import shutil
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
from shards.helpers import flip, pack, sample, tar_bytes
from xxhash import xxh3_64_intdigest

from support import Program
from tensorway import UsageError, VersionError
from tensorway.shards import Dataset, ShardError, disk, index, scan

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


def test_samples_come_by_number_and_by_key(folder):
    data = Dataset(folder)
    assert (len(data), list(data)) == (53, ALL)
    assert [data[0], data[17], data[-1], data["00031"]] == [ALL[0], ALL[17], ALL[52], ALL[31]]
    assert ("00031" in data, "31" in data) == (True, False)
    assert pickle.loads(pickle.dumps(data))["00007"] == ALL[7]
    assert Dataset(folder, decode=False)[3] == {**ALL[3], "cls": b"3"}
    with pytest.raises(IndexError):
        data[53]
    with pytest.raises(KeyError):
        data["missing"]


def test_a_key_in_two_shards_is_no_address(tmp_path):
    data = Dataset([pack(tmp_path / "a", 2), pack(tmp_path / "b", 2)])
    assert list(data) == ALL[:2] * 2
    with pytest.raises(UsageError, match="samples 1 and 3"):
        data["00001"]


def test_every_kind_of_source(folder):
    for source, expected in [
        (folder / "shard-000001.tar", ALL[10:20]),
        (f"{folder}/*", ALL),
        (f"{folder.parent}/**/shard-00000[12].tar", ALL[10:30]),
        (f"file://{folder}/shard-{{000000..000005}}.tar", ALL),
        (f"{folder}/shard-00000{{5,0}}.tar", ALL[50:] + ALL[:10]),
        ((folder / f"shard-00000{number}.tar" for number in (1, 0)), ALL[10:20] + ALL[:10]),
    ]:
        assert list(Dataset(source)) == expected
    assert list(Dataset(folder.rename(folder.with_name("odd [1] {a,b} *")))) == ALL


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{0}/*.tgz", "No shard matches .*tgz"),
        ("{0}/shard-{{000004..000006}}.tar", "No shard matches .*shard-000006.tar"),
        ("{0}/..", "holds no .tar files"),
        ("{0}/shard-00000{{1,1}}.tar", "twice"),
        ("{0}/{{0..99999}}-{{0..99999}}.tar", "limit"),
        ("pipe:cat {0}/shard-000000.tar", "at random"),
        ("nonesuch://bucket/x.tar", "fsspec cannot open"),
        ("", "at random"),
    ],
)
def test_a_bad_source_is_named(folder, source, message):
    with pytest.raises(UsageError, match=message):
        Dataset(source.format(folder))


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
    rest = struct.pack("<I", 2) + path.read_bytes()[20:]
    path.write_bytes(b"TWINDEX\0" + struct.pack("<Q", xxh3_64_intdigest(rest)) + rest)
    with pytest.raises(VersionError, match="format version 2"):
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
    monkeypatch.setattr("tensorway.shards.local._blocks_read", lambda: 0)


@pytest.mark.parametrize("size", [3000, 40 * 2048 + 600])
def test_a_cut_under_a_mapped_shard_is_an_error_and_not_a_crash_or_zeros(tmp_path, size, warm):
    path = pack(tmp_path / "data", 42) / "shard-000000.tar"
    data = Dataset(path)
    assert list(data) == list(data) == ALL[:42]
    assert str(path) in Path("/proc/self/maps").read_text()
    os.truncate(path, size)
    with pytest.raises(ShardError, match="was cut at offset"):
        data.__getitems__(range(41))
    del data
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_mapped_reads_leave_the_programs_own_sigbus_handler_in_place(tmp_path, warm):
    path = pack(tmp_path / "data", 42) / "shard-000000.tar"
    data, caught = Dataset(path), []
    before = signal.signal(signal.SIGBUS, lambda *_: caught.append(True))
    try:
        assert list(data) == list(data) == ALL[:42]
        assert str(path) in Path("/proc/self/maps").read_text()
        os.truncate(path, 0)
        for _ in range(2):
            with pytest.raises(ShardError, match="was cut at offset"):
                data.__getitems__(range(42))
        assert not caught
        signal.raise_signal(signal.SIGBUS)
        assert caught
    finally:
        signal.signal(signal.SIGBUS, before)


def test_samples_read_alike_from_a_cold_cache(folder):
    data = Dataset(folder)
    for _ in range(3):
        for path in folder.glob("*.tar"):
            with path.open() as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert list(data) == ALL


def test_an_index_that_points_outside_its_shard_is_refused(folder):
    path = folder / "shard-000000.tar.twindex"
    builder, header = index.Builder(), index.load(path).header
    builder.add(b"a", ("__key__", "bin"), [0, 1, 0, header.tar_bytes - 9, 500, 0])
    forged = builder.finish(probe_offset=header.probe_offset, probe=header.probe, tar_bytes=header.tar_bytes)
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
