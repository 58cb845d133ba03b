"""One request's keys, and the search for the longest prefix of it that the cache can resume.

vLLM keeps KV in groups of layers. To resume at a boundary, a full group needs every block before it, a window group
its last few, and a state group the one state. What the last two need at a boundary is that boundary's checkpoint.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorway.engines.connection import LEASE_SECONDS, Connection
from tensorway.engines.keys import KeyScheme
from tensorway.engines.vllm.compat import generate_block_hash_extra_keys
from tensorway.engines.vllm.config import refuse
from tensorway.engines.vllm.media import media_digest
from tensorway.engines.vllm.messages import part_keys

# By name, since a subclass may keep other state, or reuse a block's slots.
_KINDS = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "DFlashSlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "window",
    "MambaManager": "state",
}
_CHECKPOINTS_TO_TRY = 8


class Group(NamedTuple):
    number: int
    kind: str
    block_size: int
    skipped: Callable[[int], int]
    """How many leading tokens it can do without, once this many are computed."""

    def places(self, boundary: int) -> range:
        """The blocks that it needs to resume at `boundary`."""
        return range(self.skipped(boundary) // self.block_size, math.ceil(boundary / self.block_size))


class Groups:
    def __init__(self, config: Any, kv: Any, manager: Any) -> None:
        self.all: list[Group] = []
        for number in kv.prefix_cacheable_group_ids:
            own = manager.coordinator.single_type_managers[number]
            if (kind := _KINDS.get(type(own).__name__)) is None:
                refuse(f"the model's KV has a {type(own).__name__}, and it handles full, windowed and state layers")
            self.all.append(Group(number, kind, own.block_size, own.get_num_skipped_tokens))
        self.full = [group for group in self.all if group.kind == "full"]
        self.sparse = [group for group in self.all if group.kind != "full"]
        self.has_state = any(group.kind == "state" for group in self.all)
        self.unit = math.gcd(*(group.block_size for group in self.all))
        self.alignment = math.lcm(*(group.block_size for group in self.all))
        # vLLM rebuilds the other groups from a whole block's boundary.
        self.resumes_anywhere = len(self.all) == len(kv.kv_cache_groups)
        self.lookahead: int = config.num_prefill_lookahead_tokens
        """An EAGLE or MTP draft's KV of a token depends on this many tokens after it."""

    def floor(self, tokens: int) -> int:
        return max(0, tokens) // self.alignment * self.alignment

    def reusable(self, tokens: int) -> int:
        """The next token's logits come from the last one, and are not stored."""
        return max(0, tokens - max(1, self.lookahead))


@dataclass
class Match:
    boundary: int = 0
    """Where the request can resume."""
    stored: int = 0
    """How far the full groups reach. Beyond `boundary`, this is where the request leaves another's prompt."""
    handed_over: bool = False


class Chain:
    def __init__(self, request: Any, scheme: KeyScheme, groups: Groups, parts: dict[int, list[str]]) -> None:
        self.scheme = scheme
        self._request = request
        self._groups = groups
        self._parts = parts
        self._links: list[str] = []

    def keys(self, group: Group, places: range, *, handover: int | None = None) -> list[str]:
        """With `handover`, the KV ends after that many tokens, and its last blocks may be partial."""
        ends = [(place + 1) * group.block_size for place in places]
        last = math.inf if handover is None else handover - self._groups.lookahead
        names = [self._link(end) if end <= last else self._tail(min(end, handover or 0)) for end in ends]
        return [f"{name}/{group.number}" for name in names]

    def stored_keys(self, groups: list[Group], boundary: int, *, handover: int | None = None) -> list[str]:
        """Of every part of every block that these groups need at `boundary`."""
        keys = [(group, self.keys(group, group.places(boundary), handover=handover)) for group in groups]
        return [key for group, some in keys for key in part_keys(some, self._parts[group.number])]

    def match(self, connection: Connection, tokens: int, *, lease: bool, mark: bool) -> Match:
        """Looks up the request's first `tokens`."""
        groups, seconds = self._groups, LEASE_SECONDS if lease else None
        limit = groups.floor(tokens)
        if not limit:
            return Match()
        keys = self._spine(limit)
        stored = connection.match_prefix(keys, lease=seconds) // (len(keys) * groups.alignment // limit)
        stored *= groups.alignment
        if not groups.sparse:
            return Match(stored, stored)
        if groups.full:
            limit = stored
        elif mark and stored < limit:
            connection.write(keys, lambda indices: [b""] * len(indices))
        for boundary in self._likely_checkpoints(connection, limit)[:_CHECKPOINTS_TO_TRY]:
            needed = self.stored_keys(groups.sparse, boundary)
            if connection.match_prefix(needed, lease=seconds) == len(needed):
                return Match(boundary, stored)
        return Match(0, stored)

    def _spine(self, limit: int) -> list[str]:
        """The keys of the full groups, boundary by boundary.

        A model with none leaves an empty value at each boundary, by which a later request sees where it forks.
        """
        step = self._groups.alignment
        if not self._groups.full:
            return [self._link(end) for end in range(step, limit + 1, step)]
        by_group = [self.stored_keys([group], limit) for group in self._groups.full]
        count = limit // step
        return [
            key
            for index in range(count)
            for keys in by_group
            for key in keys[index * len(keys) // count : (index + 1) * len(keys) // count]
        ]

    def _likely_checkpoints(self, connection: Connection, limit: int) -> list[int]:
        """The boundaries at which one part of every block is there, longest first."""
        sparse = self._groups.sparse
        keys = [
            part_keys(self.keys(each, range(limit // each.block_size)), self._parts[each.number][:1]) for each in sparse
        ]
        answers = iter(connection.exists([key for some in keys for key in some]) if limit else ())
        present = [[next(answers) for _ in some] for some in keys]
        return [
            boundary
            for boundary in range(limit, 0, -self._groups.alignment)
            if all(
                there[place] for group, there in zip(sparse, present, strict=True) for place in group.places(boundary)
            )
        ]

    def _link(self, end: int) -> str:
        unit, ahead = self._groups.unit, self._groups.lookahead
        if starts := range(len(self._links) * unit, end, unit):
            tokens = self._request.all_token_ids[starts.start : end]
            extras = [self._extras(start, start + unit, ahead) for start in starts]
            self._links += self.scheme.keys(tokens, after=self._links, extras=extras)
        return self._links[end // unit - 1]

    def _tail(self, end: int) -> str:
        """Names KV that ends at any token, and that no later token has gone into."""
        unit = self._groups.unit
        start = max(0, end - max(1, self._groups.lookahead)) // unit * unit
        if start:
            self._link(start)
        scheme = dataclasses.replace(self.scheme, block_size=end - start)
        tokens, extras = self._request.all_token_ids[start:end], b"tail" + self._extras(start, end, 0)
        return scheme.keys(tokens, after=self._links[: start // unit], extras=[extras])[0]

    def _extras(self, start: int, end: int, ahead: int) -> bytes:
        # Images, prompt embeddings, the adapter's name and the cache salt, as vLLM's own prefix cache has them.
        others = generate_block_hash_extra_keys(self._request, start, end + ahead, 0)[0]
        features = self._request.mm_features or ()
        media = [media_digest(each) for each in features if start <= each.mm_position.offset < end + ahead]
        return repr((others, media, self._request.all_token_ids[end : end + ahead])).encode()
