"""Files that version 1 wrote must go on opening. A new version adds files to kept/, and changes none that is there.

They are what `serve --memory 64KiB --disk DIR --disk-size 1MiB --keep-memory` left after the puts of VALUES.
"""

import lzma
import struct
from pathlib import Path

import msgspec
import pytest

import tensorway
from support import run
from tensorway import _native
from tensorway.cluster.member_list import Member, MemberList
from tensorway.cluster.registry import Presence

KEPT = Path(__file__).with_name("kept")
# More than the memory holds. The namespace "timed" has one more, with a TTL of a century.
VALUES = {f"page {number}": f"{number:04}".encode() * 2500 for number in range(12)} | {"empty": b"", b"\xff\0": b"raw"}


@pytest.fixture
def flags(tmp_path):
    for folder, name in [("state", "cache.mem"), ("disk", "tensorway.values"), ("disk", "tensorway.manifest")]:
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / name).write_bytes(lzma.decompress((KEPT / f"v1.{name}.xz").read_bytes()))
    return ["--disk", tmp_path / "disk", "--disk-size", "1MiB"]


@pytest.mark.parametrize("without", ["disk/tensorway.manifest", "state/cache.mem"])
def test_the_memory_file_and_the_manifest_each_give_every_value(start_node, flags, tmp_path, without):
    (tmp_path / without).unlink()
    node = start_node(*flags, memory="64KiB", state_dir=tmp_path / "state")
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.stats()["keys"] == len(VALUES) + 1
        assert cache.stats()["disk"]["keys"] > 0
        assert cache.get(list(VALUES)) == list(VALUES.values())
    with tensorway.connect(node.address, namespace="timed", timeout=20) as cache:
        assert cache.get(["page 0"]) == [b"timed"]


@pytest.mark.parametrize("name", ["state/cache.mem", "disk/tensorway.values"])
def test_a_newer_version_is_refused_and_left_alone(flags, tmp_path, name):
    with (tmp_path / name).open("r+b") as file:
        header = bytearray(file.read(24))
        header[8:12] = struct.pack("<I", 2)
        if name.startswith("disk"):
            header[20:] = struct.pack("<I", _native.crc32c(bytes(header[:20])))
        file.seek(0)
        file.write(header)
    before = {path: path.read_bytes() for path in [tmp_path / name, *(tmp_path / "disk").iterdir()]}
    refused = run("serve", "--listen", "127.0.0.1:0", "--state-dir", tmp_path / "state", *flags)
    assert refused.returncode == 1
    assert "of version 2, and this release reads version 1. Run the release that wrote it" in refused.stderr
    assert all(path.read_bytes() == content for path, content in before.items())


def test_the_documents_in_etcd_keep_their_meaning():
    members = Member(11, "10.0.0.1:7411", 1 << 30, process=21), Member(12, "10.0.0.2:7411", 1 << 31, True, 22)
    alive = Presence(21, "10.0.0.1:7411", "a")
    assert msgspec.json.decode((KEPT / "v1.roster.json").read_bytes(), type=MemberList) == MemberList(
        members, 5, 3, 99, 1
    )
    assert msgspec.json.decode((KEPT / "v1.alive.json").read_bytes(), type=Presence) == alive
