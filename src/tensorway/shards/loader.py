"""Batches for training: each sample exactly once an epoch, for any number of shards, ranks and workers."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from tensorway.errors import MissingExtraError, UsageError

try:
    import torch
except ModuleNotFoundError as error:
    raise MissingExtraError("tensorway.shards.Loader", "torch") from error

from torch.utils.data._utils.pin_memory import pin_memory as pin

from tensorway.shards import trainers
from tensorway.shards.arguments import check_count
from tensorway.shards.batches import BatchMaker, Collate, Transform
from tensorway.shards.dataset import Dataset
from tensorway.shards.sampler import Pass, Position, Sampler
from tensorway.shards.workers import Workers

log = logging.getLogger("tensorway.shards")


class Loader:
    """Yields this rank's batches of a Dataset.

    Each sample comes exactly once an epoch, every rank takes len(loader) steps, and no batch is empty. `batch_size`
    is per rank. The ranks' batches of one step, the last two steps aside, depend only on the data, the seed, the
    epoch and `batch_size * world_size`. Unless given, the rank comes from torch.distributed, then RANK, then Slurm.

    The loader has one position, which each delivered batch moves; the last batch moves it to the next epoch. After a
    loop that was left early, the next goes on from there, or with `rewind` starts the epoch again, as evaluation needs.
    By default it rewinds under a Lightning trainer, and elsewhere goes on with a warning. A loaded state always holds.

    `transform` maps each sample, and `collate_fn` each list of results. The other options are torch's DataLoader's.
    """

    # Lightning looks for this. Loader is no DataLoader, because Lightning would give one a sampler that pads.
    batch_sampler = None

    def __init__(
        self,
        data: Dataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        transform: Transform | None = None,
        drop_last: bool = False,
        rewind: bool | None = None,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        if not isinstance(data, Dataset):
            raise TypeError(f"data is a tensorway.shards.Dataset, not {type(data).__name__}. Pass Dataset(source).")
        if timeout < 0:
            raise UsageError(f"timeout is {timeout}. Pass seconds, or 0 to wait for ever.")
        if prefetch_factor is not None:
            check_count(prefetch_factor, "prefetch_factor")
        self.dataset = data
        self.batch_size = check_count(batch_size, "batch_size")
        self.num_workers = check_count(num_workers, "num_workers", least=0)
        # Lightning's seed_everything(workers=True) sets this afterwards.
        self.worker_init_fn = worker_init_fn
        self.sampler = Sampler(
            len(data),
            data._fingerprint,
            batch_size=self.batch_size,
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
        )
        self._rewind = rewind
        self._maker = BatchMaker(data, transform, collate_fn)
        self._options = {
            "pin_memory": pin_memory,
            "timeout": timeout,
            "multiprocessing_context": multiprocessing_context,
            "generator": generator,
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
        }
        self._workers: Workers | None = None
        self._before_last_batch = self.sampler._position
        self._after_last_batch: Position | None = None
        self._has_warned = False
        if not len(self):
            warnings.warn(f"drop_last leaves no batch of the {len(data):,} samples. Lower batch_size.", stacklevel=2)

    def __len__(self) -> int:
        """The steps in a whole epoch, wherever the position is."""
        return len(self.sampler._schedule(0))

    def __iter__(self) -> Iterator[Any]:
        # As a generator, this does nothing until the first next(): Lightning calls iter() before it sets the epoch.
        sampler = self.sampler
        if sampler._position is self._after_last_batch and sampler._position.offset:
            self._follow_unfinished_loop()
        route = sampler._pass()
        # A new object, by which an older loop can tell that this one has taken over.
        position = sampler._position = Position(*sampler._position) if route.schedule else route.position_after(0)
        with contextlib.closing(self._batches(route)) as batches:
            for steps in range(1, len(route.schedule) + 1):
                if sampler._position is not position:
                    raise UsageError(
                        "The loader was moved during this loop, by set_epoch, load_state_dict or another loop. "
                        "Start a new loop, or give each its own loader."
                    )
                batch = next(batches)
                if steps == len(route.schedule):
                    # Lightning never asks past the last batch, so the workers are let go before it.
                    batches.close()
                self._before_last_batch = position
                position = sampler._position = self._after_last_batch = route.position_after(steps)
                yield batch

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches delivered so far, as plain values. It is the same on every rank."""
        return self._state_under(trainers.calling_fit_loop())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes at the next batch. The ranks, workers and batch size may differ; the data and the order may not."""
        self.sampler._load(state)
        if fit_loop := trainers.calling_fit_loop():
            trainers.align(fit_loop, self.sampler)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None}

    def _state_under(self, fit_loop: Any) -> dict[str, Any]:
        is_untrained = fit_loop and trainers.is_in_step(fit_loop)
        return self.sampler._state(self._before_last_batch if is_untrained else self.sampler._position)

    def _follow_unfinished_loop(self) -> None:
        epoch, offset = self.sampler._position
        if trainers.is_calling() if self._rewind is None else self._rewind:
            self.sampler._position = Position(epoch, 0)
        elif self._rewind is None and not self._has_warned:
            # torch's DataLoader would start again, and a look at one batch on one rank puts the ranks out of step.
            self._has_warned = True
            log.warning(
                "This loop goes on after the %d samples of epoch %d that the loader has delivered. Pass rewind=True "
                "to start each loop at the top of the epoch, or rewind=False to go on without this warning.",
                offset,
                epoch,
            )

    def _batches(self, route: Pass) -> Generator[Any, None, None]:
        if self.num_workers:
            if not self._workers:
                options = {**self._options, "worker_init_fn": self.worker_init_fn}
                self._workers = Workers(self._maker, self.num_workers, options)
            yield from self._workers.run(route)
            return
        pins = self._options["pin_memory"] and torch.cuda.is_available()
        for raw in self._maker.reader.stream(route.batches()):
            batch = self._maker.make(raw)
            yield pin(batch) if pins else batch  # type: ignore[no-untyped-call]
