"""A script stands where ssh would, so no host is reached."""

import shlex

import pytest
from sync.trees import make

from support import eventually
from tensorway.sync import SyncError, sync_dir, transports
from tensorway.sync.protocol.connection import PREAMBLE, frame
from tensorway.sync.protocol.messages import Heartbeat


def log_in(source, script):
    sync_dir(make(source, {}), "host:target", ssh=shlex.join(["sh", "-c", script]))


def test_a_login_that_stalls_shows_what_it_waits_for(source, tmp_path, monkeypatch):
    def once_it_has_spoken(connection, request):
        eventually(spoken.exists)
        connection.timeout = 0.01
        return ask(connection, request)

    spoken, ask = tmp_path / "spoken", transports.ask
    monkeypatch.setattr(transports, "ask", once_it_has_spoken)
    with pytest.raises(SyncError, match=r"has not answered.*To go on, visit this page"):
        log_in(source, f"echo To go on, visit this page >&2; : >{shlex.quote(str(spoken))}; exec cat >/dev/null")


@pytest.mark.parametrize("printed_at", [0, 20], ids=["between two messages", "within one"])
def test_a_program_that_a_login_left_printing_is_named_as_the_cause(source, tmp_path, printed_at):
    answer, stream = frame(Heartbeat(), bytes(100)) + bytes(100), tmp_path / "stream"
    stream.write_bytes(PREAMBLE + answer[:printed_at] + b"You have new mail.\n" + answer[printed_at:])
    with pytest.raises(SyncError, match=r"Another program on host printed.*login script"):
        log_in(source, f"cat {shlex.quote(str(stream))}; exec cat >/dev/null")


def test_a_login_that_is_given_up_may_restore_the_terminal(source, tmp_path):
    restored = tmp_path / "restored"
    restore = shlex.quote(f": >{shlex.quote(str(restored))}; exit")
    with pytest.raises(SyncError):
        log_in(source, f"trap {restore} TERM; exec <&- >&-; while :; do sleep 0.01; done")
    assert restored.exists()
