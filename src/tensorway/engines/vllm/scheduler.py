"""Decides, in vLLM's scheduler, which blocks the workers load and save.

A block that is being saved has one more reference in vLLM's pool, until every worker has reported. So its request
may finish, be aborted or preempted, or slide its window on, and nobody gets the block before it has been read.
"""

import dataclasses
import itertools
import secrets
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

from tensorway.engines.connection import LEASE_SECONDS, Connection
from tensorway.engines.keys import KeyScheme, digest
from tensorway.engines.options import Options
from tensorway.engines.vllm.identity import Adapters, model_digest, names_media_by_content
from tensorway.engines.vllm.messages import Load, Plan, Report, Save, shard_key


@dataclass
class _Chain:
    """One request's blocks."""

    request: Any
    scheme: KeyScheme
    keys: list[str] = field(default_factory=list)
    stored: int = 0
    """The leading blocks that were found in the cache, or have been given to a save."""
    local: int = 0
    """The leading blocks that vLLM itself had at the latest lookup."""
    loaded_at: int | None = None
    """The request's count of preemptions at its latest load."""
    saves: int = 0

    def first(self, count: int) -> list[str]:
        self.extend(count)
        return self.keys[:count]

    def extend(self, count: int) -> None:
        size, request = self.scheme.block_size, self.request
        if count <= len(self.keys):
            return
        starts = range(len(self.keys) * size, count * size, size)
        # Images, prompt embeddings, the adapter's name and the cache salt, as vLLM's own prefix cache has them.
        extras = [repr(generate_block_hash_extra_keys(request, start, start + size, 0)[0]).encode() for start in starts]
        tokens = request.all_token_ids[starts.start : starts.stop]
        self.keys += self.scheme.keys(tokens, after=self.keys[-1] if self.keys else None, extras=extras)


@dataclass
class _Held:
    blocks: list[Any]
    workers: int
    """Those that have yet to report."""


