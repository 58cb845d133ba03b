"""A client's log: the only place where the cause behind a failure code can be read."""

import logging
import os
import socket
import time
import weakref
from pathlib import Path

from tensorway import settings
from tensorway.compat.eic.options import LogLevel
from tensorway.errors import UsageError

REPEAT_SECONDS = 10.0

_LEVELS: dict[int | None, int] = {
    None: logging.INFO,
    LogLevel.TRACE: logging.DEBUG,
    LogLevel.DEBUG: logging.DEBUG,
    LogLevel.INFO: logging.INFO,
    LogLevel.WARNING: logging.WARNING,
    LogLevel.ERROR: logging.ERROR,
    LogLevel.FATAL: logging.CRITICAL,
}

_logger = logging.getLogger("tensorway.compat.eic")
# The cache's client knows why a node was lost, so its records belong in the file too.
_cache_logger = logging.getLogger("tensorway.cache")


class _File:
    """One process's file in one folder, open for as long as a client uses it."""

    def __init__(self, path: Path, level: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        self.handler.setLevel(level)
        self.handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s [%(process)d] %(message)s"))
        _cache_logger.addHandler(self.handler)
        weakref.finalize(self, _close, self.handler)


def _close(handler: logging.Handler) -> None:
    _cache_logger.removeHandler(handler)
    handler.close()


_files: weakref.WeakValueDictionary[Path, _File] = weakref.WeakValueDictionary()


class Log:
    """Writes to a file at the client's level, and to Python's logging at whatever level the program set."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, level: int | None = None) -> None:
        if level not in _LEVELS:
            raise UsageError(f"log_level is {level!r}. Pass a number from 0 to 5.")
        self._level = _LEVELS[level]
        self._quiet_until: dict[object, float] = {}
        self._file: _File | None = None
        if not folder:
            return
        path = Path(os.path.realpath(settings.typed_path(os.fspath(folder))))
        path /= f"eic-{socket.gethostname()}-{os.getpid()}.log"
        try:
            self._file = _files[path] = _files.get(path) or _File(path, self._level)
        except OSError as error:
            self.write(
                logging.WARNING,
                f"log_dir {folder} cannot be written ({error.strerror}), so no log file is kept. "
                "Choose a folder that this user can write.",
            )
        else:
            self._file.handler.setLevel(min(self._file.handler.level, self._level))

    def write(self, level: int, message: str) -> None:
        _logger.log(level, "eic: %s", message)
        if self._file and level >= self._level:
            self._file.handler.handle(logging.LogRecord(_logger.name, level, "", 0, message, None, None))

    def failure(self, call: str, kind: object, cause: str) -> None:
        """Logs each kind of failure of a call once in a while: a dead node fails thousands a second."""
        now = time.monotonic()
        if now >= self._quiet_until.get((call, kind), now):
            self._quiet_until[call, kind] = now + REPEAT_SECONDS
            self.write(logging.ERROR, f"{call} failed: {cause}")
