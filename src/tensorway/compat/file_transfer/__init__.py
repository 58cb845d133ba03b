"""`ray.tune.utils.file_transfer`, on Tensorway's sync engine. Every node of the cluster needs Tensorway installed."""

import math
import os
from collections.abc import Sequence
from typing import Any

from tensorway.errors import MissingExtraError, UsageError

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError as error:
    raise MissingExtraError(__name__, "ray") from error

from tensorway.compat.file_transfer import tasks
from tensorway.units import GIB, MIB

__all__ = ["delete_on_node", "sync_dir_between_nodes"]

_DEFAULT_CHUNK_SIZE_BYTES = 500 * MIB
_DEFAULT_MAX_SIZE_BYTES = GIB

_Path = str | os.PathLike[str]

_PackActor: Any = ray.remote(tasks.PackActor)
_pull: Any = ray.remote(tasks.pull)
_replace: Any = ray.remote(tasks.replace)
_delete: Any = ray.remote(tasks.delete)
_list_stats: Any = ray.remote(tasks.list_stats)


def sync_dir_between_nodes(
    source_ip: str,
    source_path: _Path,
    target_ip: str,
    target_path: _Path,
    force_all: bool = False,
    exclude: Sequence[str] | None = None,
    chunk_size_bytes: int = _DEFAULT_CHUNK_SIZE_BYTES,
    max_size_bytes: int | None = _DEFAULT_MAX_SIZE_BYTES,
    return_futures: bool = False,
) -> Any:
    """Merges the source into a target on another node, or replaces a target on the same node.

    Returns None; or with `return_futures`, `(done, pack_actor, stats)`, of which the last two are None on one node.
    """
    if source_ip != target_ip:
        return _sync_dir_between_different_nodes(
            source_ip,
            source_path,
            target_ip,
            target_path,
            force_all,
            exclude,
            chunk_size_bytes,
            max_size_bytes,
            return_futures,
        )
    done = _sync_dir_on_same_node(source_ip, source_path, target_path, exclude, return_futures)
    return (done, None, None) if return_futures else None


def _sync_dir_between_different_nodes(
    source_ip: str,
    source_path: _Path,
    target_ip: str,
    target_path: _Path,
    force_all: bool = False,
    exclude: Sequence[str] | None = None,
    chunk_size_bytes: int = _DEFAULT_CHUNK_SIZE_BYTES,
    max_size_bytes: int | None = _DEFAULT_MAX_SIZE_BYTES,
    return_futures: bool = False,
) -> Any:
    """Merges the source into the target, also if the two IPs are equal."""
    on_source, on_target, globs = _on_node(source_ip), _on_node(target_ip), _globs(exclude)
    source, target = os.fspath(source_path), os.fspath(target_path)
    piece_bytes = int(chunk_size_bytes or _DEFAULT_CHUNK_SIZE_BYTES)
    max_bytes = None if max_size_bytes == math.inf else max_size_bytes
    stats = None if force_all else _list_stats.options(**on_target).remote(target)
    # A read and a write of each session wait at once, and get_full_data must still get its turn.
    actor = _PackActor.options(max_concurrency=8, **on_source).remote(source, globs, piece_bytes, [stats])
    # The task holds the actor, so the caller need not; and it starts only once the stats are taken.
    done = _pull.options(**on_target).remote(actor, source, target, globs, force_all, max_bytes, stats)
    return (done, actor, stats) if return_futures else ray.get(done)


def _sync_dir_on_same_node(
    ip: str,
    source_path: _Path,
    target_path: _Path,
    exclude: Sequence[str] | None = None,
    return_futures: bool = False,
) -> Any:
    """Makes the target a copy of the source. What the source lacks is removed last, once all else has arrived."""
    done = _replace.options(**_on_node(ip)).remote(os.fspath(source_path), os.fspath(target_path), _globs(exclude))
    return done if return_futures else ray.get(done)


def delete_on_node(node_ip: str, path: _Path, return_future: bool = False) -> Any:
    """Removes a file or a folder. The result is True if something was removed."""
    done = _delete.options(**_on_node(node_ip)).remote(os.fspath(path))
    return done if return_future else ray.get(done)


def _on_node(ip: str) -> dict[str, object]:
    nodes: Any = ray.nodes
    alive = {node["NodeManagerAddress"]: node["NodeID"] for node in reversed(nodes()) if node["Alive"]}
    if ip not in alive:
        some = ", ".join(sorted(alive)[:10])
        raise UsageError(f"No live node of this Ray cluster has the IP {ip!r}. Pass one that has, such as: {some}.")
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(alive[ip], soft=False)}


def _globs(exclude: Sequence[str] | None) -> list[bytes]:
    if isinstance(exclude, str):
        raise TypeError(f"exclude is a list of patterns. Write exclude=[{exclude!r}].")
    return [os.fsencode(pattern) for pattern in exclude or ()]
