"""Shards for a Lightning trainer, with the position kept in its checkpoints."""

from collections.abc import Mapping
from typing import Any

from tensorway.errors import MissingExtraError, UsageError

try:
    import lightning
except ModuleNotFoundError as error:
    raise MissingExtraError("tensorway.shards.DataModule", "lightning") from error

from tensorway.shards.arguments import check_count
from tensorway.shards.dataset import Dataset
from tensorway.shards.loading.batches import Transform
from tensorway.shards.loading.lightning import Hooks, callback
from tensorway.shards.loading.loader import Loader
from tensorway.shards.loading.source import Data
from tensorway.shards.storage.sources import Source

Split = Data | Source | None
_STAGES = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class DataModule(lightning.LightningDataModule):
    """Loaders for each split, which is a Dataset, Sequences or Mix, or a source for a Dataset.

    A checkpoint resumes at the next batch that was not trained on, also with other ranks or another batch size.
    `shuffle`, `seed` and `drop_last` are for training; the other splits come in order, each sample once.
    `eval_batch_size` and `eval_transform` replace their namesakes there. Other options go to every Loader.
    """

    def __init__(
        self,
        train: Split = None,
        *,
        val: Split = None,
        test: Split = None,
        predict: Split = None,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        transform: Transform | None = None,
        eval_batch_size: int | None = None,
        eval_transform: Transform | None = None,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        self.batch_size = check_count(batch_size, "batch_size")
        self._eval_batch_size = None if eval_batch_size is None else check_count(eval_batch_size, "eval_batch_size")
        self._splits = {"train": train, "val": val, "test": test, "predict": predict}
        training = {"shuffle": shuffle, "seed": seed, "drop_last": drop_last, "transform": transform}
        self._train_options = {**loader_options, **training}
        self._eval_options = {**loader_options, "rewind": True, "transform": eval_transform or transform}
        self._train_loader: Loader | None = None
        self._restored: Mapping[str, Any] | None = None

    def setup(self, stage: str) -> None:
        """Opens the stage's shards, so that a damaged one stops the run before it starts."""
        # Where this package is on the path but not installed, Lightning finds no entry point.
        trainer: Any = self.trainer
        if trainer and not any(isinstance(each, Hooks) for each in trainer.callbacks):
            trainer.callbacks.insert(0, callback())
        for split in _STAGES.get(stage, ()):
            if self._splits[split] is not None:
                self._dataset(split)

    def teardown(self, stage: str) -> None:
        # A checkpoint that was only tested must not decide where a later fit starts.
        self._restored = None

    def train_dataloader(self) -> Loader:
        loader = Loader(self._dataset("train"), self.batch_size, **{**self._ranks(), **self._train_options})
        if self._restored:
            loader.load_state_dict(self._restored)
        self._train_loader, self._restored = loader, None
        return loader

    def val_dataloader(self) -> Loader | list[Loader]:
        is_fitting = self.trainer and self.trainer.state.fn == "fit"
        return [] if is_fitting and self._splits["val"] is None else self._eval_loader("val")

    def test_dataloader(self) -> Loader:
        return self._eval_loader("test")

    def predict_dataloader(self) -> Loader:
        return self._eval_loader("predict")

    def state_dict(self) -> dict[str, Any]:
        if self._restored or self._train_loader is None:
            return dict(self._restored or {})
        return self._train_loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing a checkpoint needs no training data, so this waits for the training loader.
        self._restored = state_dict

    def _dataset(self, split: str) -> Data:
        if (data := self._splits[split]) is None:
            raise UsageError(f"This DataModule has no {split} data. Pass {split}= to it.")
        if not isinstance(data, Data):
            data = self._splits[split] = Dataset(data)
        return data

    def _eval_loader(self, split: str) -> Loader:
        size = self._eval_batch_size or self.batch_size
        data = self._dataset(split)
        try:
            return Loader(data, size, **{**self._ranks(), **self._eval_options})
        except UsageError as error:
            raise UsageError(f"For the {split} data, which takes eval_batch_size and no drop_last: {error}") from None

    def _ranks(self) -> dict[str, Any]:
        if not self.trainer:
            return {}
        # Under tensor parallelism these count the replicas, not the processes.
        replicas = self.trainer.distributed_sampler_kwargs or {}
        return {"rank": replicas.get("rank", 0), "world_size": replicas.get("num_replicas", 1)}
