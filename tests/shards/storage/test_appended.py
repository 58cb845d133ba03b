"""tar pads an archive to 10 KiB, so adding to it need not change its size."""

import io
import os
import tarfile

import pytest
from shards.helpers import tar_bytes

from tensorway.shards import Dataset

FOLDER = ("empty", tarfile.DIRTYPE, "")
ENDINGS = {
    "a sample": [],
    "an empty file": [("a.bin", b"")],
    "a file of no sample": [("README", b"x" * 600)],
    "a link": [("a.text", tarfile.SYMTYPE, "a.txt")],
    "folders": [FOLDER, FOLDER],
}


def append(path, name):
    before = path.stat()
    with tarfile.open(path, "a") as archive:
        info = tarfile.TarInfo(name)
        info.size = 3
        archive.addfile(info, io.BytesIO(b"new"))
    assert path.stat().st_size == before.st_size
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def keys(source):
    return [each["__key__"] for each in Dataset(source)]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("has_etags", [True, False])
def test_an_uploaded_index_hides_no_sample_that_was_appended(server, tmp_path, ending, has_etags):
    server.has_etags = has_etags
    (path := tmp_path / "x.tar").write_bytes(tar_bytes([("a.txt", b"old"), *ENDINGS[ending]]))
    Dataset(path)
    # While the index is fresh, the shard is not read whole.
    Dataset(f"{server.url}/x.tar", index_dir=tmp_path / "another host")
    assert max(server.shard_requests()) < path.stat().st_size

    append(path, "b.txt")
    assert keys(f"{server.url}/x.tar") == ["a", "b"]
    server.log.clear()
    Dataset(f"{server.url}/x.tar")
    assert max(server.shard_requests(), default=0) < path.stat().st_size

    append(path, "c.txt")
    assert keys(f"{server.url}/x.tar") == ["a", "b", "c"]


def test_a_local_shard_that_kept_its_time_shows_what_was_appended(tmp_path):
    (path := tmp_path / "x.tar").write_bytes(tar_bytes([("a.txt", b"old")]))
    Dataset(path)
    append(path, "b.txt")
    assert keys(path) == ["a", "b"]


def test_a_last_member_whose_size_is_only_in_a_pax_header_is_not_taken_for_an_addition(server, tmp_path):
    info, payload = tarfile.TarInfo("a.tar"), tar_bytes([("inner.txt", b"x")])
    info.pax_headers = {"size": str(len(payload))}
    (path := tmp_path / "x.tar").write_bytes((info.tobuf(tarfile.PAX_FORMAT) + payload).ljust(20480, b"\0"))
    Dataset(path)
    Dataset(f"{server.url}/x.tar")
    assert max(server.shard_requests()) < path.stat().st_size
    append(path, "b.txt")
    assert keys(path) == ["a", "b"]
