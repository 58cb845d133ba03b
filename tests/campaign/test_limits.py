"""Goes past each limit that the manual says is refused, under a cap on memory and CPU time."""

import contextlib
import functools
import gzip
import io
import multiprocessing
import os
import re
import resource
import socket
import struct
import sys
import tarfile
import tempfile
import threading
import zlib
from pathlib import Path
from unittest import mock

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from runs.rows import IDS
from runs.rows import run as a_run
from shards.helpers import Server, pack, tar_bytes
from sync.hosts import TOKEN, FileNode

import tensorway
from support import KIB, MIB
from tensorway import shards, ucx
from tensorway.cli import main
from tensorway.compat.eic.flags import read_flags
from tensorway.runs import Ledger
from tensorway.sync import agent, sync_dir
from tensorway.sync.locations import parse_location
from tensorway.sync.protocol import messages
from tensorway.weights import Publisher
from ucx_peers import Target

ROOT = Path(__file__).parents[2]
MEMORY_BYTES, CPU_SECONDS = 512 * MIB, 30
DEEP = 100_000

# The cases for each row of the tables, by its heading and its first cell: what to do, and what the refusal says.
CASES = {}
# This needs more memory than the cap: a thread's stack for each connection.
ELSEWHERE = {
    "Node: Connections": "tests/node/test_bad_connections.py::test_past_its_limit_of_connections_a_node_says_so",
}


def past(row, says, *attempts):
    """Registers the attempts, or as a decorator, one."""
    CASES.setdefault(row, []).extend((attempt, says) for attempt in attempts)
    return lambda attempt: past(row, says, attempt)


def command(*arguments):
    sys.argv = ["tensorway", *arguments]
    with contextlib.redirect_stderr(io.StringIO()) as said, pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code in (1, 2)
    raise tensorway.TensorwayError(said.getvalue())


def file(name, content):
    Path(name).write_bytes(content)
    return name


def with_cache(call, **options):
    with tensorway.local_node(memory="1MiB") as node, tensorway.connect(node.address, timeout=60, **options) as cache:
        raise tensorway.TensorwayError(repr(call(cache)))


past("Cache: A key", "4,?096", lambda: with_cache(lambda cache: cache.put(["k" * 4097], [b""])))
past("Cache: A namespace", "1,?024", lambda: with_cache(repr, namespace="n" * 1025))
past("Cache: A value", "NO_SPACE", lambda: with_cache(lambda cache: cache.put(["k"], [bytes(256 * MIB)])))
past("Cache: Replicas of a write-once key", "1 to 8", lambda: with_cache(repr, write_once=True, replicas=9))


@past("Cache: A token file", "4096 bytes")
def endless_token():
    os.environ["TENSORWAY_TOKEN_FILE"] = "/dev/zero"
    tensorway.local_node(memory="1MiB")


serve = functools.partial(command, "serve", "--listen", "127.0.0.1:0", "--state-dir", "state")
past("Node: `--memory`", "64 KiB to 4 TiB", lambda: serve("--memory=63KiB"), lambda: serve("--memory=4097GiB"))
past("Node: `--memory`", "asks for 4 TiB", lambda: serve("--memory=4TiB"))
past("Node: `--max-keys`", "1 to 1073741824", lambda: serve(f"--max-keys={2**30 + 1}"))
past("Node: `--disk-size`", "1 MiB to", *(lambda s=s: serve("--disk=d", f"--disk-size={s}") for s in ("1k", "1025t")))
past("Node: `--quota`", "limit is 4,096", lambda: serve(*(f"--quota={number}=4KiB" for number in range(4097))))
past("Node: `--quota`", "add up to 2 MiB", lambda: serve("--memory=1MiB", "--quota=a=2MiB"))
past("Node: Pinned values", "NO_SPACE", lambda: with_cache(lambda cache: cache.put(["k"], [bytes(MIB)], pin=True)))


@past("Cache: A scoped token's namespaces", "Name fewer")
def wide_token():
    os.environ["TENSORWAY_TOKEN"] = TOKEN
    command("token", "create", *(f"namespace {number}" for number in range(1000)))


