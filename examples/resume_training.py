"""Packs a dataset, trains on two ranks, kills them in mid-epoch, and resumes from the checkpoint on three.

    python examples/resume_training.py [--resume-ranks 3]

It needs the 'lightning' extra, and runs on the CPU.
"""

import argparse
import json
import logging
import os
import signal
import tempfile
import warnings
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.multiprocessing.spawn import ProcessExitedException

from tensorway import shards

# A prime, so that no batch size or count of ranks divides it.
SAMPLES = 499
BATCH_SIZE = 8
CHECKPOINT_STEPS = 10
KILL_STEP = 13


class Classifier(lightning.LightningModule):
    """Logs the keys of each step, and dies before `kill_step`."""

    def __init__(self, logs: Path, kill_step: int | None) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(16, 2)
        self.logs, self.kill_step = logs, kill_step

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        if self.global_step == self.kill_step:
            os.kill(os.getpid(), signal.SIGKILL)
        with (self.logs / f"rank-{self.global_rank}.jsonl").open("a") as log:
            print(json.dumps({"step": self.global_step, "keys": batch["__key__"]}), file=log)
        return torch.nn.functional.cross_entropy(self.layer(batch["npy"]), batch["cls"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


class OneHostDDP(DDPStrategy):
    """The ranks meet through a file, so that this example opens no port to the network. Plain "ddp" works alike."""

    def setup_distributed(self) -> None:
        assert isinstance(self.lightning_module, Classifier)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self.set_world_ranks()
        meeting = (self.lightning_module.logs / "meeting").as_uri()
        torch.distributed.init_process_group("gloo", meeting, rank=self.global_rank, world_size=self.world_size)
        super().setup_distributed()


def pack(folder: Path) -> None:
    random = np.random.default_rng(0)
    with shards.Writer(folder, max_samples=100) as out:
        for number in range(SAMPLES):
            features = random.standard_normal(16, np.float32)
            out.write({"__key__": f"{number:04d}", "npy": features, "cls": int(features.sum() > 0)})


def train(work: Path, name: str, *, ranks: int, kill_step: int | None = None, checkpoint: Path | None = None) -> None:
    (work / name).mkdir()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=OneHostDDP(start_method="fork"),
        max_epochs=1,
        callbacks=[ModelCheckpoint(work / name, filename="latest", every_n_train_steps=CHECKPOINT_STEPS)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = shards.DataModule(work / "shards", batch_size=BATCH_SIZE, seed=1)
    trainer.fit(Classifier(work / name, kill_step), data, ckpt_path=checkpoint)


def trained_keys(logs: Path, steps: range) -> list[str]:
    records = [json.loads(line) for log in logs.glob("rank-*.jsonl") for line in log.read_text().splitlines()]
    return [key for record in records if record["step"] in steps for key in record["keys"]]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on two ranks, be killed, and resume on others.")
    parser.add_argument("--resume-ranks", type=int, default=3)
    ranks = parser.parse_args().resume_ranks
    warnings.simplefilter("ignore")
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.ERROR)

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        pack(work / "shards")
        print(f"packed {SAMPLES} samples", flush=True)
        try:
            train(work, "first", ranks=2, kill_step=KILL_STEP)
        except ProcessExitedException as death:
            print(f"2 ranks died of {death.signal_name} at step {KILL_STEP}", flush=True)
        before = trained_keys(work / "first", range(CHECKPOINT_STEPS))
        print(f"the checkpoint of step {CHECKPOINT_STEPS} had trained on {len(before)} samples", flush=True)

        train(work, "second", ranks=ranks, checkpoint=work / "first" / "latest.ckpt")
        after = trained_keys(work / "second", range(SAMPLES))
        print(f"{ranks} ranks resumed, and trained on {len(after)}")
        if sorted(before + after) != [f"{number:04d}" for number in range(SAMPLES)]:
            raise SystemExit("some sample was lost or repeated")
        print("each sample came exactly once")


if __name__ == "__main__":
    main()
