"""A loader under Lightning's Trainer and Fabric. Lightning is not imported until it asks for the callback.

A Trainer ends an epoch by its own count of batches, which is wrong for another global batch size. It counts an epoch
as done when max_steps or a callback stops it half-way, and it saves a batch as delivered before it is trained on.
Each would lose samples, so every Trainer gets a callback that mends this, through an entry point of this package.
"""

import functools
import importlib
import weakref
from typing import Any, NamedTuple

from tensorway.shards.loading.position import Position
from tensorway.shards.loading.sampler import Planner, Sampler

_CHECKPOINT_KEY = "tensorway_loaders"


class _Resume(NamedTuple):
    """The states of the training loaders, from a checkpoint or from where the same trainer last stopped."""

    states: list[dict[str, Any]]
    is_checkpoint: bool


_trainers: weakref.WeakKeyDictionary[Any, _Resume | None] = weakref.WeakKeyDictionary()


def is_trainer_running() -> bool:
    return any(trainer.state.status == "running" for trainer in _trainers)


class FabricEpochs:
    """`loader.batch_sampler.sampler`, on which Lightning repeats each set_epoch that it made on `loader.sampler`.

    That tells its calls from the user's. Fabric's are taken back: they count its loops from 0, and know of no resume.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        before, self._sampler._before_set_epoch = self._sampler._before_set_epoch, None
        if before and before[0] == epoch and not is_trainer_running():
            vars(self._sampler._planner.cursor).update(before[1])
        else:
            self._sampler._planner.cursor.set_epoch(epoch)


def callback(package: str = "lightning.pytorch") -> Any:
    return _callback_class(package)(package)


def pytorch_lightning_callback() -> Any:
    return callback("pytorch_lightning")


@functools.cache
def _callback_class(package: str) -> type:
    return type("LoaderPosition", (Hooks, importlib.import_module(package).Callback), {})


class Hooks:
    """They do nothing for a trainer that has no Loader, and nothing more if it has them twice."""

    def __init__(self, package: str) -> None:
        self._package = package

    def __reduce__(self) -> tuple[Any, ...]:
        return callback, (self._package,)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if (resume := _trainers.setdefault(trainer, None)) and stage == "fit":
            counters = trainer.fit_loop.state_dict()
            _reopen(counters, resume.states)
            trainer.fit_loop.load_state_dict(counters)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        resume = _trainers.get(trainer)
        if states := resume.states if resume else _trained_states(trainer):
            checkpoint[_CHECKPOINT_KEY] = states

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or not (counters := checkpoint.get("loops", {}).get("fit_loop")):
            return
        # The checkpoints of release 0.1 have only what Lightning itself keeps of loaders.
        kept = counters["state_dict"].get("combined_loader", [])
        states = checkpoint.get(_CHECKPOINT_KEY) or [each for each in kept if {"fingerprint", "offset"} <= set(each)]
        _trainers[trainer] = _Resume(states, is_checkpoint=True) if states else None
        if states:
            _reopen(counters, states)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        resume, _trainers[trainer] = _trainers.get(trainer), None
        planners = _planners(trainer)
        if not resume or not trainer.fit_loop.restarting or len(planners) != len(resume.states):
            return
        for planner, state in zip(planners, resume.states, strict=True):
            if resume.is_checkpoint or state["fingerprint"] == planner.fingerprint:
                planner.load(state)
        # The trainer's count of batches fits no single one of several loaders.
        if len(_loaders(trainer)) == 1:
            _count_batches(trainer.fit_loop, planners[0])

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if not _trainers.get(trainer) and (states := _trained_states(trainer)):
            _trainers[trainer] = _Resume(states, is_checkpoint=False)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)


def _loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def _planners(trainer: Any) -> list[Planner]:
    samplers = [getattr(loader, "sampler", None) for loader in _loaders(trainer)]
    return [sampler._planner for sampler in samplers if isinstance(sampler, Sampler)]


def _trained_states(trainer: Any) -> list[dict[str, Any]]:
    """Without a batch that is yet to be trained on, as when an exception or a signal causes a checkpoint."""
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    states = []
    for planner in _planners(trainer):
        cursor = planner.cursor
        trained = cursor.before_last_batch if progress.ready > progress.processed else cursor.position
        states.append(planner.state(cursor.origin if cursor.starts_again else trained))
    return states


def _reopen(counters: dict[str, Any], states: list[dict[str, Any]]) -> None:
    """Takes an unfinished step, and an epoch that was stopped half-way, off the saved counters of a fit loop."""
    epochs, batches = counters["epoch_progress"], counters["epoch_loop.batch_progress"]
    if batches["total"]["ready"] > batches["total"]["processed"]:
        batches["total"]["ready"] = batches["total"]["started"] = batches["total"]["processed"]
        batches["is_last_batch"] = False
    last = epochs["current"]["processed"] - 1
    if not batches["is_last_batch"] and any(state["offset"] and state["epoch"] == last for state in states):
        for counter in (epochs["current"], epochs["total"]):
            counter.update(ready=last + 1, started=last + 1, processed=last, completed=last)


def _count_batches(fit_loop: Any, planner: Planner) -> None:
    """Makes the trainer ask for as many batches as the loader has left in this epoch."""
    current, batches = fit_loop.epoch_progress.current.processed, fit_loop.epoch_loop.batch_progress
    (epoch, offset), steps = planner.cursor.origin, len(planner.schedule(0))
    if epoch > current:
        done = steps
    elif offset and epoch == current:
        done = steps - len(planner.schedule(offset))
    else:
        planner.cursor.move(Position(current, 0))
        done, batches.is_last_batch = 0, False
    batches.current.ready = batches.current.started = batches.current.processed = done
    # A checkpoint from on_train_batch_end is one short here, which Lightning makes up itself.
    batches.current.completed = done - (batches.total.processed - batches.total.completed)
