"""The campaign's own builds of the native code, under build/faults. Run this file to make them."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOP = ROOT / "build/faults"
FUZZER = TOP / "fuzzer/fuzz"

_CHECKED = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS"
_FLAGS = {"asan": _CHECKED, "tsan": "-fsanitize=thread -Wno-tsan"}
# The C++ library too, or a sanitizer cannot find its exceptions in a Python that does not link it.
_PRELOADS = {"asan": ("libasan.so", "libstdc++.so"), "tsan": ("libtsan.so", "libstdc++.so")}

# Bugs that the checker must find. Each is made in a copy of the source: a file, its text, and what replaces that.
BUGS = {
    "unchecked reads": [
        ("client/reader.cpp", "sums[i] != item.checksum", "false"),
        ("store/index.cpp", "!is_steady(file_, found_[i])", "false"),
    ],
    "early reuse": [("store/store.cpp", "if (is_locked(writer)) return false;", "")],
    "no reuse": [("store/store.cpp", "if (is_locked(writer)) return false;", "return false;")],
    "no pins": [("store/store.cpp", "expires_ns, terms.pin}", "expires_ns, 0}")],
    "no deadline": [("wire/socket.cpp", "if (now >= deadline) fail(", "if (false) fail(")],
}


def environment(name, reports):
    """Makes Python processes use a build: "asan", "tsan", or one of BUGS. Sanitizers write to the folder `reports`."""
    sanitizer = name if name in _FLAGS else "asan"
    log = f"log_path={reports}/{sanitizer}"
    return {
        "PYTHONPATH": str(Path(__file__).with_name("site")),
        "CAMPAIGN_MODULES": str(_modules(name)),
        "LD_PRELOAD": " ".join(map(_runtime, _PRELOADS[sanitizer])),
        # Python frees little at exit. The tests handle SIGSEGV, and the shards' reader SIGBUS.
        "ASAN_OPTIONS": f"{log} detect_leaks=0 handle_segv=0 handle_sigbus=0 quarantine_size_mb=32",
        "UBSAN_OPTIONS": f"{log} print_stacktrace=1",
        "TSAN_OPTIONS": f"{log} ignore_noninstrumented_modules=1 report_thread_leaks=0 handle_segv=0",
    }


def sources_with(bug=None):
    """The text of each source file, by its path from the root."""
    paths = [ROOT / "CMakeLists.txt", *sorted(ROOT.glob("native/**/*.*"))]
    sources = {path.relative_to(ROOT): path.read_text() for path in paths}
    for name, right, wrong in BUGS.get(bug, ()):
        path = Path("native", name)
        assert sources[path].count(right) == 1, f"{path} has changed. Mend the bug {bug!r} in {__file__}."
        sources[path] = sources[path].replace(right, wrong)
    return sources


def missing():
    """Debian's packages that the campaign needs, and this machine lacks."""
    programs = {"g++": "g++", "clang++": "clang", "etcd": "etcd-server", "etcdctl": "etcd-client"}
    packages = [package for program, package in programs.items() if not shutil.which(program)]
    if "clang" in packages or not any(Path(_output("clang++", "--print-runtime-dir")).glob("libclang_rt.fuzzer*")):
        packages.append("libclang-rt-dev")
    if not shutil.which("initdb") and not any(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
        packages.append("postgresql")
    return packages


def build(name):
    if name == "fuzzer":
        options = ["-DCMAKE_CXX_COMPILER=clang++", f"-DCMAKE_CXX_FLAGS={_CHECKED}"]
        return _cmake(ROOT / "tests/native", FUZZER.parent, options)
    # A bug shares ASan's objects, so it costs only the files that it touches.
    sanitizer = name if name in _FLAGS else "asan"
    sources, folder, stamp = sources_with(name), TOP / sanitizer, _modules(name) / "sources.sha256"
    digest = hashlib.sha256(repr((sources, _FLAGS[sanitizer], sys.version)).encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return None
    _mirror(sources, folder / "source")
    options = [
        "-DCMAKE_CXX_COMPILER=g++",
        f"-DCMAKE_CXX_FLAGS={_FLAGS[sanitizer]}",
        "-DTENSORWAY_FAULT_POINTS=ON",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DCMAKE_PREFIX_PATH={_package('nanobind')};{_package('libucx')}",
        "-DCMAKE_SKIP_RPATH=ON",
        f"-DCMAKE_PROJECT_INCLUDE={Path(__file__).with_name('precompile.cmake')}",
    ]
    _cmake(folder / "source", folder / "objects", options)
    stamp.parent.mkdir(parents=True, exist_ok=True)
    for module in (folder / "objects").glob("*.so"):
        shutil.copy(module, stamp.parent)
    return stamp.write_text(digest)


def _modules(name):
    return TOP / "modules" / name.replace(" ", "-")


def _mirror(sources, folder):
    """Writes only what differs, so that only that is compiled again."""
    for path in folder.glob("native/**/*.*"):
        if path.relative_to(folder) not in sources:
            path.unlink()
    for name, text in sources.items():
        if not (path := folder / name).exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


def _cmake(source, folder, options):
    cheap = ["-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_CXX_FLAGS_DEBUG=-O1 -g1"]
    _output("cmake", "-G", "Ninja", "-S", source, "-B", folder, *cheap, *options)
    _output("cmake", "--build", folder, "--parallel", str(len(os.sched_getaffinity(0))))


def _package(name):
    return Path(importlib.util.find_spec(name).origin).parent


def _runtime(library):
    return _output("g++", f"-print-file-name={library}")


def _output(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"{command}\n{result.stdout[-5000:]}{result.stderr[-5000:]}"
    return result.stdout.strip()


if __name__ == "__main__":
    if packages := missing():
        sys.exit(f"The fault campaign needs more programs. On Debian: apt-get install {' '.join(packages)}")
    for name in sys.argv[1:] or ["tsan", "asan", *BUGS, "fuzzer"]:
        print(f"Building for the campaign: {name}", flush=True)
        build(name)