past("Node: `--grace`", "86,400", lambda: serve("--grace=86401"))
past("Cluster: Nodes", "4,096", lambda: tensorway.connect(",".join(["127.0.0.1:1"] * 4097)))
past("Cluster: Its name", "up to 128", lambda: tensorway.connect("etcd://127.0.0.1:1/" + "n" * 129))

past("UCX: Workers in a pool", "64", lambda: ucx.WorkerPool(65))
past(
    "UCX: A worker address or an rkey",
    "worker address",
    lambda: ucx.WorkerPool(1).write("p", bytes(64 * MIB), b"", 0, b"x"),
)


@past("UCX: Unfinished writes to a peer", "4,?096")
def writes_to_a_stopped_peer():
    with Target() as target, ucx.WorkerPool(1, timeout=600) as pool:
        target.pause()
        for _ in range(4097):
            target.write(pool, b"x")


def source():
    Path("source").mkdir()
    file("source/file", bytes(2 * MIB))
    return "source"


@contextlib.contextmanager
def sessions():
    """Gives a way to open one to a real node, in the sender's place."""

    def start():
        request = messages.Open("target", location.path, messages.Options(timeout=600))
        return stack.enter_context(agent.start_session(location, request, interactive=False)[0])

    os.environ["TENSORWAY_TOKEN"] = TOKEN
    with FileNode("state", ".") as node, contextlib.ExitStack() as stack:
        location = parse_location(node.at(Path.cwd() / "target"))
        yield start


def send(message, *payload):
    with sessions() as start:
        line = start()
        line.send(messages.Receive([], relayed=False))
        with contextlib.suppress(tensorway.TensorwayError):
            line.send(message, *payload)
        while not isinstance(answer := line.receive(), messages.Done):
            pass
        raise tensorway.TensorwayError(answer.outcomes[0].error)


def listing(name=b"name", mode=0o100644, size=0, link=b"", folder=b""):
    return messages.Listing(folder, 0o40755, 0, [messages.Entry(name, mode, size, 0, link)])


def over_ssh(script, **options):
    """The script stands where ssh would, so no host is reached."""
    sync_dir(source(), "host:target", ssh=f"sh -c '{script}'", **options)


past("Sync: A location", "not a location.*4,096", lambda: command("sync", source(), "t" * 4097))
past("Sync: Streams to a node; `--bwlimit`", "1 to 32", lambda: sync_dir(source(), "target", streams=33))
past("Sync: Streams to a node; `--bwlimit`", "at least 1KiB", lambda: sync_dir(source(), "target", bwlimit=1023))
past("Sync: Bytes to send", "exceeds the limit", lambda: sync_dir(source(), "target", max_size="1MiB"))
past("Sync: A folder's path within a tree", "malformed", lambda: send(listing(folder=b"d/" * 40 * KIB)))
past("Sync: A name; a link's text", "malformed", lambda: send(listing(b"n" * 1025)))
past("Sync: A name; a link's text", "malformed", lambda: send(listing(mode=0o120777, link=b"l" * 4097)))
past("Sync: A file's size", "malformed", lambda: send(listing(size=2**63)))
past(
    "Sync: A message; a piece of a file; unread answers",
    "too long",
    lambda: send(listing(bytes(9 * MIB))),
    lambda: send(messages.Piece(0), bytes(MIB + 1)),
)
past("Sync: A login script's output", "something other than a sync", lambda: over_ssh("exec yes"))


@past("Sync: A file's size", "too large")
def larger_than_the_file_system_allows():
    folder = source()
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    sync_dir(folder, "target")


@past("Sync: An mtime", "late")
def far_future():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # Disks' file systems stop short of it.
        os.utime(file(f"{folder}/late", b""), (0, 2**35))
        sync_dir(folder, "target")


@past("Sync: Silence of a peer", "127.0.0.1")
def silent_peer():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sync_dir(source(), f"tw://127.0.0.1:{listener.getsockname()[1]}/target", timeout=1)


@past("Sync: Syncs at once in a node", "busy with 256")
def crowd():
    threading.stack_size(512 * KIB)  # Each session has a thread, whose stack counts against the cap.
    with sessions() as start:
        for _ in range(257):
            start()


def write(sample, **options):
    with shards.Writer("shards", **options) as out:
        out.write(sample)


def read(tar, **options):
    return shards.Dataset(file("shard.tar", tar), **options)[0]


