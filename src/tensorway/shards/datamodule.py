"""Shards for a Lightning trainer, with the position kept in its checkpoints."""

from collections.abc import Mapping
from typing import Any

from tensorway.errors import MissingExtraError, UsageError

try:
    import lightning
except ModuleNotFoundError as error:
    raise MissingExtraError("tensorway.shards.DataModule", "lightning") from error

from tensorway.shards.arguments import check_count
from tensorway.shards.batches import Transform
from tensorway.shards.dataset import Dataset
from tensorway.shards.loader import Loader
from tensorway.shards.sampler import Position
from tensorway.shards.sources import Source

Split = Dataset | Source | None
_STAGES = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class DataModule(lightning.LightningDataModule):
    """Loaders for each split, which is a Dataset or a source for one.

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
        # The sanity check leaves a validation half done, and the real one must not go on from there.
        self._eval_options = {**loader_options, "rewind": True, "transform": eval_transform or transform}
        self._train_loader: _TrainLoader | None = None
        self._restored: Mapping[str, Any] | None = None

    def setup(self, stage: str) -> None:
        """Opens the stage's shards, so that a damaged one stops the run before it starts."""
        for split in _STAGES.get(stage, ()):
            if self._splits[split] is not None:
                self._dataset(split)

    def teardown(self, stage: str) -> None:
        # A checkpoint that was only tested must not decide where a later fit starts.
        self._restored = None

    def train_dataloader(self) -> Loader:
        trainer, state = self.trainer, self._restored
        if not state and trainer and trainer.fit_loop.epoch_loop.batch_progress.total.ready:
            # The same trainer goes on: it reloads its loaders, or fit() was called again.
            state = self.state_dict()
        loader = _TrainLoader(self._dataset("train"), self.batch_size, **{**self._ranks(), **self._train_options})
        loader.module = self
        if state:
            loader.load_state_dict(state)
            if trainer:
                _align(trainer.fit_loop, loader)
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
        return dict(self._restored or (self._train_loader.state_dict() if self._train_loader is not None else {}))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing a checkpoint needs no training data, so this waits for the training loader.
        self._restored = state_dict

    def _dataset(self, split: str) -> Dataset:
        if (data := self._splits[split]) is None:
            raise UsageError(f"This DataModule has no {split} data. Pass {split}= to it.")
        if not isinstance(data, Dataset):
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


class _TrainLoader(Loader):
    module: DataModule

    def state_dict(self) -> dict[str, Any]:
        """Leaves out a batch whose step has not ended, as when an exception or a signal causes the checkpoint."""
        trainer = self.module.trainer
        progress = trainer and trainer.fit_loop.epoch_loop.batch_progress.current
        is_in_step = progress and progress.ready > progress.processed  # type: ignore[attr-defined]
        return self.sampler._state(self._before_last_batch if is_in_step else self.sampler._position)


def _align(fit_loop: Any, loader: Loader) -> None:
    """Sets Lightning's counters to the loader's position.

    Lightning ends an epoch by its own count of batches, which is wrong for another global batch size. It also
    counts an epoch as done when max_steps or a callback stops it half-way. Either would lose samples.
    """
    epochs, batches = fit_loop.epoch_progress, fit_loop.epoch_loop.batch_progress
    epoch, offset = loader.sampler._position
    if batches.total.ready > batches.total.processed:
        batches.total.ready = batches.total.started = batches.total.processed
        batches.is_last_batch = False
    if offset and epoch == epochs.current.processed - 1 and not batches.is_last_batch:
        for counter in (epochs.current, epochs.total):
            counter.ready = counter.started = epoch + 1
            counter.processed = counter.completed = epoch
        fit_loop.restarting = True

    if epoch > epochs.current.processed:
        done = len(loader)
    elif offset and epoch == epochs.current.processed:
        done = len(loader) - len(loader.sampler._schedule(offset))
    else:
        loader.sampler._position = Position(epochs.current.processed, 0)
        done, batches.is_last_batch = 0, False
    batches.current.ready = batches.current.started = batches.current.processed = done
    # A checkpoint from on_train_batch_end is one short here, which Lightning makes up itself.
    batches.current.completed = done - (batches.total.processed - batches.total.completed)
