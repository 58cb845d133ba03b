"""The packages of the last commit, installed and used outside the checkout by a user who is not root."""

import contextlib
import json
import os
import pwd
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
import tomllib
import zipfile
from pathlib import Path

import pytest
from runs.fake_bigquery import FakeBigQuery
from runs.servers import Postgres

from etcd_server import Etcd
from offline import OFFLINE, ray_settings

pytestmark = [pytest.mark.install, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
USER = pwd.getpwnam("nobody")
AS_USER = ["setpriv", f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--clear-groups"]
BESIDE_MOTO = """
import subprocess, sys, moto.server
moto.server.ThreadedMotoServer("127.0.0.1", 9000, verbose=False).start()
sys.exit(subprocess.call(sys.argv[1:]))
"""


class Newcomer:
    """Has a home folder with a clone in it, and the system's programs. Installed programs run in the home folder."""

    def __init__(self, home):
        self.home, self.clone = home, home / "clone"
        subprocess.run(["git", "clone", "--quiet", "--no-hardlinks", ROOT, self.clone], check=True)
        subprocess.run(["chown", "--recursive", f"{USER.pw_uid}:{USER.pw_gid}", home], check=True)

    def run(self, *command, venv=None, prefix=(), **variables):
        # Only what says how to reach the package index and the model hub is passed on.
        kept = ("PIP_", "HF_HUB_", "HF_ENDPOINT", "SSL_", "REQUESTS_", "HTTP_", "HTTPS_", "NO_PROXY")
        environment = {name: value for name, value in os.environ.items() if name.upper().startswith(kept)}
        path = f"{venv}/bin:" * bool(venv) + "/usr/bin:/usr/sbin"
        environment |= {"HOME": str(self.home), "PATH": path, **variables}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run([*prefix, *AS_USER, *command], cwd=self.home, env=environment, check=False, **output)
        assert result.returncode == 0, result.stdout
        return result.stdout

    def python(self, version):
        """From conda-forge, since root's own may be closed to others. Like many users', it lacks some of `os`."""
        prefix = self.home / f"python{version}"
        if not prefix.exists():
            create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--channel", "conda-forge"]
            subprocess.run([*create, f"python={version}" if version else "python"], check=True)
        return prefix / "bin/python"

    @contextlib.contextmanager
    def environment(self, version="3.11"):
        venv = self.home / f"venv-{os.urandom(4).hex()}"
        self.run(self.python(version), "-m", "venv", venv)
        yield venv
        shutil.rmtree(venv)

    def install(self, venv, *requirements, constrained=True):
        flags = ["--constraint", self.clone / "constraints.txt"] if constrained else []
        self.run("pip", "install", "--no-compile", *flags, *requirements, venv=venv)

    def job(self, venv, *arguments, **options):
        self.run("python", self.clone / "tests/install/jobs.py", *arguments, venv=venv, **options)


@pytest.fixture(scope="module")
def user():
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="tw") as home:  # Ray's socket paths must be short.
        yield Newcomer(Path(home))


@pytest.fixture(scope="module")
def tools(user):
    with user.environment() as venv:
        user.install(venv, *PROJECT["dependency-groups"]["release"])
        yield venv


@pytest.fixture(scope="module")
def built(user, tools):
    """The sdist; the wheel that is built from it, and then repaired as cibuildwheel would; and the git URL."""
    user.run("python", "-m", "build", "--outdir", "dist", user.clone, venv=tools)
    [sdist], [plain] = user.home.glob("dist/*.tar.gz"), user.home.glob("dist/*.whl")
    repair = PROJECT["tool"]["cibuildwheel"]["linux"]["repair-wheel-command"]
    user.run(*shlex.split(repair.format(dest_dir="wheelhouse", wheel=plain)), venv=tools)
    [wheel] = user.home.glob("wheelhouse/*.whl")
    return {"sdist": sdist.as_uri(), "wheel": wheel.as_uri(), "git": f"git+file://localhost{user.clone}"}


def test_the_wheel_is_manylinux_and_holds_only_the_package(built):
    with zipfile.ZipFile(built["wheel"].removeprefix("file://")) as wheel:
        names = [name for name in wheel.namelist() if not name.endswith("/")]
    assert "manylinux" in built["wheel"]
    info = f"tensorway-{PROJECT['project']['version']}.dist-info"
    assert {name.partition("/")[0] for name in names} == {"tensorway", "eic.py", info}
    assert sorted(Path(name).name.partition(".")[0] for name in names if ".so" in name) == ["_native", "_ucx"]


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_cibuildwheel_would_build_for_each_supported_python(user, tools, machine):
    flags = ["--platform", "linux", "--archs", machine, "--print-build-identifiers"]
    listed = user.run("cibuildwheel", *flags, user.clone, venv=tools).split()
    assert listed == [f"cp3{minor}-manylinux_{machine}" for minor in range(11, 11 + max(len(listed), 4))]


def test_the_base_install_needs_no_extra(user, built):
    with user.environment() as venv:
        user.install(venv, built["wheel"])
        user.job(venv, "base")
        installed = {each["name"] for each in json.loads(user.run("pip", "list", "--format=json", venv=venv))}
        assert not installed & {"torch", "ray", "libucx-cu12", "etcd3gw", "aiohttp", "psycopg"}


def test_the_base_install_works_on_the_newest_python_with_the_newest_libraries(user, built):
    with user.environment(version="") as venv:
        user.install(venv, built["sdist"], constrained=False)
        user.job(venv, "base")
        print(user.run("python", "--version", venv=venv))


@pytest.fixture(scope="module")
def with_transformers(user, built):
    """This is also the test of that extra alone."""
    with user.environment() as venv:
        user.install(venv, f"tensorway[transformers] @ {built['wheel']}")
        yield venv


@pytest.mark.parametrize("origin", ["wheel", "sdist", "git"])
def test_each_kind_of_package_runs_the_main_job(user, built, with_transformers, origin):
    user.run("pip", "uninstall", "--yes", "tensorway", venv=with_transformers)
    user.install(with_transformers, f"tensorway[transformers] @ {built[origin]}")
    printed = " ".join(user.run("python", user.clone / "examples/prefix_reuse.py", venv=with_transformers).split())
    assert "Transport: shared memory" in printed
    assert "Tokens reused: 0 " not in printed
    assert "Same answer: yes" in printed


def test_the_manuals_transformers_examples_run(user, with_transformers):
    whole, own_loop = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text())
    source = whole + textwrap.indent(f"input_ids = inputs.input_ids\n{own_loop}print(prefix.reused_tokens)", "    ")
    first, second = re.search(r"# (\d+), then (\d+)", whole).groups()
    printed = user.run("python", "-c", source, venv=with_transformers)
    assert re.findall(r"(?m)^\d+$", printed) == [first, second, second]


@pytest.mark.parametrize("extra", sorted(PROJECT["project"]["optional-dependencies"].keys() - {"transformers"}))
def test_each_extra_works_alone(user, built, extra, tmp_path):
    with user.environment() as venv:
        user.install(venv, f"tensorway[{extra}] @ {built['wheel']}")
        match extra:
            case "bigquery":
                with FakeBigQuery() as service:
                    user.job(venv, extra, service.endpoint)
                assert len(service.ids()) == 1
            case "etcd":
                with Etcd(tmp_path) as etcd:
                    user.job(venv, extra, etcd.address)
            case "postgres":
                with Postgres() as postgres:
                    user.job(venv, extra, postgres.new_database())
            case "ray":
                user.job(venv, extra, prefix=OFFLINE, RAY_TMPDIR=str(user.home), **ray_settings(user.home))
            case "s3":
                user.job(venv, extra, "http://127.0.0.1:9000", prefix=[*OFFLINE, sys.executable, "-c", BESIDE_MOTO])
            case _:
                user.job(venv, extra)
