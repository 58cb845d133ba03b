import os
import resource
import subprocess
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from shards.helpers import pack, sample

from support import Program
from tensorway import UsageError
from tensorway.shards import Dataset, ShardError, Writer

KEYS = ["a", "v1.2/größe", "d" * 90 + "/" + "e" * 60, "n" * 200]


def rich_sample(key):
    return {
        "__key__": key,
        "cls": np.int64(3),
        "txt": "größe",
        "json": {"a": [1, None]},
        "Notes.txt.gz": "zipped",
        "mp": {"a": 1},
        "npy": np.arange(6).reshape(2, 3),
        "npz": {"x": np.arange(3)},
        "ten": [np.arange(4, dtype=np.float32)],
        "pyd": {"t": torch.arange(3.0)},
        "pth": torch.arange(4),
        "png": np.arange(12, dtype=np.uint8).reshape(2, 2, 3),
    }


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write(folder, samples, **options):
    with Writer(folder, **options) as out:
        for each in samples:
            out.write(each)
    return out.paths


def test_webdataset_and_we_read_back_every_kind_of_value(tmp_path):
    paths = write(tmp_path, map(rich_sample, KEYS), max_samples=3)
    theirs = webdataset.WebDataset(list(map(str, paths)), shardshuffle=False).decode("rgb8")
    for samples in (theirs, Dataset(tmp_path, decode="rgb8")):
        for key, found in zip(KEYS, samples, strict=True):
            expected = {name.lower(): value for name, value in rich_sample(key).items()}
            for name in ("pyd", "pth"):
                torch.testing.assert_close(found[name], expected.pop(name))
            np.testing.assert_equal({name: found[name] for name in expected}, expected)


def test_the_tar_command_extracts_it(tmp_path):
    [path] = write(tmp_path / "data", [{"__key__": key, "txt": key} for key in KEYS])
    result = subprocess.run(["tar", "-xf", path, "-C", tmp_path], capture_output=True, check=True)
    assert not result.stderr
    assert [(tmp_path / f"{key}.txt").read_text() for key in KEYS] == KEYS


def test_the_writers_index_is_the_one_that_a_scan_makes(tmp_path):
    [path] = write(tmp_path / "data", map(rich_sample, KEYS))
    written = contents(path.parent)
    os.remove(f"{path}.twindex")  # noqa: PTH107
    Dataset(path)
    assert contents(path.parent) == written


def test_equal_samples_give_equal_bytes(tmp_path):
    # Both live at once, so their tensors are at different addresses.
    first, second = list(map(rich_sample, KEYS)), [dict(reversed(rich_sample(key).items())) for key in KEYS]
    write(tmp_path / "first", first)
    write(tmp_path / "second", second)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    with tarfile.open(tmp_path / "first/shard-000000.tar") as archive:
        assert {(member.mtime, member.uid, member.uname) for member in archive} == {(0, 0, "")}


def test_headers_are_plain_ustar_where_the_name_fits(tmp_path):
    [path] = write(tmp_path, [{"__key__": key, "cls": 1} for key in KEYS[:3]])
    assert path.stat().st_size == 3 * 1024 + 1024


def test_shards_keep_within_both_limits(tmp_path):
    paths = write(tmp_path, [*map(sample, range(5)), {"__key__": "big", "bin": bytes(9000)}], max_bytes=5120)
    assert [path.stat().st_size for path in paths] == [5120, 5120, 3072, 10752]
    assert [len(Dataset(path)) for path in write(tmp_path, map(sample, range(7)), max_samples=3)] == [3, 3, 1]


def test_repacking_leaves_no_stale_shard_and_spares_other_prefixes(tmp_path):
    folder = tmp_path / "100% [odd]"
    pack(folder, 2, prefix="w-extra")
    pack(folder, 9, prefix="w", max_samples=2)
    pack(folder, 3, prefix="w", max_samples=2)
    shards = ["w-000000.tar", "w-000001.tar", "w-extra-000000.tar"]
    assert sorted(contents(folder)) == [name + ending for name in shards for ending in ("", ".twindex")]


