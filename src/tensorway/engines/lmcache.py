"""An L2 adapter for LMCache's multiprocess server: objects go straight between its L1 memory and the cache."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.platform import create_event_notifier

from tensorway.engines.checkpoint import UnknownWeightsError
from tensorway.engines.connection import LEASE_SECONDS, Connection
from tensorway.engines.keys import KeyScheme, digest
from tensorway.engines.options import UNCHAINED_REPLICAS, Options, read_options

__all__ = ["TensorwayAdapter"]

_Layout = tuple[tuple[tuple[int, ...], str], ...]


class _Lane:
    """One kind of task. They run in order, and each that ends leaves its result and a signal."""

    def __init__(self, name: str, connection: Connection) -> None:
        self.signal = create_event_notifier()
        self.results: dict[int, Any] = {}
        self._connection = connection
        self._numbers = itertools.count()
        self._thread = ThreadPoolExecutor(1, f"tensorway-{name}")

    def submit(self, task: Callable[[], Any], *, otherwise: Any) -> int:
        number = next(self._numbers)
        self._thread.submit(self._run, number, task, otherwise)
        return number

    def close(self) -> None:
        # The tasks still use LMCache's memory.
        self._thread.shutdown()
        self.signal.close()

    def _run(self, number: int, task: Callable[[], Any], result: Any) -> None:
        try:
            result = task()
        except Exception:
            # LMCache would wait for this task for ever, with its objects locked.
            self._connection.warn("A task of TensorwayAdapter failed, which costs a recompute.", with_traceback=True)
        self.results[number] = result
        self.signal.notify()


class TensorwayAdapter(L2AdapterInterface):  # type: ignore[misc]
    """LMCache's plugin loader makes this, and its controllers are the only callers. The node does the evicting."""

    def __init__(self, adapter_params: Mapping[str, Any], *, l1_memory_desc: object = None) -> None:
        super().__init__()
        self._options = read_options(
            adapter_params, engine="lmcache", where="adapter_params", replicas=UNCHAINED_REPLICAS
        )
        if not self._options.model_id:
            raise UnknownWeightsError("LMCache's engine", "LMCache passes on only the model's name")
        self._connection = Connection(self._options)
        self._stores, self._lookups, self._loads = (_Lane(name, self._connection) for name in ("store", "find", "load"))
        # LMCache's key names no dtype or shape, and some of its calls pass only the key.
        self._layouts: dict[tuple[str, int], _Layout] = {}

    def get_store_event_fd(self) -> int:
        return int(self._stores.signal.fileno())

    def get_lookup_and_lock_event_fd(self) -> int:
        return int(self._lookups.signal.fileno())

    def get_load_event_fd(self) -> int:
        return int(self._loads.signal.fileno())

    def submit_store_task(self, keys: Sequence[Any], objects: Sequence[Any]) -> int:
        return self._stores.submit(lambda: self._store(keys, objects), otherwise=L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, Any]:
        return {number: self._stores.results.pop(number) for number in list(self._stores.results)}

    def submit_lookup_and_lock_task(self, keys: Sequence[Any], group_layout_descs: Mapping[int, Any]) -> int:
        return self._lookups.submit(lambda: self._look_up(keys, group_layout_descs), otherwise=Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Any:
        return self._lookups.results.pop(task_id, None)

    def submit_unlock(self, keys: Sequence[Any]) -> None:
        """A lock is a lease, which runs out by itself."""

    def submit_load_task(self, keys: Sequence[Any], objects: Sequence[Any]) -> int:
        return self._loads.submit(lambda: self._load(keys, objects), otherwise=Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Any:
        return self._loads.results.pop(task_id, None)

    def delete(self, keys: Sequence[Any]) -> None:
        names = [self._name(key) for key in keys]
        sizes = self._connection.delete(names)
        if gone := list(itertools.compress(keys, sizes)):
            self._notify_keys_deleted(gone, [size for size in sizes if size])

    def get_memory_tags(self) -> Any:
        return MemoryTags(MemorySegment.STORAGE, MemoryResidency.REMOTE)

    def report_status(self) -> dict[str, object]:
        # An outage only costs hits, so it must not get the server restarted.
        return {"is_healthy": True, "type": type(self).__name__, "node_is_up": self._connection.is_up()}

    def close(self) -> None:
        for lane in (self._stores, self._lookups, self._loads):
            lane.close()
        self._connection.close()

    def _store(self, keys: Sequence[Any], objects: Sequence[Any]) -> Any:
        names = self._names_of(keys, objects)
        sent = self._connection.write(names, lambda indices: [objects[index].byte_array for index in indices])
        stored = [index for index, ok in sent.items() if ok]
        sizes = [objects[index].get_size() for index in stored]
        if stored:
            self._notify_keys_stored([keys[index] for index in stored], sizes)
        return L2StoreResult(all(sent.values()), sum(sizes))

    def _look_up(self, keys: Sequence[Any], descriptions: Mapping[int, Any]) -> Any:
        layouts = {group: _layout(each.shapes, each.dtypes) for group, each in descriptions.items()}
        names = [self._name(key, layouts.get(key.object_group_id)) for key in keys]
        present = self._connection.exists(names)
        self._connection.match_prefix(list(itertools.compress(names, present)), lease=LEASE_SECONDS)
        return _bitmap(present)

    def _load(self, keys: Sequence[Any], objects: Sequence[Any]) -> Any:
        filled = self._connection.read(self._names_of(keys, objects), [each.byte_array for each in objects])
        if any(filled):
            self._notify_keys_accessed(list(itertools.compress(keys, filled)))
        return _bitmap(filled)

    def _names_of(self, keys: Sequence[Any], objects: Sequence[Any]) -> list[str]:
        layouts = (_layout(each.get_shapes(), each.get_dtypes()) for each in objects)
        return [self._name(key, layout) for key, layout in zip(keys, layouts, strict=True)]

    def _name(self, key: Any, layout: _Layout | None = None) -> str:
        group = (key.model_name, key.object_group_id)
        if layout is None:
            layout = self._layouts.get(group, ())
        else:
            self._layouts[group] = layout
        scheme = _scheme(self._options, *group, key.kv_rank, layout)
        # The salt has no NUL, by LMCache's own rule.
        return scheme.adopt([key.cache_salt.encode() + b"\0" + key.chunk_hash])[0]


@lru_cache(maxsize=1024)
def _scheme(options: Options, model: str, group: int, rank: int, layout: _Layout) -> KeyScheme:
    # The shapes hold the tokens in a chunk.
    return KeyScheme(
        model=digest("lmcache", model, options.model_id),
        layout=digest(group, rank, layout),
        block_size=0,
        salt=options.salt,
    )


def _layout(shapes: Sequence[Sequence[int]], dtypes: Sequence[object]) -> _Layout:
    return tuple((tuple(shape), str(dtype)) for shape, dtype in zip(shapes, dtypes, strict=True))


def _bitmap(flags: Sequence[bool]) -> Any:
    bitmap = Bitmap(len(flags))
    bitmap.batched_set([index for index, flag in enumerate(flags) if flag])
    return bitmap
