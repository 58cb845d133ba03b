"""Holds what a connection sends to a rate."""

import time

# Sending in steps so short keeps queues short for others on the link, and shows the peer that this end is alive.
_STEP_SECONDS = 0.02
_MIN_STEP_BYTES = 128


class RateLimit:
    """A token bucket."""

    def __init__(self, bytes_per_second: int) -> None:
        self._rate = bytes_per_second
        self._free_at = time.monotonic()

    def wait(self) -> int:
        """Returns how many bytes may go now."""
        if (seconds := self._free_at - time.monotonic()) > 0:
            time.sleep(seconds)
        return max(int(self._rate * _STEP_SECONDS), _MIN_STEP_BYTES)

    def spend(self, count: int) -> None:
        self._free_at = max(self._free_at, time.monotonic() - _STEP_SECONDS) + count / self._rate
