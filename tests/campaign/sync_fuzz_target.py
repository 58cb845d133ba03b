"""Feeds a node's sync session mutated conversations, as a target, as a source and for a removal.

Usage: sync_fuzz_target.py FOLDER [libFuzzer's flags, or an input to replay]

An input is MessagePack: a list of steps, each a message and its payload, or bytes that go on the wire as they are.
The session may reach no other host, and every name that a mutation can give lies within FOLDER.
"""

import fcntl
import gc
import os
import random
import resource
import shutil
import sys
import threading
import types
from pathlib import Path

import atheris
import msgspec
import xxhash

from tensorway.sync import agent
from tensorway.sync.protocol import (
    blocks,
    connection,
)
from tensorway.sync.protocol import messages as m
from tensorway.sync.receive import (
    receiver,  # noqa: F401, to be instrumented
    removal,  # noqa: F401, to be instrumented
)
from tensorway.sync.send import reading

sys.path.append(str(Path(__file__).parents[1]))
from sync.trees import WORK, make, noise, snapshot, walk

FILE, LINK, FOLDER = 0o100644, 0o120777, 0o40755
OLD = noise(0, 68 << 10)
TOP = Path(sys.argv[1]).resolve() / "a/b/c"

NAMES = [b"", b".", b"..", b"old", b"OLD", b"new", b"d", b"d/e", b"d/..", b"door", b"door/file", b"../outside", b"a\0b"]
NAMES += [b"served", b"served/tree", b"served/new", b"outside", b"\xff\n", b"x" * 256, b"!", b"*", b"a\\", b"[", b"**/"]
NAMES += [WORK.encode(), bytes(TOP / "outside/file")]
NUMBERS = [0, 1, 2, 3, 4, -1, 4096, len(OLD), FILE, LINK, FOLDER, 0o104755, 1 << 20, 1 << 31, (1 << 63) - 1]
NUMBERS += [(1 << 64) - 1, -(1 << 63)]


def as_target(**options):
    entries = [m.Entry(b"new", FILE, 3, 5), m.Entry(b"old", FILE, 68 << 10, 5), m.Entry(b"door", LINK, 0, 0, b"new")]
    digests = blocks.block_digests(memoryview(OLD[:4096] + bytes(4096)), len(OLD), 7)
    samples = [xxhash.xxh3_64_digest(OLD[8192:12288])]
    return [
        m.Open("target", b"served/tree", m.Options(**options)),
        m.Receive([m.Hop(b"served/new", b"", b"")] if options.get("checksum") else [], relayed=False),
        m.Listing(b"", FOLDER, 0, entries),
        m.Listing(b"d", FOLDER, 0, [m.Entry(b"e", FILE, 1, 0), m.Entry(b"new", FILE, 1, 0)]),
        m.SmallFiles([m.SmallFile(0, b"new")]),
        m.Begin(1, FILE, len(OLD), 5, 7, samples, ask=True),
        m.Begin(0, FILE, 1, 0, 0, [], listing=1),
        m.Compare(8192, digests),
        (m.Piece(0, 1), b"x"),
        (m.Piece(4096), bytes(4096)),
        m.Hole(len(OLD)),
        m.End(True, 1),
        m.End(True),
        m.Omitted(1, 1),
        m.Finish(m.Notes()),
    ]


def as_source(**options):
    return [
        m.Open("source", b"served/tree/old", m.Options(**options)),
        m.Send([m.Place(b"", b"new", [[b"d"]], [b"new"])], []),
        m.Queued(),
        m.Wants([0], [0], {0: b"d"}),
        m.Basis(len(OLD)),
        m.Heartbeat(),
        m.Missing([(0, 4096)]),
        m.Done([m.Outcome()], m.Notes()),
    ]


def encode(script):
    return msgspec.msgpack.encode([step if isinstance(step, tuple) else (step, b"") for step in script])


SEEDS = [
    *map(encode, [as_target(), as_target(delete=True, exclude=[b"new"]), as_target(atomic=True, max_bytes=1 << 20)]),
    *map(encode, [as_target(checksum=True), as_target(dry_run=True, delete=True), as_source(exclude=[b"d"])]),
    encode([m.Open("remove", b"served/tree", m.Options())]),
]