class Planner:
    pool: Any

    def __init__(self, config: Any, kv: Any, options: Options, connection: Connection) -> None:
        self._connection = connection
        self._loads_blocks = config.kv_transfer_config.is_kv_consumer
        self._saves_blocks = config.kv_transfer_config.is_kv_producer
        self._workers = config.parallel_config.world_size
        self._takes_media = names_media_by_content(config)
        self._size: int = kv.kv_cache_groups[0].kv_cache_spec.block_size
        # A slow node must not take the pool from the requests.
        self._max_held = kv.num_blocks // 2
        self._model = model_digest(config, options)
        self._salt = options.salt
        self._adapters = Adapters()
        self._layouts: list[tuple[str, str]] = []
        self._shards: list[str] = []
        self._scheme: KeyScheme | None = None
        self._chains: dict[str, _Chain | None] = {}
        self._loads: list[Load] = []
        self._finished: list[list[str]] = []
        self._held: dict[int, _Held] = {}
        self._numbers = itertools.count()

    def look_up(self, request: Any, computed: int) -> int | None:
        """Returns how many more tokens the cache has, or None if the workers have yet to say what they hold."""
        if self._scheme is None:
            return None
        chain = self._chain(request)
        # A request that is back before it has run had its load fail. Another try could fail for ever.
        if chain is None or chain.loaded_at == request.num_preemptions:
            return 0
        # The next token's logits come from the last one, and are not stored.
        keys = chain.first((request.num_tokens - 1) // self._size)
        chain.local = computed // self._size
        wanted = self._loads_blocks and len(keys) > chain.local and not request.skip_reading_prefix_cache
        keys = [shard_key(key, shard) for key in keys for shard in self._shards]
        chain.stored = self._connection.match_prefix(keys, lease=LEASE_SECONDS if wanted else None) // len(self._shards)
        return max(0, chain.stored - chain.local) * self._size if wanted else 0

    def admit(self, request: Any, blocks: Any, tokens: int) -> None:
        chain = self._chains.get(request.request_id)
        if chain is None or not tokens:
            return
        chain.loaded_at = request.num_preemptions
        [table] = blocks.blocks
        end = chain.local + tokens // self._size
        places = [place for place in range(chain.local, end) if not table[place].is_null]
        keys, numbers = [chain.keys[place] for place in places], [table[place].block_id for place in places]
        self._loads.append(Load(request.request_id, keys, numbers, whole=any(block.is_null for block in table[:end])))

    def plan(self, output: Any) -> Plan:
        plan = Plan(self._loads, self._plan_save(output), self._finished, idle=not output.total_num_scheduled_tokens)
        self._loads, self._finished = [], []
        return plan

    def take(self, report: Report) -> None:
        if report.layouts:
            self._layouts += report.layouts
            if len(self._layouts) == self._workers:
                self._shards = sorted({shard for shard, _ in self._layouts})
                layout = digest(sorted(self._layouts))
                self._scheme = KeyScheme(model=self._model, layout=layout, block_size=self._size, salt=self._salt)
        for number in report.saved:
            self._held[number].workers -= 1
            if not self._held[number].workers:
                # As vLLM frees a request's: the end is the first to be reused.
                self.pool.free_blocks(reversed(self._held.pop(number).blocks))

    def finish(self, request: Any) -> None:
        chain = self._chains.pop(request.request_id, None)
        if chain is not None and chain.saves:
            self._finished.append(chain.keys[: chain.stored])

    def is_saving(self) -> bool:
        return bool(self._held)

    def holds_free_blocks(self) -> bool:
        return any(block.ref_cnt == 1 for held in self._held.values() for block in held.blocks)

    def start_afresh(self) -> None:
        """vLLM asks for this when the weights may have changed, and does not say to what."""
        self._salt = secrets.token_hex()
        if self._scheme is not None:
            self._scheme = dataclasses.replace(self._scheme, salt=self._salt)
        # A request that is under way may hold KV of both.
        self._chains = dict.fromkeys(self._chains)
        self._connection.warn(
            "vLLM reset TensorwayConnector, as it does for new weights. Until it restarts, it shares KV with no other."
        )

    def _chain(self, request: Any) -> _Chain | None:
        if request.request_id not in self._chains:
            scheme = self._scheme_of(request)
            self._chains[request.request_id] = _Chain(request, scheme) if scheme else None
        return self._chains[request.request_id]

    def _scheme_of(self, request: Any) -> KeyScheme | None:
        assert self._scheme is not None
        # A streamed input takes back tokens that it has been given.
        if request.resumable:
            return None
        if request.mm_features and not self._takes_media:
            self._connection.warn(
                "Prompts with images or other media run without Tensorway, since vLLM is not hashing them. "
                "Turn on its prefix caching, or its --mm-processor-cache-gb."
            )
            return None
        if request.lora_request is None:
            return self._scheme
        adapter = self._adapters.digest(request.lora_request)
        return dataclasses.replace(self._scheme, model=digest(self._model, adapter)) if adapter else None

    def _plan_save(self, output: Any) -> Save | None:
        """The blocks that this step completes. A request that is passed over catches up in a later step."""
        if not self._saves_blocks:
            return None
        blocks: dict[str, Any] = {}
        room = self._max_held - sum(len(held.blocks) for held in self._held.values())
        for name, scheduled in output.num_scheduled_tokens.items():
            if (chain := self._chains.get(name)) is None:
                continue
            request = chain.request
            if chain.loaded_at is not None and request.num_computed_tokens < chain.stored * self._size:
                # Its load fell short, so the cache lacks what is now being recomputed.
                chain.stored = request.num_computed_tokens // self._size
            # Beyond `num_tokens` lie drafts and placeholders.
            end = min(request.num_computed_tokens + scheduled, request.num_tokens) // self._size
            if end <= chain.stored or len(blocks) >= room:
                continue
            chain.extend(end)
            [table] = output.kv_connector_block_state.get_block_ids(name)
            for place in range(chain.stored, end):
                if not (block := self.pool.blocks[table[place]]).is_null:
                    blocks.setdefault(chain.keys[place], block)
            chain.stored = end
            chain.saves += 1
        if not blocks:
            return None
        number = next(self._numbers)
        held = self._held[number] = _Held(list(blocks.values()), self._workers)
        self.pool.touch(held.blocks)
        return Save(number, list(blocks), [block.block_id for block in held.blocks])
