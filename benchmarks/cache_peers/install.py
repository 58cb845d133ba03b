"""Installs the peers into build/, apart from each other and from Tensorway's environment."""

import shutil
import subprocess
import sys
from pathlib import Path

_HOME = Path(__file__).resolve().parents[2] / "build" / "cache-peers"
PROGRAMS, MOONCAKE, YUANRONG = (_HOME / name for name in ("programs", "mooncake", "yuanrong"))

_CONDA = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]
# Their stores import none of their dependencies.
_PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", "--target"]
_RECIPES = {
    # Mooncake links the last two, even for TCP.
    PROGRAMS: (_CONDA, "valkey-server=9.1 rdma-core libnuma"),
    MOONCAKE: (_PIP, "mooncake-transfer-engine-non-cuda==0.3.13.post1"),
    YUANRONG: (_PIP, "openyuanrong-datasystem==0.8.1"),
}


def install() -> None:
    for folder, (command, packages) in _RECIPES.items():
        stamp = folder / "installed.txt"
        if stamp.exists() and stamp.read_text() == packages:
            continue
        if not shutil.which(command[0]):
            raise SystemExit(f"Installing {packages} needs {command[0]}, which is not on PATH.")
        print(f"installing {packages} into {folder} ...", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run([*command, str(folder), *packages.split()], check=True)
        stamp.write_text(packages)
