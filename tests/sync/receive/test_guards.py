"""A node keeps to its folders, and a receiver believes nothing that it is told."""

import contextlib
import os
import random
from pathlib import Path

import pytest
from sync.hosts import FileNode
from sync.trees import litter, make, names, snapshot

from support import MIB, run
from tensorway import TensorwayError
from tensorway.sync import SyncError, agent, coordinator, sync_dir
from tensorway.sync.locations import parse_location
from tensorway.sync.protocol import messages as m

FILE, LINK, FOLDER = 0o100644, 0o120777, 0o40755


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    top = make(tmp_path_factory.mktemp("yard"), {"served/inner/file": "f", "served-too/secret": "s", "source/a": "a"})
    make(top, {"served/door": top / "served-too", "served/leaky/link": Path("../../served-too/secret")})
    with FileNode(tmp_path_factory.mktemp("state"), top / "served") as node:
        yield top, node


@pytest.mark.parametrize("path", ["served-too", "served/../served-too", "served/door", "served/door/new", "."])
def test_a_node_refuses_a_path_outside_its_folders(yard, target, path):
    top, node = yard
    before, location = snapshot(top), node.at(f"{top}/{path}")
    for attempt in (
        lambda: sync_dir(top / "source", location),
        lambda: sync_dir(location, target),
        lambda: coordinator.remove(parse_location(f"{location}/secret"), m.Options()),
    ):
        with pytest.raises(SyncError, match="outside the folders that this node serves"):
            attempt()
    assert (snapshot(top), target.exists()) == (before, False)


def test_a_node_does_not_send_what_a_link_finds_outside_its_folders(yard, target):
    top, node = yard
    with pytest.raises(SyncError, match="leaky/link leads outside"):
        sync_dir(node.at(top / "served/leaky"), target)
    assert not target.exists()


def test_a_node_neither_removes_nor_exchanges_a_folder_that_it_serves(yard):
    top, node = yard
    before = snapshot(top)
    with pytest.raises(SyncError, match="never removed"):
        coordinator.remove(parse_location(node.at(top / "served/")), m.Options())
    with pytest.raises(SyncError, match="Sync to a folder inside it"):
        sync_dir(top / "source", node.at(top / "served"), atomic=True)
    assert snapshot(top) == before


def test_without_the_flag_a_node_serves_no_files(source, target, tmp_path):
    with FileNode(tmp_path / "state") as node, pytest.raises(SyncError, match=r"serves no files.*--allow-path"):
        sync_dir(make(source, {"a": "a"}), node.at(target))
    assert not target.exists()


@pytest.mark.parametrize("folder", ["", "missing"])
def test_a_node_refuses_to_start_without_the_folder_that_it_is_to_serve(folder, tmp_path):
    result = run("serve", "--listen", "127.0.0.1:0", "--allow-path", folder, cwd=tmp_path)
    assert (result.returncode, result.stderr.startswith("error: --allow-path")) == (2, True)


@contextlib.contextmanager
def session(location, route=(), **options):
    location = parse_location(location)
    request = m.Open("target", location.path, m.Options(fsync=False, **options))
    line, _ = agent.start_session(location, request, interactive=False)
    with line:
        line.send(m.Receive(list(route), relayed=False))
        yield line


def last_word(line, script):
    with contextlib.suppress(TensorwayError):
        for step in script:
            line.send(*step) if isinstance(step, tuple) else line.send(step)
        line.send(m.Finish(m.Notes()))
    while not isinstance(message := line.receive(), m.Done):
        pass
    return message.outcomes[0].error


def listing(*entries, folder=b""):
    return m.Listing(folder, FOLDER, 0, list(entries))


def announced(size):
    return [listing(m.Entry(b"old", FILE, size, 0)), m.Begin(0, FILE, size, 0, 0, [])]