def test_a_failure_leaves_the_earlier_shards_as_they_were(folder):
    before = contents(folder)
    with pytest.raises(ZeroDivisionError):
        write(folder, (sample(100 // (30 - number) + 1000 * number) for number in range(50)), max_samples=5)
    with pytest.raises(UsageError, match="No sample was written"):
        write(folder, [])
    assert contents(folder) == before


def test_a_killed_writer_shows_no_shard_and_the_next_clears_up(folder):
    source = """
        from tensorway.shards import Writer
        out = Writer(sys.argv[1], max_samples=5)
        for number in range(12):
            out.write({"__key__": f"new{number}", "bin": bytes(300_000)})
        print("writing")
        time.sleep(600)
    """
    before = contents(folder)
    with Program(source, folder) as program:
        assert program.read() == "writing"
        with pytest.raises(ShardError, match="Another writer"):
            Writer(folder)
    assert list(Dataset(folder)) == list(map(sample, range(53)))
    assert contents(pack(folder, 53, max_samples=10)) == before


@pytest.mark.parametrize("step", ["unlink", "replace"])
def test_a_set_that_was_half_replaced_is_refused_until_it_is_packed_again(folder, step):
    pack(folder, 3, prefix="shard-other")
    source = """
        import pathlib
        from tensorway.shards import Writer
        real = getattr(pathlib.Path, sys.argv[2])
        def die_after_a_shard(path, *arguments, **options):
            real(path, *arguments, **options)
            if path.suffix == ".tar":
                os.kill(os.getpid(), 9)
        setattr(pathlib.Path, sys.argv[2], die_after_a_shard)
        with Writer(sys.argv[1], max_samples=1) as out:
            for key in "ab":
                out.write({"__key__": key, "cls": 1})
    """
    with Program(source, folder, step) as program:
        assert program.process.wait() == -9
    for part in (folder, f"{folder}/*.tar"):
        with pytest.raises(ShardError, match=r"Some 'shard' shards .* may be missing.*pack them again"):
            Dataset(part)
    assert len(Dataset(f"{folder}/shard-other-*.tar")) == 3
    assert len(Dataset(pack(folder, 5))) == 8


def test_a_file_in_place_of_the_folder_is_named(folder):
    with pytest.raises(ShardError, match=r"Cannot pack into .*000000.tar: File exists. Name a writable folder"):
        Writer(folder / "shard-000000.tar")


def test_a_writer_whose_disk_failed_publishes_nothing(folder):
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    out = Writer(folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            out.write({"__key__": "a", "bin": bytes(11 << 20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ShardError, match="failed"):
        out.close()
    assert contents(folder) == before


def test_a_writer_that_is_never_closed_says_so(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):
        Writer(tmp_path / "data").write(sample(0))
    assert not contents(tmp_path / "data")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"__key__": "img.001", "cls": 1}, "'img.001' has a dot"),
        ({"__key__": "00000", "txt": "x"}, "'00000' was written already"),
        ({"cls": 1}, "needs a str under '__key__'"),
        ({"__key__": "a"}, "only a key"),
        ({"__key__": "../a", "cls": 1}, "relative path"),
        ({"__key__": "/a", "cls": 1}, "relative path"),
        ({"__key__": "", "cls": 1}, "relative path"),
        ({"__key__": "__meta__/a", "cls": 1}, "pass over"),
        ({"__key__": "a", "cls": 1, "CLS": 2}, "'cls' twice"),
        ({"__key__": "a", "x/y": b""}, "for a suffix"),
        ({"__key__": "a", "bin": b"", "cls": 1.5}, "Cannot encode 'cls' of 'a'"),
        ({"__key__": "a", "weights": [1]}, "takes bytes or str"),
    ],
)
def test_a_bad_sample_is_named_and_leaves_no_trace(tmp_path, bad, message):
    with Writer(tmp_path) as out:
        out.write(sample(0))
        with pytest.raises(UsageError, match=message):
            out.write(bad)
        out.write({**sample(1), "__url__": "from webdataset"})
    assert list(Dataset(tmp_path)) == [sample(0), sample(1)]


@pytest.mark.parametrize("options", [{"prefix": "a/b"}, {"prefix": ""}, {"max_samples": 0}, {"max_bytes": "lots"}])
def test_bad_options_make_nothing(tmp_path, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Writer(tmp_path / "data", **options)
    assert not (tmp_path / "data").exists()
