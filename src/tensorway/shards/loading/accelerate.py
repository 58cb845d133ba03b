"""A loader under Hugging Face's Accelerate, and so under its Trainer. Nothing here imports it before the program does.

Accelerate would shard a loader again, and pad its last step with repeats so that the ranks' tensors can be gathered.
A Loader is left as it is, reports on its loops as Accelerate's own loaders do, and gathers tensors of any lengths.
"""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tensorway.errors import UsageError
from tensorway.shards.loading.lightning import FabricEpochs
from tensorway.shards.loading.position import Cursor
from tensorway.shards.loading.sampler import Plan, Sampler

# The cursors of the loaders that went through Accelerator.prepare, and of those that are in a loop.
prepared: weakref.WeakSet[Cursor] = weakref.WeakSet()
_looping: weakref.WeakSet[Cursor] = weakref.WeakSet()


def is_saved(cursor: Cursor) -> bool:
    """save_state takes every prepared loader. But an evaluation that was cut short must not resume where it was cut."""
    is_cut_short = cursor.loop and cursor not in _looping and not cursor.shuffle and cursor.rewind is not False
    another_trains = any(other.shuffle or other in _looping for other in prepared)
    return not (is_cut_short and another_trains and not cursor.origin.offset)


class Progress:
    """A running loop, as `Accelerator.accumulate` and `gather_for_metrics` see it."""

    # How many of the last step's samples are not padding, where 0 is all of them.
    remainder = 0

    def __init__(self, plan: Plan, *, is_prepared: bool) -> None:
        self._plan = plan
        self._device = sys.modules["accelerate"].PartialState().device if is_prepared else torch.device("cpu")
        self.batch_size = plan.schedule.batch_size
        self.end_of_dataloader = False
        # This rank's samples, in a step where some rank's batch is not full.
        self.short_step: int | None = None

    def deliver(self, step: int, batch: Any) -> Any:
        schedule = self._plan.schedule
        self.end_of_dataloader = step == len(schedule) - 1
        is_full = schedule.boundary(step + 1) - schedule.boundary(step) == self.batch_size * schedule.world_size
        self.short_step = None if is_full else len(schedule.positions(step, self._plan.rank))
        if self._device.type == "cpu":
            return batch
        return sys.modules["accelerate.utils"].send_to_device(batch, self._device)


@contextlib.contextmanager
def reporting(plan: Plan, cursor: Cursor) -> Iterator[Progress | None]:
    state = sys.modules.get("accelerate.state")
    if not state or not state.is_initialized():
        yield None
        return
    _allow_uneven_gathers()
    progress, gradients = Progress(plan, is_prepared=cursor in prepared), state.GradientState()
    gradients.dataloader_references += [progress]
    _looping.add(cursor)
    try:
        yield progress
    finally:
        _looping.discard(cursor)
        # The program may have reset Accelerate meanwhile.
        if gradients.initialized:
            gradients.dataloader_references = [each for each in gradients.dataloader_references if each is not progress]


@functools.cache
def _allow_uneven_gathers() -> None:
    """Accelerate has no hook for this, and would return garbage. Only a Loader's short steps are gathered otherwise."""
    accelerate = sys.modules["accelerate"]
    gather_even = accelerate.Accelerator.gather

    @functools.wraps(gather_even)
    def gather(self: Any, tensor: Any) -> Any:
        progress = self.gradient_state.active_dataloader
        if not isinstance(progress, Progress) or progress.short_step is None:
            return gather_even(self, tensor)
        each = functools.partial(_gather_uneven, functools.partial(gather_even, self), progress)
        return accelerate.utils.recursively_apply(each, tensor, error_on_other_type=True)

    accelerate.Accelerator.gather = gather


def _gather_uneven(gather: Callable[[torch.Tensor], torch.Tensor], progress: Progress, tensor: torch.Tensor) -> Any:
    tensor = tensor if tensor.ndim else tensor[None]
    # Trainer and Accelerate's examples gather loss.repeat(batch_size), and expect one copy for each sample back.
    is_loss = (
        tensor.is_floating_point() and tensor.shape == (progress.batch_size,) and bool((tensor == tensor[0]).all())
    )
    ours = torch.tensor([[len(tensor), progress.short_step, is_loss]], device=tensor.device)
    lengths, samples, are_losses = gather(ours).T.tolist()
    padded = torch.cat([tensor, tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])])
    parts = gather(padded).tensor_split(len(lengths))
    return torch.cat([part[:kept] for part, kept in zip(parts, samples if all(are_losses) else lengths, strict=True)])


class BatchSampler:
    """`loader.batch_sampler`, from which `skip_first_batches`, and so a resumed Trainer, builds a new DataLoader.

    That one skips some of these steps, and asks `loader.collate_fn` for each of the others. The steps name no samples,
    so it reads nothing: the first one asked for tells where to start, and the loader's own loop makes the batches.
    """

    def __init__(self, loader: Iterable[Any], sampler: Sampler) -> None:
        self._loader, self._planner = loader, sampler._planner
        self.sampler = FabricEpochs(sampler)
        self.set_epoch = sampler.set_epoch
        self.take: Callable[[], Any] | None = None

    def __len__(self) -> int:
        return len(self._planner.schedule(0))

    def __iter__(self) -> Iterator[list[int]]:
        loop: Iterator[Any] | None = None

        def take(step: int) -> Any:
            nonlocal loop
            if loop is None:
                self._skip(step)
                loop = iter(self._loader)
            return next(loop)

        # The steps to skip may have been counted at a smaller batch size.
        most = self._planner.schedule(0).count if self._is_resumed() else len(self)
        for step in itertools.count():
            if loop is None and step == most:
                return
            self.take = functools.partial(take, step)
            try:
                yield []
            finally:
                self.take = None

    def _is_resumed(self) -> bool:
        """A loaded state says what the skip does, and is right for another global batch size too."""
        cursor = self._planner.cursor
        return cursor.is_loaded and cursor.origin.offset > 0

    def _skip(self, steps: int) -> None:
        planner = self._planner
        if self._is_resumed():
            planner.cursor.starts_again = True
        else:
            start = planner.cursor.origin._replace(offset=0)
            planner.cursor.move(planner.plan(start).position_after(steps))


def take_batch(samplers: Iterable[BatchSampler], samples: list[Any]) -> Any:
    takes = [sampler.take for sampler in samplers if sampler.take]
    if samples or len(takes) != 1:
        raise UsageError("A Loader cannot be rebuilt as a torch DataLoader. Iterate it as it is, or make a new Loader.")
    return takes[0]()
