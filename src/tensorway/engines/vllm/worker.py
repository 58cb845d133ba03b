"""Carries out the scheduler's plans on one rank."""

import contextlib
import weakref
from concurrent import futures
from typing import Any

import torch

from tensorway.engines.checkpoint import UnknownWeightsError, checkpoint_stamp
from tensorway.engines.connection import Connection
from tensorway.engines.keys import digest
from tensorway.engines.options import Options
from tensorway.engines.paged import Mover, Outcome, Transfer
from tensorway.engines.vllm import compat
from tensorway.engines.vllm.layout import Layout, total_heads
from tensorway.engines.vllm.messages import Blocks, Plan, Report, Survey, part_keys
from tensorway.engines.vllm.metrics import Meter
from tensorway.engines.vllm.snapshot import Snapshot, code_digest, origin_digest

# An engine with nothing to compute polls in a tight loop, which would keep the GIL from the job that it waits for.
_IDLE_WAIT_SECONDS = 0.005
_workers: "weakref.WeakValueDictionary[tuple[int, Options], Worker]" = weakref.WeakValueDictionary()


def end_jobs(vllm_worker: Any, options: Options, plan: Plan) -> None:
    """The scheduler calls this in each of vLLM's workers, between steps."""
    worker = _workers[id(vllm_worker.vllm_config.cache_config), options]
    worker.start_saves(plan)
    futures.wait([*worker._saves, *worker._loads])
    # The loads' blocks are about to go to others, and must not be reported as bad.
    worker._loads = {job: (request, None) for job, (request, _) in worker._loads.items()}


def _stamp(lora: Any) -> str | None:
    with contextlib.suppress(UnknownWeightsError):
        return checkpoint_stamp(lora.lora_path) if compat.is_in_its_files(lora) else None
    return None


class Worker:
    _mover: Mover
    _snapshot: Snapshot

    def __init__(self, config: Any, kv: Any, options: Options, connection: Connection) -> None:
        self.meter = Meter()
        self._config = config
        self._block_count = kv.num_blocks
        self._model_id = options.model_id
        self._connection = connection
        # Read now, before vLLM adds the layers that only borrow another's KV.
        self._specs = {group: compat.layer_specs(kv.kv_cache_groups[group]) for group in kv.prefix_cacheable_group_ids}
        self._layouts: dict[int, Layout] = {}
        self._loads: dict[futures.Future[Outcome], tuple[str, list[int] | None]] = {}
        self._bad_blocks: set[int] = set()
        self._saves: dict[futures.Future[Outcome], int] = {}
        self._adapters: list[tuple[Any, str | None]] = []
        """Those that were loaded since the last report, with their files' stamps of that moment."""
        self._report = Report()
        self._told_of_change = False
        _workers[id(config.cache_config), options] = self

    def register(self, caches: dict[str, torch.Tensor]) -> None:
        config, parallel = self._config, self._config.parallel_config
        self._mover = Mover(next(iter(caches.values())).device, self._connection)
        worker = compat.find_worker(config)
        models = compat.models_of(worker, config)
        if worker and config.lora_config:
            compat.before_adapter_loads(worker, lambda lora: self._adapters.append((lora, _stamp(lora))))
        heads = total_heads(models)
        self._layouts = {
            group: Layout(config, specs, caches, blocks=self._block_count, heads=heads)
            for group, specs in self._specs.items()
            if specs
        }
        self._code = code_digest(models)
        moving = parallel.enable_eplb or config.offload_config.prefetch.offload_group_size
        self._models = [] if moving else models
        self._snapshot = Snapshot(self._models)
        self._first_digest = self._snapshot.digest
        self._has_all_experts = not (config.model_config.is_moe and parallel.data_parallel_size > 1)
        self._origin = self._model_id
        try:
            self._origin = self._origin or origin_digest(config)
        except UnknownWeightsError as error:
            if hidden := self._snapshot.hidden or (not self._has_all_experts and "other ranks hold some experts"):
                raise UnknownWeightsError(error.args[0], f"{hidden}, and {error.args[1]}") from None

    def start_loads(self, plan: Plan) -> None:
        if plan.woken and plan.survey is None:
            # Whoever shares the engine's process can write to its weights between two calls, and tell nobody.
            self._snapshot.verify()
        for request, blocks in plan.loads.items():
            job = self._mover.load(self._transfers(blocks, saving=False), self._snapshot.glance)
            self._loads[job] = request, list(blocks[0].values()) if plan.keeps_start else None

    def start_saves(self, plan: Plan) -> None:
        for number, blocks in plan.saves.items():
            self._saves[self._mover.save(self._transfers(blocks, saving=True), self._snapshot.glance)] = number
        for chain in plan.finished:
            own = [(self._layouts[group], keys) for group, keys in chain.items() if group in self._layouts]
            for layout, keys in own:
                if layout.writes:
                    self._mover.refresh(part_keys(keys, layout.parts))
        # Only now, since this plan's saves have the keys of the weights that the old snapshot saw.
        if plan.survey is not None:
            self._survey(plan.survey)
        if plan.idle:
            futures.wait([*self._loads, *self._saves], _IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)

    def ended_loads(self) -> tuple[set[str], set[str]]:
        """Returns the requests whose load has ended, and those of them that must start again from nothing."""
        ended, failed = set(), set()
        for job in [job for job in self._loads if job.done()]:
            request, chain = self._loads.pop(job)
            ended.add(request)
            if self._count("load", job):
                continue
            if chain:
                self._bad_blocks.update(chain[job.result().leading // len(self._layouts[0].parts) :])
            else:
                failed.add(request)
        return ended, failed

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def report(self) -> Report | None:
        report, self._report = self._report, Report()
        report.saved = [(self._saves.pop(job), self._count("save", job)) for job in list(self._saves) if job.done()]
        if self._snapshot.changed and not self._told_of_change:
            report.weights_changed = self._told_of_change = True
        for lora, stamp in self._adapters:
            path = lora.lora_path if stamp and stamp == _stamp(lora) else None
            report.adapters.append((lora.lora_int_id, lora.lora_name, path))
        self._adapters.clear()
        return None if report == Report() else report

    def close(self) -> None:
        if hasattr(self, "_snapshot"):
            self._mover.close()
            # These hold the KV buffers and the weights.
            self._layouts, self._models = {}, []
            del self._mover, self._snapshot

    def _survey(self, number: int) -> None:
        snapshot = self._snapshot = Snapshot(self._models, self._snapshot)
        self._told_of_change = False
        layouts = {
            (group, part): digest(layout.digest, self._code)
            for group, layout in self._layouts.items()
            for part in layout.parts
        }
        complete = self._has_all_experts and not snapshot.hidden
        origin = self._origin if snapshot.digest == self._first_digest else None
        rank = self._config.parallel_config.rank
        self._report.surveys.append(Survey(number, rank, layouts, snapshot.digest, complete, origin))

    def _transfers(self, blocks: Blocks, *, saving: bool) -> list[Transfer]:
        return [
            transfer
            for group, own in blocks.items()
            if own and (layout := self._layouts.get(group)) and (layout.writes or not saving)
            for transfer in layout.transfers(own)
        ]

    def _count(self, operation: str, job: futures.Future[Outcome]) -> bool:
        outcome = job.result()
        self.meter.add(operation, bytes=outcome.nbytes, seconds=outcome.seconds, failures=not outcome.ok)
        return outcome.ok
