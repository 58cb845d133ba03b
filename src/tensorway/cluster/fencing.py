"""A node that may have been removed from its cluster stops serving plain keys, since others may own them by now.

It knows that it is a member for as long as its lease in etcd lasts. Without etcd it asks the other members, so that an
outage of etcd alone costs nothing. If one of them is silent too, that is just what a partition looks like.
"""

import enum
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable

_CUT_OFF = (
    "Neither etcd nor the other members have confirmed this node for --grace, so it refuses plain keys until they do. "
    "Mend the network between them, or start etcd."
)
_LOCKED_OUT = (
    "etcd has refused this node's login for --grace, so it refuses plain keys. "
    "Make the login valid again, or restart the node with another."
)

log = logging.getLogger(__name__)


class Answer(enum.Enum):
    """A member's, when it is asked for a later member list."""

    NONE_LATER = enum.auto()  # or its host says that it is not running
    LATER = enum.auto()
    SILENT = enum.auto()


class SelfFence:
    def __init__(
        self, lease_seconds: float, ask_members: Callable[[], Iterable[Answer]], fence: Callable[[bool], None]
    ) -> None:
        # Whether etcd's hosts say that it is not running. It then removes nobody, whoever can reach it.
        self.is_etcd_stopped = False
        # Whether etcd refuses its login. It would not hear of a new member, whatever its lease and the others say.
        self.is_locked_out = False
        self._lease_seconds, self._ask_members, self._fence = lease_seconds, ask_members, fence
        self._lock = threading.Lock()
        self._until = 0.0
        self._is_fenced = False

    def start(self) -> None:
        for work in (self._watch_clock, self._watch_members):
            threading.Thread(target=work, name="tensorway-fence", daemon=True).start()

    def confirm(self, at: float) -> None:
        """The node was a member at this time, by the monotonic clock."""
        if self.is_locked_out:
            return
        with self._lock:
            self._until = max(self._until, at + self._lease_seconds)
            if self._is_fenced and time.monotonic() < self._until:
                self._is_fenced = False
                self._fence(False)
                log.info("This node is known to be a member, and serves plain keys again.")

    def _watch_clock(self) -> None:
        while True:
            time.sleep(min(max(self._until - time.monotonic(), 0.1), self._lease_seconds / 3))
            with self._lock:
                if not self._is_fenced and time.monotonic() >= self._until:
                    self._is_fenced = True
                    self._fence(True)
                    log.warning(_LOCKED_OUT if self.is_locked_out else _CUT_OFF)

    def _watch_members(self) -> None:
        while True:
            time.sleep(max(self._until - time.monotonic() - self._lease_seconds * 2 / 3, self._lease_seconds / 12))
            began = time.monotonic()
            if self._until - began > self._lease_seconds * 2 / 3:
                continue
            answers = Counter(self._ask_members())
            may_be_silent = answers.total() // 2 if self.is_etcd_stopped else 0
            if not answers[Answer.LATER] and answers[Answer.SILENT] <= may_be_silent:
                self.confirm(began)