ONE_BYTE = m.SmallFiles([m.SmallFile(0, b"x")])
BAD_NAMES = [b"../outside/file", b"door/file", b"..", b".", b"", b"a\0b", b".tensorway-partial"]
BAD_SCRIPTS = {
    **{f"file {name}": [listing(m.Entry(name, FILE, 1, 0)), ONE_BYTE] for name in BAD_NAMES},
    **{f"folder {name}": [listing(), listing(folder=name)] for name in [*BAD_NAMES[:4], b"/new", b"a//b"]},
    **{f"link to {to}": [listing(m.Entry(b"new", LINK, 0, 0, to))] for to in (b"/", b"..", b"a/../..", b"a/..", b"")},
    "no top": [listing(folder=b"new")],
    "unlisted file": [listing(), ONE_BYTE],
    "index before the first": [listing(m.Entry(b"old", FILE, 1, 0)), m.SmallFiles([m.SmallFile(-1, b"x")])],
    "small file of another size": [listing(m.Entry(b"old", FILE, 2, 0)), ONE_BYTE],
    "negative size": [listing(m.Entry(b"old", FILE, -1, 0))],
    "too long": [*announced(1), (m.Piece(0), b"xx"), m.End(True)],
    "too short": [*announced(1 << 62), (m.Piece(0), b"xx"), m.End(True)],
    "a gap": [*announced(4), (m.Piece(2), b"xx"), (m.Piece(2), b"xx"), m.End(True)],
    "a hole past the end": [*announced(4), m.Hole(5), m.End(True)],
    "blocks that never come": [*announced(4), m.Compare(4, [bytes(16)]), m.End(True)],
    "never sent": [listing(m.Entry(b"old", FILE, 1, 0))],
    "same without comparing": [listing(m.Entry(b"old", FILE, 1, 0)), m.Same(0)],
    "endless listings": [listing(m.Entry(b"%d" % number, FILE, 1, 0)) for number in range(m.WINDOW // 4)],
    "a file of a listing to come": [listing(m.Entry(b"old", FILE, 1, 0)), m.SmallFiles(ONE_BYTE.files, 1)],
    "a piece of a file that has not begun": [*announced(1), (m.Piece(0, 1), b"x"), m.End(True)],
    "omitted while under way": [*announced(1), m.Omitted(0), (m.Piece(0), b"x"), m.End(True)],
    "one name twice at once": [
        *announced(1),
        listing(m.Entry(b"old", FILE, 1, 0)),
        m.Begin(0, FILE, 1, 0, 0, [], listing=1),
        (m.Piece(0), b"x"),
        m.End(True),
    ],
    "too many files at once": [
        listing(*(m.Entry(b"%d" % number, FILE, 0, 0) for number in range(m.MAX_OPEN_FILES + 1))),
        *(m.Begin(number, FILE, 0, 0, 0, []) for number in range(m.MAX_OPEN_FILES + 1)),
        *(m.End(True, number) for number in range(m.MAX_OPEN_FILES + 1)),
    ],
    "a piece over the limit": [*announced(2 * MIB), (m.Piece(0), bytes(2 * MIB)), m.End(True)],
}


@pytest.mark.parametrize("script", BAD_SCRIPTS.values(), ids=BAD_SCRIPTS)
def test_a_receiver_refuses_a_name_or_size_that_does_not_hold(file_node, tmp_path, script):
    top = make(tmp_path / "top", {"target/old": "old", "outside/file": "mine", "target/door": Path("../outside")})
    before = snapshot(top)
    with session(file_node.at(top / "target"), delete=True) as line:
        assert "The sender sent" in last_word(line, script)
    assert snapshot(top) | {"target": None} == before | {"target": None}


def test_a_link_that_was_just_sent_is_not_written_through(file_node, target):
    script = [listing(m.Entry(b"link", LINK, 0, 0, b"real")), listing(m.Entry(b"f", FILE, 1, 0), folder=b"link")]
    make(target, {"real": None})
    with session(file_node.at(target)) as line:
        last_word(line, [*script, m.SmallFiles(ONE_BYTE.files, 1)])
    assert names(target / "real") == []


def test_messages_in_random_order_never_leave_the_target_or_litter_it(file_node, tmp_path):
    chance, steps = random.Random(4), [step for script in BAD_SCRIPTS.values() for step in script[:3]]
    top = make(tmp_path / "top", {"outside/file": "mine", "target/door": Path("../outside")})
    before = snapshot(top / "outside")
    for _ in range(100):
        with session(file_node.at(top / "target")) as line:
            assert isinstance(
                last_word(line, chance.choice(list(BAD_SCRIPTS.values()))[:1] + chance.sample(steps, 4)), str
            )
    assert (snapshot(top / "outside"), litter(top)) == (before, [])
    assert sorted(path.name for path in top.iterdir()) == ["outside", "target"]


def test_a_node_relays_to_nodes_only(file_node, target, tmp_path):
    marker = tmp_path / "ran"
    for location in (b"127.0.0.1:/path", os.fsencode(marker)):
        route = [m.Hop(location, b"", b"")]
        with session(file_node.at(target), route, ssh=[b"sh", b"-c", b"touch " + os.fsencode(marker)]) as line:
            assert last_word(line, [listing()]) == ""
    assert not marker.exists()


def test_a_name_that_comes_twice_ends_as_its_last_version(file_node, target):
    script = [listing(m.Entry(b"old", FILE, 1, 0)), ONE_BYTE, listing(m.Entry(b"old", FILE, 2, 0))]
    with session(file_node.at(make(target, {"old": "older"}))) as line:
        assert last_word(line, [*script, m.SmallFiles([m.SmallFile(0, b"xy")], 1)]) == ""
    assert (target / "old").read_text() == "xy"
