"""Decides which of a request's blocks are saved, and when.

A block that is to be saved has one more reference in vLLM's pool, until every worker has reported. So its request
may finish, be aborted or preempted, or slide its window on, and nobody gets the block before it has been read.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

from tensorway.engines.vllm import compat
from tensorway.engines.vllm.chain import Chain, Group, Groups
from tensorway.engines.vllm.messages import Blocks


@dataclass
class Progress:
    """How far one request has been saved."""

    request: Any
    chain: Chain
    stored: int
    """The leading tokens whose full blocks were found in the cache, or have been given to a save."""
    due: set[int]
    """The boundaries whose checkpoints later requests are likely to resume from."""
    seen: int = -1
    """The tokens that earlier steps have been searched for checkpoints."""
    checkpoints: dict[int, dict[Group, list[int]]] = field(default_factory=dict)
    """The blocks that are held for each checkpoint that has yet to be saved."""
    handover: int | None = None
    """The tokens that a decoder will load."""
    handed_over: bool = False
    saves: int = 0


@dataclass
class _Save:
    blocks: Blocks = field(default_factory=dict)
    held: list[Any] = field(default_factory=list)
    events: list[Any] = field(default_factory=list)
    reports: int = 0


class Saver:
    def __init__(self, config: Any, kv: Any, manager: Any, groups: Groups) -> None:
        self.events: list[Any] = []
        self._manager = manager
        self._pool = manager.block_pool
        self._groups = groups
        self._workers = config.parallel_config.world_size
        self._interval = config.cache_config.prefix_cache_retention_interval
        self._drafts = config.speculative_config is not None
        self._lazy_states = config.cache_config.use_replayssm
        self._publishes = bool(config.kv_events_config and config.kv_events_config.enable_kv_cache_events)
        # A slow node must not take the pool from the requests.
        self._max_held = kv.num_blocks // 2
        self._held = 0
        self._next = _Save()
        self._under_way: dict[int, _Save] = {}
        self._numbers = itertools.count()

    def step(self, progress: Progress, scheduled: int, offers: list[tuple[int, int, int]]) -> None:
        """Saves what this step completes. A request that is passed over catches up in a later step."""
        request, groups = progress.request, self._groups
        end = request.num_computed_tokens + scheduled
        if groups.sparse and (offers or groups.floor(end) > progress.seen):
            self._hold_checkpoints(progress, end, {(group, at): block for group, block, at in offers})
        progress.seen = end
        if self._held >= self._max_held and progress.handover is None:
            return
        settled = self._settled(request, end)
        if settled > progress.stored:
            self._save_full_blocks(progress, settled)
        for boundary in [each for each in progress.checkpoints if each <= settled and self._is_due(progress, each)]:
            self._save_checkpoint(progress, boundary)
        if progress.handover is not None and end >= progress.handover and not progress.handed_over:
            self._hand_over(progress, progress.handover, end)

    def finish(self, progress: Progress) -> None:
        """A conversation's next turn resumes from the last checkpoint of this one."""
        settled = self._settled(progress.request, progress.request.num_computed_tokens)
        if self._held < self._max_held:
            if settled > progress.stored:
                self._save_full_blocks(progress, settled)
            for boundary in [each for each in progress.checkpoints if each <= settled]:
                self._save_checkpoint(progress, boundary)
        self.release(progress)

    def release(self, progress: Progress) -> None:
        for boundary in list(progress.checkpoints):
            self._drop_checkpoint(progress, boundary)

    def take(self) -> dict[int, Blocks]:
        """Returns the save that the next plan carries, if there is one."""
        if not self._next.held:
            return {}
        number = next(self._numbers)
        save = self._under_way[number] = self._next
        self._next = _Save()
        return {number: save.blocks}

    def ended(self, number: int, *, stored: bool) -> None:
        """One worker has done its part."""
        if save := self._under_way.get(number):
            save.reports += 1
            if not stored:
                save.events.clear()
            if save.reports == self._workers:
                self.events += save.events
                self._free(number)

    def free_all(self) -> None:
        """The workers have ended every save."""
        for number in list(self._under_way):
            self._free(number)

    def is_busy(self) -> bool:
        return bool(self._held)

    def holds_free_blocks(self) -> bool:
        return any(block.ref_cnt == 1 for save in (self._next, *self._under_way.values()) for block in save.held)

    def last_keys(self) -> list[tuple[int, str]]:
        """One group and key of each save that is under way, oldest first."""
        firsts = (next(iter(save.blocks.items())) for save in self._under_way.values())
        return [(group, next(reversed(blocks))) for group, blocks in firsts]

    def _settled(self, request: Any, computed: int) -> int:
        """The last boundary before which no KV will change, and all that the keys cover is known."""
        ahead = self._groups.lookahead
        # Beyond `num_tokens` lie drafts and placeholders. A chain of draft layers goes back over its last tokens.
        return self._groups.floor(min(computed - max(0, ahead - 1), request.num_tokens - ahead))

    def _is_due(self, progress: Progress, boundary: int) -> bool:
        interval, request = self._interval, progress.request
        if boundary in progress.due or interval is None or (interval and boundary % interval == 0):
            return True
        # An engine inside its caller's process takes no step after the last, in which to save at the finish.
        return bool(progress.seen + 1 >= request.num_prompt_tokens + request.max_tokens)

    def _hold_checkpoints(self, progress: Progress, end: int, offered: dict[tuple[int, int], int]) -> None:
        """vLLM frees a checkpoint's blocks as it moves on, and only at the finish is it known which was the last."""
        request, groups = progress.request, self._groups
        progress.due.update(at for _, at in offered if at == groups.floor(at))
        first = groups.floor(max(progress.seen, request.num_computed_tokens - 1, 0)) + groups.alignment
        crossed = range(first, end + 1, groups.alignment)
        tables = self._manager.get_block_ids(request.request_id)
        for boundary in sorted({*crossed, *(at for _, at in offered if at in progress.due)}):
            is_last = boundary == groups.floor(end) and end >= request.num_prompt_tokens
            if boundary in progress.checkpoints or not (is_last or self._is_due(progress, boundary)):
                continue
            blocks = {}
            for group in groups.sparse:
                places = group.places(boundary)
                blocks[group] = tables[group.number][places.start : places.stop]
                if group.kind == "state" and not self._holds_state(request, boundary, end):
                    blocks[group] = [offered.get((group.number, boundary), self._pool.null_block.block_id)]
            held = [self._pool.blocks[number] for numbers in blocks.values() for number in numbers]
            if any(block.is_null for block in held):
                continue
            for earlier in [each for each in progress.checkpoints if not self._is_due(progress, each)]:
                self._drop_checkpoint(progress, earlier)
            self._pool.touch(held)
            progress.checkpoints[boundary] = blocks

    def _holds_state(self, request: Any, tokens: int, end: int) -> bool:
        """Whether, after this step, the request's own table has the state of exactly this many tokens."""
        if self._lazy_states or (self._drafts and end > request.num_prompt_tokens):
            return False
        return tokens == end or (tokens == request.num_computed_tokens and tokens == self._groups.floor(tokens))

    def _save_checkpoint(self, progress: Progress, boundary: int) -> None:
        for group, numbers in progress.checkpoints[boundary].items():
            self._add(group, progress.chain.keys(group, group.places(boundary)), numbers)
        self._drop_checkpoint(progress, boundary)

    def _drop_checkpoint(self, progress: Progress, boundary: int) -> None:
        blocks = progress.checkpoints.pop(boundary)
        self._pool.free_blocks([self._pool.blocks[number] for numbers in blocks.values() for number in numbers])

    def _save_full_blocks(self, progress: Progress, end: int) -> None:
        tables = self._manager.get_block_ids(progress.request.request_id)
        for group in self._groups.full:
            places = range(progress.stored // group.block_size, end // group.block_size)
            self._add(group, progress.chain.keys(group, places), tables[group.number][places.start : places.stop])
            if self._publishes:
                self._next.events.append(self._event(progress.request, group, progress.stored, end))
        progress.stored = end
        progress.saves += 1

    def _hand_over(self, progress: Progress, tokens: int, end: int) -> None:
        request, groups = progress.request, self._groups
        if groups.has_state and not (tokens == end and not (self._drafts and end > request.num_prompt_tokens)):
            progress.handover = None
            return
        tables = self._manager.get_block_ids(request.request_id)
        for group in groups.all:
            places = group.places(tokens)
            if group.kind == "full":
                places = places[max(0, min(progress.stored, tokens - groups.lookahead)) // group.block_size :]
            keys = progress.chain.keys(group, places, handover=tokens)
            self._add(group, keys, tables[group.number][places.start : places.stop])
        progress.handed_over = True

    def _add(self, group: Group, keys: list[str], numbers: list[int]) -> None:
        for key, number in zip(keys, numbers, strict=False):
            block = self._pool.blocks[number]
            if not block.is_null and key not in self._next.blocks.setdefault(group.number, {}):
                self._next.blocks[group.number][key] = number
                self._next.held.append(block)
                self._pool.touch([block])
                self._held += 1

    def _free(self, number: int) -> None:
        held = self._under_way.pop(number).held
        self._held -= len(held)
        # As vLLM frees a request's: the end is the first to be reused.
        self._pool.free_blocks(reversed(held))

    def _event(self, request: Any, group: Group, start: int, end: int) -> Any:
        """Routers know blocks by vLLM's hashes."""
        size, unit = group.block_size, self._pool.hash_block_size
        hashes = [request.block_hashes[at // unit - 1] if at else None for at in range(start, end + 1, size)]
        parent, *own = [found and compat.maybe_convert_block_hash(found) for found in hashes]
        extras = [compat.generate_block_hash_extra_keys(request, at, at + size, 0)[0] for at in range(start, end, size)]
        lora = request.lora_request
        return compat.BlockStored(
            block_hashes=own,
            parent_block_hash=parent,
            token_ids=request.all_token_ids[start:end],
            block_size=size,
            lora_id=lora and lora.adapter_id,
            lora_name=lora and lora.name,
            medium=compat.MEDIUM_STORAGE,
            extra_keys=compat.to_event_extra_keys(extras),
            group_idx=group.number,
        )
