"""Batches for training: each sample exactly once an epoch, for any number of shards, ranks and workers."""

import contextlib
import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

from tensorway.errors import MissingExtraError, UsageError

try:
    import torch
except ModuleNotFoundError as error:
    raise MissingExtraError("tensorway.shards.Loader", "torch") from error

from tensorway.shards.arguments import check_count
from tensorway.shards.loading import accelerate, lightning, transformers
from tensorway.shards.loading.batches import BatchMaker, Collate, Transform
from tensorway.shards.loading.ranks import Ranks
from tensorway.shards.loading.sampler import Plan, Planner, Sampler
from tensorway.shards.loading.source import Data, source_of
from tensorway.shards.loading.workers import Workers, pin, while_cheap
from tensorway.shards.storage.reader import read_ahead
from tensorway.units import parse_size

log = logging.getLogger("tensorway.shards")
_told_of_window: weakref.WeakSet[Data] = weakref.WeakSet()


class Loader:
    """Yields this rank's batches of a Dataset, Sequences or Mix.

    Each sample comes exactly once an epoch, every rank takes len(loader) steps, and no batch is empty. `batch_size`
    is per rank. The ranks' batches of one step, the last two steps aside, depend only on the data, the seed, the
    epoch and `batch_size * world_size`. Unless given, the rank comes from torch.distributed, then RANK, then Slurm.

    The loader has one position, which each delivered batch moves; the last batch moves it to the next epoch. A look at
    one batch costs the next loop nothing. After a longer loop that was left early, the next goes on with `shuffle`, and
    starts again without it, unless `rewind` says which. To start again never goes back past a loaded state.

    With `window`, shuffling draws from runs of neighbours that add up to about that size over all ranks, so that remote
    reads are few and large.

    `transform` maps each sample, and `collate_fn` each list of results. The other options are torch's DataLoader's.
    """

    # Accelerate copies this to a DataLoader with no workers, which refuses anything else.
    prefetch_factor = None

    def __init__(
        self,
        data: Data,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        window: int | str | None = None,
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
        self._source = source_of(data, "data")
        window_bytes = None if window is None else check_count(parse_size(window, name="window"), "window")
        if timeout < 0:
            raise UsageError(f"timeout is {timeout}. Pass seconds, or 0 to wait for ever.")
        if prefetch_factor is not None:
            check_count(prefetch_factor, "prefetch_factor")
        self.dataset = data
        self.batch_size = check_count(batch_size, "batch_size")
        self._num_workers = check_count(num_workers, "num_workers", least=0)
        # Lightning's seed_everything(workers=True) sets this afterwards.
        self.worker_init_fn = worker_init_fn
        self._planner = Planner(
            self._source,
            Ranks(rank, world_size),
            batch_size=self.batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            rewind=rewind,
            window_bytes=window_bytes,
        )
        self.sampler = Sampler(self._planner)
        self._maker = BatchMaker(self._source, transform, collate_fn)
        self._needs_workers = any([transform, collate_fn, worker_init_fn, timeout])
        self._options = {
            "pin_memory": pin_memory,
            "timeout": timeout,
            "multiprocessing_context": multiprocessing_context,
            "generator": generator,
            "prefetch_factor": prefetch_factor,
            "persistent_workers": persistent_workers,
        }
        self._workers: Workers | None = None
        if not len(self):
            warnings.warn(f"drop_last leaves no batch of the {len(data):,} samples. Lower batch_size.", stacklevel=2)
        if shuffle and window is None and self._source.is_remote and data not in _told_of_window:
            _told_of_window.add(data)
            log.warning(
                "Shuffling remote data costs about one request for each sample, or %s an epoch. "
                'Pass window="1GiB" to the Loader to read runs of neighbours instead.',
                f"{len(data):,}",
            )

    def __len__(self) -> int:
        """The steps in a whole epoch, wherever the position is."""
        # This is all that Hugging Face's Trainer asks before it resumes, and it may have been imported only now.
        transformers.watch_trainers()
        return len(self._planner.schedule(0))

    def __iter__(self) -> Iterator[Any]:
        # As a generator, this does nothing until the first next(): Lightning calls iter() before it sets the epoch.
        cursor = self._planner.cursor
        if cursor.sits_out:
            return
        loop = cursor.begin()
        plan = self._planner.plan(loop.start)
        steps = len(plan.schedule)
        with (
            contextlib.closing(self._batches(plan)) as batches,
            accelerate.reporting(plan, cursor) as progress,
        ):
            for step in range(steps):
                if cursor.loop is not loop:
                    raise UsageError(
                        "The loader was moved during this loop, by set_epoch, load_state_dict or another loop. "
                        "Start a new loop, or give each its own loader."
                    )
                batch = next(batches)
                if step == steps - 1:
                    # Trainers never ask past the last batch, so the workers are let go before it.
                    batches.close()
                if progress:
                    batch = progress.deliver(step, batch)
                cursor.advance(plan.position_after(step + 1))
                yield batch
        if cursor.loop is loop:
            cursor.move(plan.position_after(steps))

    def set_epoch(self, epoch: int) -> None:
        """The same as `sampler.set_epoch`. Hugging Face's Trainer calls this one."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches delivered so far, as plain values. It is the same on every rank."""
        return self._planner.state(self._planner.cursor.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes at the next batch. The ranks, workers and batch size may differ; the data and the order may not."""
        self._planner.load(state)

    def _batches(self, plan: Plan) -> Generator[Any, None, None]:
        source, made = self._source, 0
        # A remote window is fetched here, since every worker would need all its runs.
        is_fetched_here = bool(plan.window) and source.is_remote
        raws = read_ahead(source.read, plan.windows()) if is_fetched_here else source.stream(plan.batches())
        with contextlib.closing(raws):
            batches: Iterable[Any] = map(self._maker.make, raws)
            if self._num_workers and (self._needs_workers or (source.is_remote and not is_fetched_here)):
                batches = ()
            elif self._num_workers:
                batches = while_cheap(batches, self.batch_size, source.sample_bytes)
            pins = self._options["pin_memory"] and torch.cuda.is_available()
            for batch in batches:
                made += 1
                yield pin(batch) if pins else batch

            if not self._workers:
                options = {**self._options, "worker_init_fn": self.worker_init_fn}
                self._workers = Workers(self._maker, self._num_workers, options)
            rest = self._planner.plan(plan.position_after(made))
            yield from self._workers.run(raws if is_fetched_here else (batch.tolist() for batch in rest.batches()))

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_batch_samplers"}
        return object.__new__, (type(self),), {**state, "_workers": None}

    # The rest is what trainers look for.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Fabric and Accelerate take only a DataLoader, while Lightning's Trainer takes one apart to predict."""
        return type(self) if lightning.is_trainer_running() else torch.utils.data.DataLoader

    @functools.cached_property
    def _batch_samplers(self) -> weakref.WeakSet[accelerate.BatchSampler]:
        return weakref.WeakSet()

    @property
    def batch_sampler(self) -> accelerate.BatchSampler:
        self._batch_samplers.add(sampler := accelerate.BatchSampler(self, self.sampler))
        return sampler

    @property
    def num_workers(self) -> int:
        """A DataLoader that is built on `batch_sampler` copies this, and must start no workers of its own."""
        return 0 if self._batch_samplers else self._num_workers

    @num_workers.setter
    def num_workers(self, count: int) -> None:
        self._num_workers, self._workers = check_count(count, "num_workers", least=0), None

    @property
    def collate_fn(self) -> Collate:
        return functools.partial(accelerate.take_batch, self._batch_samplers)

    @property
    def use_stateful_dataloader(self) -> bool:
        """Whether Accelerate's save_state and load_state include this loader."""
        return accelerate.is_saved(self._planner.cursor)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Only `Accelerator.prepare` asks. It then leaves the loader as it is, and expects batches on its device."""
        accelerate.prepared.add(self._planner.cursor)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        """`prepare` says so again when it is done."""