def decode(suffix, content, **options):
    return read(tar_bytes([(f"key.{suffix}", content)]), **options)


def header(size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo("key.bin")
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT) + bytes(10 * KIB)


def png(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIB4x", width, height, 8)) + chunk(b"IDAT")


LINKS = [("0.bin", b"x"), *((f"{number + 1}.bin", tarfile.SYMTYPE, f"{number}.bin") for number in range(50))]
past("Shards: A key, when packing", "4096 bytes", lambda: write({"__key__": "k" * 4097, "cls": 1}))
past("Shards: A suffix, when packing", "255", lambda: write({"__key__": "k", "s" * 256: b""}))
past("Shards: A prefix", "200", lambda: write({}, prefix="p" * 201))
past("Shards: Shards in a brace pattern", "1,000,000", lambda: shards.Dataset("{0..99999}-{0..99999}.tar"))
past("Shards: A GNU or PAX extended header", "limit is 1 MiB", lambda: read(header(2**40, tarfile.XHDTYPE)))
past("Shards: Zeros between tar members", "4 MiB", lambda: read(header(0) + bytes(5 * MIB) + header(0)))
past("Shards: Links in a chain, or folders below a linked one", "link", lambda: read(tar_bytes(LINKS[::-1])))
past("Shards: A member's declared size", "cut", lambda: read(header(2**40)))
past(
    "Shards: A `.gz`, `.npz` or `.pth` member, unpacked",
    "under 1 GiB",
    lambda: decode("txt.gz", gzip.compress(bytes(MIB)) * 1100),
)
past(
    "Shards: A `.npy` header",
    "Header info length",
    lambda: decode("npy", b"\x93NUMPY\x02\x00" + struct.pack("<I", 20_000) + b" " * 20_000),
)
past("Shards: An integer member", "4300 digits", lambda: decode("cls", b"9" * MIB))
past(
    "Shards: Nesting in JSON and MessagePack",
    "depth",
    lambda: decode("json", b"[" * DEEP + b"]" * DEEP),
    lambda: decode("mp", b"\x91" * DEEP + b"\0"),
)
past(
    "Shards: Nesting in a pickle",
    "depth",
    lambda: decode("pyd", b"})" + b"\x85" * DEEP + b"Ns."),
    lambda: decode("pyd", b"\x80\x02cnumpy\ndtype\nX\x02\0\0\0f4\x85R" + b"\x85" * 2000 + b"."),
)
past("Shards: What a pickle repeats by reference", "20 million", lambda: decode("pyd", b"})" + b"2\x86" * 60 + b"Ns."))
past("Shards: A compressed shard, unpacked", "512 MiB unpacked", lambda: read(gzip.compress(header(3 << 30))))
past(
    "Shards: A line of JSONL",
    "longer than 256 MiB",
    lambda: shards.Dataset(file("rows.jsonl.gz", gzip.compress(b" " * MIB) * 257)),
)
past(
    "Shards: Lines in compressed JSONL",
    "10 lines",
    lambda: shards.Dataset(file("rows.jsonl.gz", gzip.compress(b"\n" * MIB) * 3000)),
)
past("Shards: Nesting in CBOR", "depth", lambda: decode("cbor", b"\x81" * DEEP + b"\0"))
past("Shards: An image, if decoded", "178956970 pixels", lambda: decode("png", png(10**5, 10**5), decode="rgb8"))


@past("Shards: A row group of Parquet, decoded", "smaller row_group_size")
def large_row_group():
    pq.write_table(pa.table({"text": ["x" * 1000] * 1000}), "rows.parquet")
    with mock.patch("tensorway.shards.format.parquet.MAX_ROW_GROUP_BYTES", 500_000):
        shards.Dataset("rows.parquet")


@past("Shards: Tries of a remote request", "503")
def failing_server():
    with Server(pack(Path("served"), 1)) as server:
        server.faults = [503] * 1000
        shards.Dataset(f"{server.url}/shard-000000.tar")


def store(*run_id, **fields):
    Ledger().write([a_run(*run_id, **fields)])


def import_table(content):
    command("runs", "import", file("table.csv", content), *IDS, "--chips", "8")


HEADER = b"model,step time,comment\n"
past("Runs: An id, or a metric's name", "run_id.*256", lambda: store("i" * 257))
past("Runs: An id, or a metric's name", "named_metrics.*256", lambda: store(named_metrics={"m" * 257: 1}))
past("Runs: A text field", "logs_comments.*4 MiB", lambda: store(logs_comments="t" * (4 * MIB + 1)))
past(
    "Runs: Nesting in a field",
    "configs_env.*depth",
    lambda: store(configs_env=functools.reduce(lambda inner, _: [inner], range(DEEP), [])),
)
past("Runs: A count", "workload_gbs", lambda: store(workload_gbs=2**63))
past(
    "Runs: A project's name; a dataset's",
    "PROJECT.DATASET",
    lambda: Ledger(place="p" * 129 + ".d"),
    lambda: Ledger(place="p." + "d" * 257),
)
past("Runs: A row of CSV", "line 2.*64 MiB", lambda: import_table(HEADER + b"c" * (64 * MIB + 1)))
past(
    "Runs: A table or a JSON file",
    "holds over .* Split it",
    lambda: import_table(gzip.compress(HEADER) + gzip.compress(b"m,5,c\n" * 200_000) * 2000),
    lambda: import_table(gzip.compress(HEADER) + gzip.compress(b"," * MIB) * 2000),
    lambda: import_table(gzip.compress(b"[") + gzip.compress(b"{}," * MIB) * 100),
)
past("Runs: What a gzipped log unpacks to", "200 times", lambda: import_table(gzip.compress(b"a" * MIB) * 2000))
past("Runs: A CSV cell", "line 2.*limit", lambda: import_table(HEADER + b"m,5," + b"c" * (8 * MIB + 1)))
past("Runs: A number in a CSV", "line 2.*step time", lambda: import_table(HEADER + b"m," + b"9" * 100 + b",c\n"))
past("Runs: Title lines above a CSV's header", "header", lambda: import_table(b"Title\n" * 50 + HEADER + b"m,5,c\n"))

past("Weights: A name", "128", lambda: command("weights", "rm", "n" * 129))
past("Weights: `keep`; `replicas`", "1024", lambda: Publisher("policy", keep=1025))
past("Weights: `keep`; `replicas`", "1 to 8", lambda: Publisher("policy", replicas=9))

past("`eic`: A flag file", "1 MiB", lambda: read_flags(file("flags", b"#" * (MIB + 1))))
past(
    "`eic`: Included flag files",
    "more than 64",
    lambda: read_flags(file("flags", f"--flagfile={file('empty', b'')}\n".encode() * 65)),
)
past(
    "`eic`: A timeout",
    "1 to 2147483647",
    lambda: read_flags(file("flags", b"--eic_client_rpc_timeout_in_ms=2147483648")),
)


past("Bench: `--rounds`", "100000", lambda: command("bench", "sync", "--rounds", "100001"))
past("Bench: A line of a trace", "16,777,216", lambda: command("bench", "cache", "--trace", file("t", b"[" * 32 * MIB)))


def test_the_manual_and_the_cases_name_the_same_limits():
    sections = (each.split("\n", 1) for each in (ROOT / "docs/limits.md").read_text().split("\n## ")[1:])
    rows = [f"{part}: {what}" for part, text in sections for what in re.findall(r"(?m)^\| (?!What \|)(.*?) \|", text)]
    assert sorted(rows) == sorted([*CASES, *ELSEWHERE])
    for path, _, name in (test.partition("::") for test in ELSEWHERE.values()):
        assert f"def {name}(" in (ROOT / path).read_text()


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("attempt", "says"), [pytest.param(*case, id=row) for row, cases in CASES.items() for case in cases]
)
def test_past_a_limit_comes_a_short_refusal_at_little_cost(attempt, says, tmp_path):
    def capped():
        os.chdir(tmp_path)
        room = psutil.Process().memory_info().data + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (room, room))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        with pytest.raises(tensorway.TensorwayError) as refusal:
            attempt()
        Path("said").write_text(str(refusal.value))

    process = multiprocessing.get_context("fork").Process(target=capped)
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    assert process.exitcode == 0
    said = (tmp_path / "said").read_text()
    assert re.search(f"(?is){says}", said), said[:1000]
    assert (len(said) < 1000, "MemoryError" in said) == (True, False), said[:1000]
