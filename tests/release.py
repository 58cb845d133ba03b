"""The first release, from this repository's history: its files, and a build of it in build/release."""

import fcntl
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

COMMIT = "8e7bc12"
ROOT = Path(__file__).parent.parent


def _git(*arguments):
    result = subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, check=False)
    assert result.returncode == 0, f"{result.stderr.decode()}In a shallow clone, run: git fetch --unshallow"
    return result.stdout


def released_text(path):
    return _git("show", f"{COMMIT}:{path}").decode()


def released_pages():
    return [
        name for name in _git("ls-tree", "--name-only", COMMIT, ".", "docs/").decode().split() if name.endswith(".md")
    ]


def released_python():
    """A Python that has the release in place of this tree, and the same packages otherwise."""
    folder = ROOT / "build" / "release"
    folder.parent.mkdir(exist_ok=True)
    with (folder.parent / "release.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            _build(folder)
    return folder / "bin" / "python"


def _build(folder):
    shutil.rmtree(folder, ignore_errors=True)
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/python*/site-packages")
    with tempfile.TemporaryDirectory() as source:
        subprocess.run(["tar", "-x", "-C", source], input=_git("archive", COMMIT), check=True)
        install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", packages, source]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (packages / "development.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "built").touch()


if __name__ == "__main__":
    released_python()
