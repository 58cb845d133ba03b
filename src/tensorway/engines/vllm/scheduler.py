"""Decides, in vLLM's scheduler, what the workers load and save, and under which weights' keys."""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from tensorway.engines.connection import Connection
from tensorway.engines.keys import KeyScheme, digest
from tensorway.engines.options import Options
from tensorway.engines.vllm import compat
from tensorway.engines.vllm.chain import Groups, Match
from tensorway.engines.vllm.config import describe, names_media_by_content, settings_digest
from tensorway.engines.vllm.identity import Adapters, Identity
from tensorway.engines.vllm.leftovers import Leftovers
from tensorway.engines.vllm.lookup import HANDOVER_FIELD, MAX_KEYS_TO_WATCH, Handover, Lookup, Searcher
from tensorway.engines.vllm.media import is_readable
from tensorway.engines.vllm.messages import Plan, Report, Survey, part_keys
from tensorway.engines.vllm.metrics import Meter
from tensorway.engines.vllm.saves import Progress, Saver
from tensorway.engines.vllm.worker import end_jobs

# After a load that failed, a shorter prefix may still be whole. More tries could fail for ever.
_LOADS_TO_TRY = 2
# vLLM's own calls to its workers that change no weight.
_READING_CALLS = ("get_model_inspection", "get_encoder_timing_stats", "compute_weight_checksums")


@dataclass
class _Request:
    lookup: Lookup
    failed_loads: int = 0
    match: Match | None = None
    local: int = 0
    """The leading tokens that vLLM itself had at the latest lookup."""
    loaded: int | None = None
    """Where its load ends, or 0 for none, once vLLM has given it blocks."""
    has_run: bool = False
    progress: Progress | None = None


