"""What a loader must know of a Lightning trainer that drives it. Nothing here imports Lightning.

Lightning tells a loader nothing but the epoch: not that a loop is a new evaluation, nor how many batches it will ask
for after a resume. Either silence would lose samples, so the loader looks at who is calling.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tensorway.shards.sampler import Position, Sampler

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def is_calling() -> bool:
    return any(_lightning_frames())


def calling_fit_loop() -> Any:
    """The loop that is saving or restoring its only loader, or None. Its counters fit no single one of several."""
    for frame in _lightning_frames():
        if frame.f_globals["__name__"].endswith(".loops.fit_loop"):
            fit_loop = frame.f_locals["self"]
            return fit_loop if len(fit_loop._combined_loader.flattened) == 1 else None
    return None


def _lightning_frames() -> Iterator[FrameType]:
    """The callers of this package, for as long as they are Lightning's: a hook or a step is the user's own code."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    while frame and str(frame.f_globals.get("__name__")).startswith(_LIGHTNING):
        yield frame
        frame = frame.f_back


def is_in_step(fit_loop: Any) -> bool:
    """Whether the latest batch is yet to be trained on, as when an exception or a signal causes a checkpoint."""
    progress = fit_loop.epoch_loop.batch_progress.current
    return bool(progress.ready > progress.processed)


def align(fit_loop: Any, sampler: Sampler) -> None:
    """Sets Lightning's counters to a restored position.

    Lightning ends an epoch by its own count of batches, which is wrong for another global batch size. It also
    counts an epoch as done when max_steps or a callback stops it half-way. Either would lose samples.
    """
    epochs, batches = fit_loop.epoch_progress, fit_loop.epoch_loop.batch_progress
    (epoch, offset), steps = sampler._position, len(sampler._schedule(0))
    if batches.total.ready > batches.total.processed:
        batches.total.ready = batches.total.started = batches.total.processed
        batches.is_last_batch = False
    if offset and epoch == epochs.current.processed - 1 and not batches.is_last_batch:
        for counter in (epochs.current, epochs.total):
            counter.ready = counter.started = epoch + 1
            counter.processed = counter.completed = epoch
        fit_loop.restarting = True

    if epoch > epochs.current.processed:
        done = steps
    elif offset and epoch == epochs.current.processed:
        done = steps - len(sampler._schedule(offset))
    else:
        sampler._position = Position(epochs.current.processed, 0)
        done, batches.is_last_batch = 0, False
    batches.current.ready = batches.current.started = batches.current.processed = done
    # A checkpoint from on_train_batch_end is one short here, which Lightning makes up itself.
    batches.current.completed = done - (batches.total.processed - batches.total.completed)
