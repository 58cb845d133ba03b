"""Carries out the scheduler's plans on one rank."""

from concurrent import futures
from typing import Any

import torch
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.platforms import current_platform

from tensorway.engines.connection import Connection
from tensorway.engines.keys import digest
from tensorway.engines.options import UnsupportedEngineError
from tensorway.engines.paged import Mover, Pages
from tensorway.engines.vllm.messages import Load, Plan, Report, shard_key

# An engine with nothing to compute polls in a tight loop, which would keep the GIL from the job that it waits for.
_IDLE_WAIT_SECONDS = 0.005
_CANNOT_RESUME = {"CPU_MLA"}


class Worker:
    def __init__(self, config: Any, kv: Any, connection: Connection) -> None:
        self._config = config
        self._kv = kv
        self._connection = connection
        # Read now, before vLLM adds the layers that only borrow another's KV.
        self._layers: list[str] = list(kv.kv_cache_groups[0].layer_names)
        # With MLA, or fewer KV heads than ranks, several ranks hold the same bytes. One saves, and all load.
        part, replica = divmod(get_tp_group().rank_in_group, kv.kv_tp_replicas)
        self._shard = f"{get_pp_group().rank_in_group}.{part}"
        self._writes = replica == 0
        self._mover: Mover | None = None
        self._loads: dict[futures.Future[int], Load] = {}
        self._saves: dict[futures.Future[int], int] = {}
        self._bad_blocks: set[int] = set()
        self._report = Report()

    def register(self, caches: dict[str, torch.Tensor]) -> None:
        pages = Pages([self._by_block(name, caches.get(name)) for name in self._layers])
        modules = self._config.compilation_config.static_forward_context
        # Back ends pack keys and values differently within one shape, and the CPU's does so by instruction set.
        packing = [
            (name, modules[name].get_attn_backend().get_name(), getattr(modules[name], "isa", None))
            for name in self._layers
        ]
        if unfit := {backend for _, backend, _ in packing} & _CANNOT_RESUME:
            raise UnsupportedEngineError(
                f"vLLM's attention back end {unfit.pop()} gives another answer when it resumes from a prefix, which "
                "is why vLLM turns its own prefix cache off there. Run it without --kv-transfer-config."
            )
        self._mover = Mover(pages, self._connection)
        self._report.layouts = [(self._shard, digest(current_platform.device_name, packing, pages.layout))]

    def start_loads(self, plan: Plan) -> None:
        assert self._mover is not None
        for load in plan.loads:
            self._loads[self._mover.load(self._own(load.keys), load.blocks)] = load

    def start_saves(self, plan: Plan) -> None:
        assert self._mover is not None
        if self._writes:
            if plan.save:
                self._saves[self._mover.save(self._own(plan.save.keys), plan.save.blocks)] = plan.save.number
            for chain in plan.chains:
                self._mover.refresh(self._own(chain))
        elif plan.save:
            self._report.saved.append(plan.save.number)
        if plan.idle:
            futures.wait([*self._loads, *self._saves], _IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)

    def ended_loads(self) -> tuple[set[str], set[str]]:
        """Returns the requests whose load has ended, and those of them that must start again from nothing."""
        ended, failed = set(), set()
        for job in [job for job in self._loads if job.done()]:
            load = self._loads.pop(job)
            ended.add(load.request)
            missing = load.blocks[job.result() :]
            if missing and load.whole:
                failed.add(load.request)
            else:
                self._bad_blocks.update(missing)
        return ended, failed

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def report(self) -> Report | None:
        self._report.saved += [self._saves.pop(job) for job in list(self._saves) if job.done()]
        if not self._report.saved and not self._report.layouts:
            return None
        report, self._report = self._report, Report()
        return report

    def close(self) -> None:
        if self._mover is not None:
            self._mover.close()
            # It holds the KV buffers.
            self._mover = None

    def _own(self, keys: list[str]) -> list[str]:
        return [shard_key(key, self._shard) for key in keys]

    def _by_block(self, name: str, cache: object) -> torch.Tensor:
        count = self._kv.num_blocks
        if not isinstance(cache, torch.Tensor) or cache.ndim != 4 or len(cache) % count:
            found = tuple(cache.shape) if isinstance(cache, torch.Tensor) else type(cache).__name__
            raise UnsupportedEngineError(
                f"The KV of {name} is {found}, and TensorwayConnector needs (blocks, heads, tokens, content) "
                f"for {count} blocks. Choose another attention back end, or run without --kv-transfer-config."
            )
        # A kernel may split each of the scheduler's blocks into several of its own.
        return cache.unflatten(0, (count, -1))  # type: ignore[no-any-return, no-untyped-call]
