"""A loader under Hugging Face's Trainer. Nothing here imports it before the program does.

A Trainer saves no loader's state. It resumes by its count of steps, which leads to the wrong samples if the global
batch size, the data or the order has changed. So the position goes into its checkpoints, and a resume must get there.
"""

import functools
import sys
from typing import Any

from tensorway.errors import UsageError
from tensorway.shards.loading.position import Position
from tensorway.shards.loading.sampler import Planner, Sampler

# Among the states of callbacks, the one part of trainer_state.json that others may add to.
_CHECKPOINT_KEY = "TensorwayLoader"


def watch_trainers() -> None:
    if handler := getattr(sys.modules.get("transformers.trainer_callback"), "CallbackHandler", None):
        _watch(handler)


@functools.cache
def _watch(handler: Any) -> None:
    """A loader is never told of its Trainer, and so cannot give it a callback."""
    call_event = handler.call_event

    @functools.wraps(call_event)
    def watched(self: Any, event: str, args: Any, state: Any, *rest: Any, **options: Any) -> Any:
        if isinstance(sampler := getattr(self.train_dataloader, "sampler", None), Sampler):
            planner, saved = sampler._planner, state.stateful_callbacks
            if event == "on_step_end":
                saved[_CHECKPOINT_KEY] = planner.state(planner.cursor.position)
            elif event == "on_train_begin" and _CHECKPOINT_KEY in saved and not args.ignore_data_skip:
                _resume(planner, saved[_CHECKPOINT_KEY], state.global_step, args.gradient_accumulation_steps)
        return call_event(self, event, args, state, *rest, **options)

    handler.call_event = watched


def _resume(planner: Planner, saved: dict[str, Any], steps: int, accumulation: int) -> None:
    otherwise = "To go on regardless, from the top of an epoch, pass ignore_data_skip=True to TrainingArguments."
    try:
        planner.load(saved)
    except UsageError as error:
        raise UsageError(f"{error} {otherwise}") from None
    epoch, step = divmod(steps, max(-(-len(planner.schedule(0)) // accumulation), 1))
    ours, theirs = planner.cursor.position, planner.plan(Position(epoch, 0)).position_after(step * accumulation)
    if ours != theirs:
        raise UsageError(
            f"The checkpoint was saved at sample {ours.offset:,} of epoch {ours.epoch}, but Trainer counts steps, and "
            f"would resume at sample {theirs.offset:,} of epoch {theirs.epoch}. Keep the global batch size of the "
            f"saved run: batch size x ranks x gradient_accumulation_steps. {otherwise}"
        )
