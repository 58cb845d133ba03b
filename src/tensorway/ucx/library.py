"""Chooses one UCX, and loads it."""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tensorway import forks, settings
from tensorway.errors import MissingExtraError
from tensorway.ucx.errors import UcxError

# The module is built against this one. 1.13 has been seen to report success for a put that it lost.
OLDEST_VERSION = (1, 19, 0)

_UCP = "libucp.so.0"
# libucm needs symbols of libucs, so it cannot come first. libucs finds its own.
_IN_LOAD_ORDER = ("libucs.so.0", "libuct.so.0", _UCP)
# UCX reads these as it loads. Left alone it takes over SIGHUP and the crash signals, patches mmap, and logs to stdout.
_GOOD_MANNERS = {
    "UCX_DEBUG_SIGNO": "0",
    "UCX_HANDLE_ERRORS": "none",
    "UCX_MEM_EVENTS": "no",
    "UCX_MEMTYPE_CACHE": "no",
    "UCX_LOG_FILE": "stderr",
}
_USUAL_FOLDERS = ("/opt/hpcx/ucx/lib", "/usr/local/ucx/lib", "/usr/local/lib")
_PRINT_VERSION = """
import ctypes, sys
for path in sys.argv[1:]:
    library = ctypes.CDLL(path)
library.ucp_get_version_string.restype = ctypes.c_char_p
print(library.ucp_get_version_string().decode())
"""


class Library(NamedTuple):
    folder: Path
    version: str
    origin: str

    @property
    def has_rdma(self) -> bool:
        return _has_rdma(self.folder)

    def __str__(self) -> str:
        return f"UCX {self.version} in {self.folder} ({self.origin})"


_loaded: Library | None = None


def load() -> Library:
    """Makes tensorway._ucx importable. The first call chooses for the whole process."""
    global _loaded
    with forks.no_fork:
        _loaded = _loaded or _load()
        return _loaded


def _load() -> Library:
    folder, origin = _choose()
    with _default_variables(_GOOD_MANNERS):
        try:
            ucp = [ctypes.CDLL(str(folder / name)) for name in _IN_LOAD_ORDER][-1]
        except OSError as error:
            raise UcxError(f"Cannot load UCX ({origin}): {error}. Name a working one in TENSORWAY_UCX_DIR.") from None
    ucp.ucp_get_version_string.restype = ctypes.c_char_p
    library = Library(folder, ucp.ucp_get_version_string().decode(), origin)
    if not _is_new_enough(library.version):
        raise UcxError(f"{library} is older than 1.19, and may lose data. Name a newer one in TENSORWAY_UCX_DIR.")
    try:
        importlib.import_module("tensorway._ucx")
    except ImportError as error:
        raise UcxError(
            f"Tensorway's UCX module does not load: {error}. If it was built without UCX, install Tensorway again."
        ) from None
    return library


def _choose() -> tuple[Path, str]:
    # A process can hold only one library of a given name.
    if mapped := re.search(rb"^\S+ \S+ \S+ \S+ \S+ +(/.*)/libucp\.so[.\d]*$", _own_mappings(), re.MULTILINE):
        return Path(os.fsdecode(mapped[1])), "already in this process"
    if named := settings.path_variable("UCX_DIR"):
        for folder in (named, named / "lib", named / "lib64"):
            if (folder / _UCP).exists():
                return folder.absolute(), "from TENSORWAY_UCX_DIR"
        raise UcxError(f"TENSORWAY_UCX_DIR is {named}, which holds no {_UCP}. Name UCX's folder, or unset it.")

    system = list(dict.fromkeys(folder.resolve() for folder in _system_folders() if (folder / _UCP).exists()))
    for folder in filter(_has_rdma, system):
        if _is_usable(folder):
            return folder, "the system's"
    wheel = importlib.util.find_spec("libucx")
    if wheel and wheel.origin:
        return Path(wheel.origin).parent / "lib", "the libucx wheel"
    for folder in system:
        if not _has_rdma(folder) and _is_usable(folder):
            return folder, "the system's"
    raise MissingExtraError("UCX, unless the system has 1.19 or later,", "ucx")


def _own_mappings() -> bytes:
    return Path("/proc/self/maps").read_bytes()


def _system_folders() -> Iterator[Path]:
    yield from (Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder)
    for prefix in (sys.prefix, os.environ.get("CONDA_PREFIX"), os.environ.get("HPCX_UCX_DIR")):
        if prefix:
            yield Path(prefix, "lib")
    with contextlib.suppress(OSError):
        known = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, check=False).stdout
        yield from (Path(os.fsdecode(folder)) for folder in re.findall(rb"=> (.*)/libucp\.so\.0$", known, re.MULTILINE))
    yield from map(Path, _USUAL_FOLDERS)


def _has_rdma(folder: Path) -> bool:
    return any(folder.glob("ucx/libuct_ib.so*"))


def _is_usable(folder: Path) -> bool:
    """Asks in another process, since a library that this one has loaded cannot be exchanged."""
    command = [sys.executable, "-I", "-S", "-c", _PRINT_VERSION, *(str(folder / name) for name in _IN_LOAD_ORDER)]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return _is_new_enough(answer.stdout)


def _is_new_enough(version: str) -> bool:
    found = re.search(r"^(\d+)\.(\d+)\.(\d+)", version, re.MULTILINE)
    return found is not None and tuple(map(int, found.groups())) >= OLDEST_VERSION


@contextlib.contextmanager
def _default_variables(defaults: dict[str, str]) -> Iterator[None]:
    """Only for a while, so that child processes with a UCX of their own do not inherit them."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