def slots(value):
    """Each container in a message, with each of its keys."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from slots(value[key])


def mutate(data, most_bytes, seed):
    chance = random.Random(seed)
    steps = msgspec.msgpack.decode(data if len(data) > 1 else SEEDS[0])
    for _ in range(chance.choice([1, 1, 2, 4])):
        place, kind = chance.randrange(len(steps)), chance.random()
        if kind < 0.15:
            steps.insert(place + 1, chance.choice(msgspec.msgpack.decode(chance.choice([*SEEDS, data or SEEDS[0]]))))
        elif kind < 0.25:
            steps.insert(chance.randrange(len(steps)), steps.pop(place))
        elif kind < 0.3 and place:
            del steps[place]
        elif kind < 0.33:
            steps.insert(place + 1, chance.randbytes(chance.randrange(40)))
        elif found := list(slots(steps[place])):
            holder, key = chance.choice(found)
            match holder[key]:
                case _ if kind < 0.36:
                    holder[key] = chance.choice([None, [], "", b"", 1, 0.5])
                case bool(value):
                    holder[key] = not value
                case int(value):
                    holder[key] = chance.choice([*NUMBERS, value ^ 1])
                case bytes():
                    holder[key] = chance.choice(NAMES)
                case list(value):
                    holder[key] = chance.choice([value[1:], value * 2, [*value, chance.choice(NAMES + NUMBERS)]])
    result = msgspec.msgpack.encode(steps)
    return result if len(result) <= most_bytes else data


def on_the_wire(step):
    if isinstance(step, bytes):
        return step
    message, payload = step
    match message:
        case ["Open", _, _, dict(options), *_]:
            options["timeout"] = 0.004  # All is there from the start, so there is nothing to wait for.
    return connection.frame(message, payload if isinstance(payload, bytes) else b"")


def try_one(data):
    if len(data) < 2:
        return
    shutil.rmtree(TOP / "served", ignore_errors=True)
    make(TOP / "served/tree", {"old": OLD, "d/extra": "e", "door": TOP / "outside"})
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    read_fd, write_fd = os.pipe()
    fcntl.fcntl(write_fd, fcntl.F_SETPIPE_SZ, 1 << 18)
    os.write(write_fd, connection.PREAMBLE + b"".join(map(on_the_wire, msgspec.msgpack.decode(data))))
    line = connection.Connection(read_fd, os.open(os.devnull, os.O_WRONLY), peer="The fuzzer", timeout=0.004)
    agent.serve(line, agent.Permissions([bytes(TOP / "served")], ()))
    os.close(write_fd)
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join()

    assert not crashes, crashes
    assert len(list(Path("/proc/self/fd").iterdir())) == descriptors, "A descriptor leaked."
    assert (snapshot(TOP / "outside"), sorted(path.name for path in TOP.iterdir())) == (outside, ["outside", "served"])
    for name, entry in walk(TOP / "served"):
        if entry.is_symlink() and (link := Path(entry).readlink()) != TOP / "outside":
            assert Path(os.path.normpath(TOP / "served" / name / ".." / link)).is_relative_to(TOP / "served")
        elif entry.is_file(follow_symlinks=False):
            assert not entry.stat().st_mode & 0o6000
            assert WORK not in name or name.endswith(".part"), f"{name} is litter."


def instrument():
    """atheris's import hook does not see the modules of an editable install."""
    for each in gc.get_objects():
        if isinstance(each, types.FunctionType) and each.__globals__.get("__name__", "").startswith("tensorway.sync"):
            atheris.instrument_func(each)


if __name__ == "__main__":
    instrument()
    crashes = []
    threading.excepthook = crashes.append
    reading._TICK_NS = 0  # Each input has a fresh tree, which nothing writes to meanwhile.
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))
    outside = snapshot(make(TOP / "outside", {"file": "mine"}))
    corpus = make(Path(sys.argv[1]).resolve() / "corpus", {str(number): seed for number, seed in enumerate(SEEDS)})
    given = sys.argv[2:] if any(not word.startswith("-") for word in sys.argv[2:]) else [*sys.argv[2:], str(corpus)]
    os.chdir(TOP)
    flags = ["-max_len=60000", "-len_control=0", "-cross_over=0", "-timeout=60", f"-artifact_prefix={corpus.parent}/"]
    atheris.Setup([sys.argv[0], *flags, *given], try_one, custom_mutator=mutate)
    atheris.Fuzz()
