"""A loader under Lightning's Trainer and Fabric. Lightning is not imported until it asks for the callback.

A Trainer ends an epoch by its own count of batches, which is wrong for another global batch size. It counts an epoch
as done when max_steps or a callback stops it half-way, and it saves a batch as delivered before it is trained on,
or while its gradient, which no checkpoint holds, waits for the optimizer. Each would lose samples, so every Trainer
gets a callback that mends this, through an entry point of this package.
"""

import functools
import importlib
import math
import weakref
from typing import Any, NamedTuple

from tensorway.shards.loading.position import Position
from tensorway.shards.loading.sampler import Planner, Sampler

_CHECKPOINT_KEY = "tensorway_loaders"
_HAS_OTHERS_KEY = "tensorway_has_other_loaders"


class _Counts(NamedTuple):
    """A trainer's epoch, and its finished batches in that epoch and in all."""

    epoch: int
    current: int
    total: int


class _Trained(NamedTuple):
    """The trainer's count of finished batches, and the loaders' states after the last that is in the weights."""

    finished: int
    states: list[dict[str, Any]]
    # The counts that go with those states, while later batches are only in the accumulated gradient.
    rewind_to: _Counts | None = None


class _Resume(NamedTuple):
    """The states of the training loaders, from a checkpoint or from where the same trainer last stopped."""

    states: list[dict[str, Any]]
    is_checkpoint: bool
    rewind_to: _Counts | None = None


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
        self._trained: _Trained | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return callback, (self._package,)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if (resume := _trainers.setdefault(trainer, None)) and stage == "fit":
            counters = trainer.fit_loop.state_dict()
            _rewind(counters, resume.rewind_to)
            _reopen(counters, resume.states, has_others=_has_others(trainer))
            trainer.fit_loop.load_state_dict(counters)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        point = _trainers.get(trainer) or self._trained_now(trainer)
        if point.states:
            checkpoint[_CHECKPOINT_KEY], checkpoint[_HAS_OTHERS_KEY] = point.states, _has_others(trainer)
            if counters := checkpoint.get("loops", {}).get("fit_loop"):
                _rewind(counters, point.rewind_to)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or not (counters := checkpoint.get("loops", {}).get("fit_loop")):
            return
        # The checkpoints of release 0.1 have only what Lightning itself keeps of loaders.
        kept = counters["state_dict"].get("combined_loader", [])
        states = checkpoint.get(_CHECKPOINT_KEY) or [each for each in kept if {"fingerprint", "offset"} <= set(each)]
        _trainers[trainer] = _Resume(states, is_checkpoint=True) if states else None
        if states:
            _reopen(counters, states, has_others=checkpoint.get(_HAS_OTHERS_KEY, True))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        resume, _trainers[trainer] = _trainers.get(trainer), None
        if resume and trainer.fit_loop.restarting and len(_planners(trainer)) == len(resume.states):
            _resume(trainer, resume)
        self._note(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._note(trainer)

    def on_train_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        self._trained = self._trained_now(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if not _trainers.get(trainer) and (trained := self._trained_now(trainer)).states:
            _trainers[trainer] = _Resume(trained.states, is_checkpoint=False, rewind_to=trained.rewind_to)
        self._trained = None
        for planner in _planners(trainer):
            planner.cursor.trainer_epoch, planner.cursor.sits_out = None, False

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)

    def _note(self, trainer: Any) -> None:
        self._trained = _Trained(_finished_batches(trainer), _states(trainer))

    def _trained_now(self, trainer: Any) -> _Trained:
        """Without a batch that is yet to be trained on, as when an exception or a signal causes a checkpoint."""
        last, finished, fit_loop = self._trained, _finished_batches(trainer), trainer.fit_loop
        if last and last.finished == finished:
            return last
        loop = fit_loop.epoch_loop
        if not last or loop._accumulated_batches_reached() or loop._num_ready_batches_reached():
            return _Trained(finished, _states(trainer))
        before = loop.batch_progress.current.processed - (finished - last.finished)
        counts = last.rewind_to or _Counts(fit_loop.epoch_progress.current.processed, before, last.finished)
        return _Trained(finished, last.states, counts)


def _loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def _planners(trainer: Any) -> list[Planner]:
    samplers = [getattr(loader, "sampler", None) for loader in _loaders(trainer)]
    return [sampler._planner for sampler in samplers if isinstance(sampler, Sampler)]


def _has_others(trainer: Any) -> bool:
    return len(_planners(trainer)) < len(_loaders(trainer))


def _finished_batches(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def _states(trainer: Any) -> list[dict[str, Any]]:
    return [
        each.state(each.cursor.origin if each.cursor.starts_again else each.cursor.position)
        for each in _planners(trainer)
    ]


def _resume(trainer: Any, resume: _Resume) -> None:
    planners, fit_loop = _planners(trainer), trainer.fit_loop
    for planner, state in zip(planners, resume.states, strict=True):
        if resume.is_checkpoint or state["fingerprint"] == planner.fingerprint:
            planner.load(state)
    current, batches = fit_loop.epoch_progress.current.processed, fit_loop.epoch_loop.batch_progress
    # The trainer's count of batches fits no single one of several loaders.
    if len(_loaders(trainer)) == 1:
        _count_batches(fit_loop, planners[0])
    # Lightning sets this as soon as it has fetched the last batch.
    if batches.current.ready < trainer.num_training_batches < math.inf:
        batches.is_last_batch = False
    # These have run out, and Lightning would take them back to the top of its epoch and ask for more.
    ahead = [planner.cursor for planner in planners if planner.cursor.origin.epoch > current]
    cycles = fit_loop._combined_loader._mode == "max_size_cycle" and len(ahead) < len(_loaders(trainer))
    if not cycles or (batches.current.processed and not batches.is_last_batch):
        for cursor in ahead:
            cursor.trainer_epoch, cursor.sits_out = current, not cycles


def _rewind(counters: dict[str, Any], counts: _Counts | None) -> None:
    """Takes a fit loop's counters back to the optimizer's last step, or to the top of the epoch."""
    if counts is None:
        return
    epochs, batches = counters["epoch_progress"], counters["epoch_loop.batch_progress"]
    for name, count in (("current", counts.current), ("total", counts.total)):
        batches[name] = dict.fromkeys(batches[name], count)
        started, done = counts.epoch + 1, counts.epoch
        epochs[name].update(ready=started, started=started, processed=done, completed=done)
    batches["is_last_batch"] = False
    # A validation that was under way comes again after its batch.
    validation = counters["epoch_loop.val_loop.batch_progress"]
    validation["current"] = dict.fromkeys(validation["current"], 0)
    validation["total"] = dict.fromkeys(validation["total"], validation["total"]["completed"])


def _reopen(counters: dict[str, Any], states: list[dict[str, Any]], *, has_others: bool) -> None:
    """Takes an unfinished step or validation, and an epoch that was stopped half-way, off a fit loop's counters."""
    epochs, batches = counters["epoch_progress"], counters["epoch_loop.batch_progress"]
    if batches["total"]["ready"] > batches["total"]["processed"]:
        batches["total"]["ready"] = batches["total"]["started"] = batches["total"]["processed"]
        batches["is_last_batch"] = False
    # Lightning would start the validation's loader at its top, and stop short by as many batches as were done.
    validation = counters["epoch_loop.val_loop.batch_progress"]
    if validation["current"]["ready"] > validation["current"]["processed"]:
        validation["current"] = dict.fromkeys(validation["current"], 0)
        # It knows an unfinished validation by exactly one batch that is still open.
        validation["total"]["ready"] = validation["total"]["started"] = validation["total"]["processed"] + 1
        validation["total"]["completed"] = validation["total"]["processed"]
    done = epochs["current"]["processed"]
    if not batches["is_last_batch"] and any(state["offset"] and state["epoch"] == done - 1 for state in states):
        done -= 1
    # After a resume at the end of an epoch, Lightning does not count the next one as started. The loaders know,
    # unless they are cycled beside a longer one of another kind.
    is_inside = not has_others and all((state["epoch"], state["offset"]) > (done, 0) for state in states)
    for counter in (epochs["current"], epochs["total"]):
        if is_inside or done < counter["processed"]:
            counter.update(ready=done + 1, started=done + 1, processed=done, completed=done)
        else:
            counter.update(ready=max(counter["ready"], done), started=max(counter["started"], done))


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
