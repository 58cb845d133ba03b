import pytest
from shards.helpers import Server, pack


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def folder(tmp_path):
    """53 numbered samples in 6 shards."""
    return pack(tmp_path / "data", 53, max_samples=10)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorway.shards.files.RETRY_DELAYS_SECONDS", (0.01,) * 5)
    with Server(tmp_path) as server:
        yield server
