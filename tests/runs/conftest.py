"""One suite for both databases: `url` gives SQLite in `make test`, and a real PostgreSQL in `make test-services`."""

import json
import sys
from dataclasses import dataclass

import pytest
from runs.servers import Postgres

from tensorway.cli import main
from tensorway.runs import HardwareInfo, Ledger, ModelInfo, SoftwareInfo


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def url(request, tmp_path, home, monkeypatch):
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path}/ledger/runs.sqlite"
    else:
        url = request.getfixturevalue("postgres").new_database()
    monkeypatch.setenv("TENSORWAY_RUNS", url)
    return url


@pytest.fixture
def register(home, monkeypatch):
    """Registers the ids that `runs.rows.run` names, and returns the ledger."""
    monkeypatch.setenv("TENSORWAY_COMMIT", "c0ffee")

    def register(**options):
        ledger = Ledger(**options)
        ledger.write(
            [
                ModelInfo("llama", "Llama 3", "8B", 8.0, "ci"),
                HardwareInfo("a3", "a3-megagpu-8g", "H100", 989, 80.0, "GPU", "Nvidia", "ci"),
                SoftwareInfo("jax", "JAX", "Linux", "MaxText", "ci"),
            ]
        )
        return ledger

    return register


@pytest.fixture
def ledger(url, register):
    return register()


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `tensorway runs ...` through the real entry point, but in this process, which saves a second each time."""

    def cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["tensorway", "runs", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return Result(stopped.value.code, *capsys.readouterr())

    return cli
