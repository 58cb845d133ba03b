"""A script stands where ssh would, so no host is reached."""

import shlex

import pytest
from sync.trees import make

from support import eventually
from tensorway.sync import SyncError, sync_dir, transports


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


def test_a_login_that_is_given_up_may_restore_the_terminal(source, tmp_path):
    restored = tmp_path / "restored"
    restore = shlex.quote(f": >{shlex.quote(str(restored))}; exit")
    with pytest.raises(SyncError):
        log_in(source, f"trap {restore} TERM; exec <&- >&-; while :; do sleep 0.01; done")
    assert restored.exists()
