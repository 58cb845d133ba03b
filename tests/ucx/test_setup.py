"""Which UCX is loaded, which lanes it may use, and what the commands say of them."""

import json
import subprocess
import sys
from pathlib import Path

import libucx
import psutil
import pytest

import tensorway
from support import COMMAND, Program, run
from tensorway.cli import doctor
from tensorway.ucx import handles, lanes

WHEEL = Path(libucx.__file__).parent / "lib"
REPORT = """
    from tensorway.ucx import library
    try:
        print(library.load())
    except tensorway.TensorwayError as error:
        print(type(error).__name__, error)
"""


def first_line(source=REPORT):
    with Program(source) as program:
        return program.read()


@pytest.fixture(autouse=True)
def no_system_ucx(monkeypatch):
    for name in ("CONDA_PREFIX", "LD_LIBRARY_PATH", "HPCX_UCX_DIR"):
        monkeypatch.delenv(name, raising=False)


def installation(prefix, *, rdma, version=None):
    """The wheel's libraries in another place; with `version`, a libucp that only claims it."""
    folder = prefix / "lib"
    (folder / "ucx").mkdir(parents=True)
    for name in ("libucm.so.0", "libucs.so.0", "libuct.so.0", *([] if version else ["libucp.so.0"])):
        (folder / name).write_bytes((WHEEL / name).read_bytes())
    if version:
        source = f'extern "C" const char* ucp_get_version_string() {{ return "{version}"; }}'
        command = ["c++", "-xc++", "-shared", "-fPIC", "-", "-o", folder / "libucp.so.0"]
        subprocess.run(command, input=source, text=True, check=True)
    if rdma:
        (folder / "ucx" / "libuct_ib.so.0").touch()
    return prefix


@pytest.mark.parametrize(
    ("rdma", "version", "chosen"), [(True, None, True), (False, None, False), (True, "1.13.1", False)]
)
def test_a_system_ucx_is_preferred_only_if_it_has_rdma_and_is_new_enough(tmp_path, monkeypatch, rdma, version, chosen):
    monkeypatch.setenv("CONDA_PREFIX", str(installation(tmp_path / "conda", rdma=rdma, version=version)))
    assert (str(tmp_path) in first_line()) == chosen


def test_a_named_ucx_is_taken_or_its_fault_is_named(tmp_path, monkeypatch):
    for folder, words in [
        (installation(tmp_path / "good", rdma=False), "good/lib (from TENSORWAY_UCX_DIR)"),
        (installation(tmp_path / "old", rdma=True, version="1.13.1"), "older than 1.19"),
        (tmp_path, "holds no libucp.so.0"),
    ]:
        monkeypatch.setenv("TENSORWAY_UCX_DIR", str(folder))
        assert words in first_line()


def test_a_ucx_that_the_process_has_loaded_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWAY_UCX_DIR", str(installation(tmp_path, rdma=True)))
    assert f"{WHEEL} (already in this process)" in first_line("\n    import libucx; libucx.load_library()" + REPORT)


def test_without_ucx_the_extra_is_named_and_the_rest_works():
    source = """
        sys.modules["libucx"] = None
        from tensorway.ucx import library
        library._system_folders = list
        with tensorway.local_node(memory="1MiB") as node:
            assert tensorway.connect(node.address).put(["k"], [b"v"]).ok
            assert "libucp" not in open("/proc/self/maps").read()
        try:
            tensorway.ucx.WorkerPool()
        except tensorway.MissingExtraError as error:
            print(error)
    """
    assert "pip install '.[ucx]'" in first_line(source)


def test_loading_leaves_signals_and_the_environment_alone():
    source = """
        def state():
            return dict(os.environ), [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
        __import__("threading").Thread().start()  # The C library takes a signal for its threads.
        before = state()
        pool = tensorway.ucx.WorkerPool()
        print(state() == before)
    """
    assert first_line(source) == "True"


@pytest.mark.parametrize("setting", [None, "all", "^cma", "tcp,shm"])
def test_no_port_is_opened_unless_tcp_is_named(make_pool, monkeypatch, setting):
    monkeypatch.setenv("UCX_TLS", setting) if setting else monkeypatch.delenv("UCX_TLS")
    before = set(psutil.Process().net_connections())
    pool = make_pool()
    opened = set(psutil.Process().net_connections()) - before
    assert bool(opened) == ("tcp/lo" in pool.lanes()) == (setting == "tcp,shm")


def test_doctor_names_the_library_and_the_lanes_to_a_node(start_node):
    findings = json.loads(run("doctor", "--json", "--address", start_node("--ucx").address).stdout)
    details = [finding["detail"] for finding in findings if finding["level"] == "ok"]
    assert any(detail.startswith("UCX 1.") and detail.endswith("with the lanes tcp/lo.") for detail in details)
    assert "UCX reaches the node over tcp/lo." in details


def test_doctor_warns_of_rdma_devices_that_no_lane_uses(tmp_path, monkeypatch):
    monkeypatch.setattr(lanes, "_RDMA_DEVICES", tmp_path / "devices")
    assert [finding.level for finding in doctor._ucx()] == ["ok"]
    (tmp_path / "devices" / "mlx5_0").mkdir(parents=True)
    [_, warning] = doctor._ucx()
    assert (warning.level, "mlx5_0" in warning.detail) == ("warn", True)
    assert lanes.uses_rdma(["posix/memory", "rc_mlx5/mlx5_0:1"])


BRIEF = ["--batch", "3x5KiB", "--data", "1MiB", "--rounds", "1", "--seconds", "0.05", "--json"]


def test_the_benchmark_runs_in_a_process_pair():
    [figure] = json.loads(run("bench", "ucx", *BRIEF).stdout)
    assert (figure["batch"], figure["lanes"], figure["gb_per_second"] > 0) == ("3 x 5 KiB", ["tcp/lo"], True)


def test_the_benchmarks_target_serves_one_writer_that_has_the_token(monkeypatch):
    with subprocess.Popen([*COMMAND, "bench", "ucx", "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE) as target:
        try:
            address = target.stdout.readline().split()[-1].decode()
            with monkeypatch.context() as patch:
                patch.setenv("TENSORWAY_TOKEN", "another token, long enough")
                assert "refused the token" in run("bench", "ucx", "--target", address, *BRIEF).stderr
            assert json.loads(run("bench", "ucx", "--target", address, *BRIEF).stdout)[0]["gb_per_second"] > 0
            assert target.wait(60) == 0
        finally:
            target.kill()
    result = run("bench", "ucx", "--target", address)
    assert (result.returncode, "--listen" in result.stderr) == (1, True)


def test_importing_the_package_loads_no_ucx():
    source = "import tensorway.ucx; print('libucp' in open('/proc/self/maps').read())"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "False\n"


def test_a_connection_to_the_cache_leaves_no_handles_behind(start_node):
    node, before = start_node("--ucx"), handles._remembered.cache_info()
    with tensorway.connect(node.address, transport="ucx", timeout=30) as cache:
        assert cache.put(["key"], [b"value"]).ok
    assert handles._remembered.cache_info() == before