class Planner:
    def __init__(self, config: Any, kv: Any, manager: Any, options: Options, connection: Connection) -> None:
        transfer, parallel = config.kv_transfer_config, config.parallel_config
        self.meter = Meter()
        self._options = options
        self._connection = connection
        self._manager = manager
        self._scheduler = compat.find_scheduler(manager)
        compat.recompute_failed_loads(self._scheduler)
        self._loads_blocks, self._saves_blocks = transfer.is_kv_consumer, transfer.is_kv_producer
        self._workers = parallel.world_size
        self._takes_media = names_media_by_content(config)
        self._groups = Groups(config, kv, manager)
        self._keeps_start = len(kv.kv_cache_groups) == 1 and not self._groups.sparse
        self._searcher = Searcher(
            self._groups, connection, self.meter, timeout=options.timeout, saves=self._saves_blocks
        )
        self.saver = Saver(config, kv, manager, self._groups)
        model = digest(settings_digest(config), options.model_id, self._groups.lookahead)
        self._base = KeyScheme(model=model, layout="", block_size=self._groups.unit, salt=options.salt)
        experts = config.model_config.is_moe and (parallel.enable_expert_parallel, parallel.data_parallel_index)
        self._split = digest(parallel.tensor_parallel_size, experts, experts and parallel.data_parallel_size)
        self._adapters = Adapters(describe(config.lora_config))
        self._leftovers = Leftovers(config, self._scheduler, self._adapters)
        self._requests: dict[str, _Request] = {}
        self._loading: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        """The requests, aborted ones too, that were given blocks for a load and have not run since."""
        self._plan = Plan()
        self._identity: Identity | None = None
        self._survey = 0
        self._surveys: list[Survey] | None = []
        """The answers so far, while it is in doubt which weights the workers hold."""
        self._seen: set[tuple[int, str]] = set()
        """Each rank's weights in every answer since the doubt began, overtaken ones too."""
        self._asked = False
        self._touched = False
        self._watch(compat.find_engine(config))

    def prepare(self, request: Any) -> None:
        """A decoder computes a prompt's last token itself, and a state cannot be wound back to before it."""
        if self._groups.has_state and self._hands_over(request) and self._groups.reusable(request.num_prompt_tokens):
            compat.drop_last_tokens(request, max(1, self._groups.lookahead))

    def look_up(self, request: Any, computed: int) -> int | None:
        """Returns how many more tokens the cache has, or None until that is known."""
        if self._loading.pop(request.request_id, None) is not None:
            compat.drop_reservation(self._scheduler, request)
            # So vLLM goes on to the others whose loads have failed.
            return None
        if self._surveys is not None:
            self._ask_workers()
            return None
        if (state := self._waiting(request)) is None:
            return 0
        if state.lookup.handover and computed >= state.lookup.handover.tokens and state.lookup.job is None:
            state.lookup.handover = None
        if (match := self._searcher.poll(state.lookup)) is None:
            return None
        state.match, state.local = match, computed
        if self._groups.sparse and match.stored > max(match.boundary, computed):
            # vLLM ends a chunk there, which leaves the state for the next request with this prefix.
            request.shared_prefix_boundary = match.stored
        if self._plan.woken:
            # In this step, which computes nothing, the workers check their weights.
            return None
        return max(0, match.boundary - computed) if state.lookup.loads else 0

    def admit(self, request: Any, blocks: Any, tokens: int) -> None:
        self._loading.pop(request.request_id, None)
        self._leftovers.admit(request, self._survey)
        state = self._requests.get(request.request_id)
        if state is None or state.match is None or state.loaded is not None:
            return
        end = state.loaded = state.local + tokens if tokens else 0
        if not tokens or (chain := state.lookup.chain) is None:
            return
        self._loading[request.request_id] = request
        load = self._plan.loads[request.request_id] = {}
        for group in self._groups.all:
            needed, table = group.places(end), blocks.blocks[group.number]
            places = range(max(needed.start, state.local // group.block_size), needed.stop)
            keys = chain.keys(group, places, handover=end if state.match.handed_over else None)
            pairs = zip(keys, table[places.start : places.stop], strict=True)
            load[group.number] = {key: block.block_id for key, block in pairs if not block.is_null}

    def was_handed_over(self, request: Any) -> bool:
        state = self._requests.get(request.request_id)
        return bool(state and state.match and state.match.handed_over)

    def plan(self, output: Any) -> Plan:
        self._release(self._requests.get(name) for name in output.preempted_req_ids or ())
        offers = output.kv_connector_block_state.boundary_state_offloads
        for name, scheduled in output.num_scheduled_tokens.items():
            if (state := self._requests.get(name)) and not state.has_run:
                state.has_run, state.progress = True, self._start_saving(state, output)
            if self._surveys is not None:
                self._ask_workers()
            elif state and state.progress and self._has_its_adapter(state):
                self.saver.step(state.progress, scheduled, offers.get(name, []))
        self._searcher.next_step()
        plan, self._plan = self._plan, Plan()
        plan.saves, plan.idle = self.saver.take(), not output.total_num_scheduled_tokens
        plan.keeps_start = self._keeps_start
        return plan

    def take(self, report: Report) -> None:
        for number, stored in report.saved:
            self.saver.ended(number, stored=stored)
        for adapter in report.adapters:
            self._adapters.note(*adapter)
        if report.weights_changed:
            self._doubt_weights()
        if self._surveys is not None:
            self._seen |= {(survey.rank, survey.weights) for survey in report.surveys}
            self._surveys += [survey for survey in report.surveys if survey.number == self._survey]
            if len(self._surveys) == self._workers:
                self._adopt(self._surveys)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns what a decoder needs to know, if one is to follow."""
        state = self._requests.pop(request.request_id, None)
        if state is None or (progress := state.progress) is None:
            return None
        if self._surveys is not None or not self._has_its_adapter(state):
            self.saver.release(progress)
            return None
        self.saver.finish(progress)
        chain, parts = progress.chain, state.lookup.identity.parts
        if progress.saves:
            full = self._groups.full
            self._plan.finished.append({each.number: chain.keys(each, each.places(progress.stored)) for each in full})
        if not progress.handed_over or progress.handover is None:
            return None
        saves = self.saver.last_keys()
        ahead = [part_keys([key], parts[group])[-1] for group, key in saves[:: len(saves) // MAX_KEYS_TO_WATCH + 1]]
        return {HANDOVER_FIELD: msgspec.to_builtins(Handover(digest(chain.scheme), progress.handover, ahead))}

    def close(self) -> None:
        self._searcher.close()

    def _waiting(self, request: Any) -> _Request | None:
        """A request that is back after it was given blocks was preempted, or had its load fail."""
        earlier = self._requests.get(request.request_id)
        if earlier and earlier.loaded is None:
            return earlier
        self._release([earlier])
        self._plan.woken |= not self._requests
        self._requests.pop(request.request_id, None)
        # A streamed input takes back tokens that it has been given.
        if request.resumable:
            return None
        if request.mm_features and not (self._takes_media and all(map(is_readable, request.mm_features))):
            self._connection.warn(
                "Prompts with images or other media run without Tensorway, since vLLM is not hashing them or keeps "
                "them from its scheduler. Leave its --mm-processor-cache-gb and --mm-processor-cache-type as they come."
            )
            return None
        adapter = request.lora_request and self._adapters.digest(request.lora_request)
        if request.lora_request and not adapter:
            return None
        assert self._identity is not None
        failed = earlier.failed_loads + 1 if earlier and not earlier.has_run else 0
        loads = self._loads_blocks and failed < _LOADS_TO_TRY
        lookup = Lookup(request, self._identity, adapter, loads=loads)
        if loads and not earlier:
            lookup.handover = self._searcher.read_handover(request)
        state = self._requests[request.request_id] = _Request(lookup, failed)
        return state

    def _start_saving(self, state: _Request, output: Any) -> Progress | None:
        request, groups, match = state.lookup.request, self._groups, state.match
        if not self._saves_blocks or match is None or state.lookup.chain is None:
            return None
        # Workers read an adapter's files only now, and those may have changed since the lookup.
        if request.lora_request and not self._adapters.digest(request.lora_request):
            return None
        hit = bool(state.local or request.num_computed_tokens > (state.loaded or 0))
        # Another connector fills blocks within this step, and tells only afterwards if it could not.
        if hit and output.has_sync_kv_loads:
            return None
        if warning := self._leftovers.warning(request, hit=hit):
            self._connection.warn(warning)
            return None
        due = {groups.floor(groups.reusable(request.num_prompt_tokens)), match.stored} - {match.boundary}
        # After a load that fell short, the cache lacks what is now being recomputed.
        fell_short = request.num_computed_tokens < (state.loaded or 0)
        stored = groups.floor(request.num_computed_tokens) if fell_short else match.stored
        progress = Progress(request, state.lookup.chain, stored, due)
        if self._hands_over(request):
            tokens = request.num_prompt_tokens
            tokens = tokens if compat.was_cut_short(request) else groups.reusable(tokens)
            progress.handover = (tokens if groups.resumes_anywhere else groups.floor(tokens)) or None
        return progress

    def _has_its_adapter(self, state: _Request) -> bool:
        lora = state.lookup.request.lora_request
        return lora is None or not self._adapters.is_in_doubt(lora)

    def _release(self, states: Iterable[_Request | None]) -> None:
        """Lets go of the checkpoints that these requests have yet to save."""
        for state in states:
            if state and state.progress:
                self.saver.release(state.progress)

    def _hands_over(self, request: Any) -> bool:
        asked = isinstance(request.kv_transfer_params, dict) and request.kv_transfer_params.get("do_remote_decode")
        # A decoder that wants the prompt's probabilities computes all of it.
        return bool(asked and self._saves_blocks and not compat.skips_cache(request))

    # The weights.

    def _watch(self, engine: Any) -> None:
        """vLLM tells a connector of no update, so it listens in on the calls with which one is made or ends."""
        self._manager.reset_prefix_cache = _around(self._manager.reset_prefix_cache, self._reset, engine)
        if engine is not None:
            engine.collective_rpc = _around(engine.collective_rpc, self._call_workers)
            engine.add_lora = _around(engine.add_lora, self._add_adapter)

    def _call_workers(self, call: Callable[..., Any], method: Any, *arguments: Any, **options: Any) -> Any:
        if method not in _READING_CALLS:
            self._touched = True
            self._doubt_weights()
        return call(method, *arguments, **options)

    def _add_adapter(self, add: Callable[[Any], bool], lora_request: Any) -> bool:
        self._adapters.digest(lora_request)
        return add(lora_request)

    def _reset(self, reset: Callable[[], bool], engine: Any) -> bool:
        """vLLM cannot reset while a block is held, and may be about to unmap them all."""
        self._doubt_weights()
        self._release(self._requests.values())
        if engine is not None and (self.saver.is_busy() or self._loading):
            engine.model_executor.collective_rpc(end_jobs, args=(self._options, Plan(saves=self.saver.take())))
            self.saver.free_all()
            for name, request in self._loading.items():
                # As after a failed load: it starts again with a lookup, under the weights of that moment.
                self._requests.pop(name, None)
                self._manager.free(request)
                request.num_computed_tokens = 0
        if done := reset():
            self._leftovers.reset()
        return done

    def _doubt_weights(self) -> None:
        """Nothing is looked up or saved until the workers have read them again."""
        self._survey, self._surveys, self._asked = self._survey + 1, [], False

    def _ask_workers(self) -> None:
        """Only once there is work, since a sleeping engine has no weights to read."""
        if not self._asked:
            self._plan.survey, self._asked = self._survey, True

    def _adopt(self, surveys: list[Survey]) -> None:
        steady = len(self._seen) == self._workers
        self._surveys, self._seen = None, set()
        found = Identity(self._base, surveys, split=self._split, touched=self._touched, connection=self._connection)
        if steady and self._identity and self._identity.weights == found.weights:
            return
        # A request that is under way may hold KV of both.
        self._release(self._requests.values())
        self._requests.clear()
        self._leftovers.outdate(self._survey)
        self._identity = found


def _around(method: Callable[..., Any], wrapper: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """vLLM decodes a call from another process by the method's own signature."""
    return functools.wraps(method)(functools.partial(wrapper, method, *arguments))
