"""Keeps a name to one publisher at a time.

The cache has no compare-and-swap. So each contender stores a heartbeat of its own and then lists the others': of two
that overlap, at least one sees the other. Heartbeats expire, which frees the name of a publisher that has died.
"""

import os
import secrets
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tensorway import host
from tensorway.cache.client import Status
from tensorway.errors import UnavailableError
from tensorway.weights.errors import InterruptedPublishError, WeightsError
from tensorway.weights.manifest import content_id
from tensorway.weights.repository import Key, Repository

_BEAT_SECONDS = 0.5
_TTL_SECONDS = 5.0
# What is begun while the claim holds has at least this long to take effect.
_MARGIN_SECONDS = 1.0

_our_nonces: set[str] = set()


class _Heartbeat(NamedTuple):
    nonce: str
    machine: str
    pid: str
    role: str
    number: str

    def is_left_over(self) -> bool:
        """Whether its publisher is known to have ended, so that there is no need to wait for it to expire."""
        if self.machine != _machine() or not self.pid.isdecimal():
            return False
        if int(self.pid) == os.getpid():
            return self.nonce not in _our_nonces
        try:
            os.kill(int(self.pid), 0)
        except (ProcessLookupError, PermissionError) as error:
            return isinstance(error, ProcessLookupError)
        return False


class Claim:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._pid = os.getpid()
        self._nonce = secrets.token_hex(8)
        self._role = "waits"
        self._keys: list[str] = []
        self._count = 0
        self._holds_until = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="tensorway-claim", daemon=True)

    def acquire(self) -> set[Key]:
        """Waits for a silent publisher's heartbeats to expire, and refuses a live one. Returns the name's keys."""
        _our_nonces.add(self._nonce)
        try:
            self._beat()
            self._thread.start()
            keys = self._outlast_rivals()
            self.check()
        except BaseException:
            self.close()
            raise
        self._role = "holds"
        return keys

    def holds(self) -> bool:
        return os.getpid() == self._pid and _now() < self._holds_until

    def check(self) -> None:
        if not self.holds():
            raise InterruptedPublishError(
                f"This publisher was stalled or cut off, and lost its hold on {self._repository.name!r}. Publish again."
            )

    def close(self) -> None:
        if os.getpid() != self._pid or self._closed.is_set():
            return
        self._closed.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        self._holds_until = 0.0
        _our_nonces.discard(self._nonce)
        self._repository.delete(self._keys)

    def _outlast_rivals(self) -> set[Key]:
        first: set[_Heartbeat] | None = None
        while True:
            keys = self._repository.keys()
            fields = (key.id.split("-") for key in keys if key.kind == "claim")
            beats = {_Heartbeat(*each) for each in fields if len(each) == len(_Heartbeat._fields)}
            if not (rivals := {beat for beat in beats if beat.nonce != self._nonce and not beat.is_left_over()}):
                return keys
            first = first or rivals
            # Of two that start together, one gives way.
            if any(beat.role == "holds" or beat.nonce < self._nonce for beat in rivals - first):
                raise WeightsError(
                    f"{self._repository.name!r} has another publisher. Close that one first, or choose another name."
                )
            time.sleep(1.2 * _BEAT_SECONDS)

    def _keep_beating(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS) and self.holds():
            try:
                self._beat()
            except (UnavailableError, WeightsError):
                continue

    def _beat(self) -> None:
        repository, began = self._repository, _now()
        self._count += 1
        beat = _Heartbeat(self._nonce, _machine(), str(self._pid), self._role, str(self._count))
        key = repository.key("claim", "-".join(beat))
        # A dead publisher may have left no room for a pin, and only its successor can make some.
        for pin in (True, False):
            if repository.answered(repository.records.put([key], [b""], ttl=_TTL_SECONDS, pin=pin)) == [Status.OK]:
                break
        else:
            raise repository.no_space()
        earlier, self._keys = self._keys[-1:], [*self._keys[-int(_TTL_SECONDS / _BEAT_SECONDS) :], key]
        # A node that restarted empty has shown no heartbeat for a moment.
        is_unbroken = not earlier or (any(repository.answered(repository.records.exists(earlier))) and self.holds())
        self._holds_until = began + _TTL_SECONDS - _MARGIN_SECONDS if is_unbroken else 0.0


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _machine() -> str:
    """Equal among the processes that see the same process ids."""
    return content_id(host.boot_id() + bytes(Path("/proc/self/ns/pid").readlink()))[:16]
