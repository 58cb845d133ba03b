import pytest
import torch
from shards.helpers import labels

from tensorway import UsageError
from tensorway.shards import Dataset, Loader


def test_the_rank_comes_lazily_from_torch_then_rank_then_slurm(folder, monkeypatch, tmp_path):
    loader = Loader(Dataset(folder), 53)
    monkeypatch.setenv("SLURM_PROCID", "2")
    monkeypatch.setenv("SLURM_NTASKS", "3")
    assert labels(loader) == list(range(53))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    assert labels(loader) == list(range(36, 53))
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(UsageError, match="WORLD_SIZE"):
        len(loader)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert labels(loader) == list(range(27, 53))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", (tmp_path / "meeting").as_uri(), rank=0, world_size=1)
    try:
        assert labels(loader) == list(range(53))
    finally:
        torch.distributed.destroy_process_group()
