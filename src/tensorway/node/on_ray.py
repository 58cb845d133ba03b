"""A node on every host of a Ray cluster, for one driver."""

import atexit
import contextlib
import dataclasses
import operator
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tensorway.cache.server import sizing
from tensorway.cluster.address import parse_etcd_address
from tensorway.errors import MissingExtraError, NodeError, TensorwayError, UsageError
from tensorway.net.address import Address
from tensorway.net.token import ensure_token
from tensorway.node.options import NodeOptions
from tensorway.node.ray_host import STOP_SECONDS, Host
from tensorway.units import check_seconds, parse_size


def ray_nodes(
    *,
    memory: int | str | None = None,
    max_keys: int | None = None,
    disk: str | os.PathLike[str] | None = None,
    disk_size: int | str | None = None,
    cluster: str | None = None,
    port: int = 0,
    metrics_port: int | None = None,
    timeout: float = 300.0,
) -> "RayNodes":
    """Starts a node on each live host of the Ray cluster that this driver has joined, and returns once all serve.

    The options are those of `tensorway serve`, for each host. Any task or actor can connect to the result's address:
    a host that has no token is given the driver's. If one host fails, this raises its error and no node is left.
    """
    memory_bytes = None if memory is None else parse_size(memory, name="memory")
    max_keys = None if max_keys is None else operator.index(max_keys)
    sizing.check_limits(memory_bytes, max_keys)
    if bool(disk) != (disk_size is not None):
        raise UsageError("disk and disk_size go together. Pass both, like disk='/nvme/tensorway', disk_size='500GiB'.")
    options = NodeOptions(
        listen=Address("", _check_port(port, "port")),
        memory_bytes=memory_bytes,
        max_keys=max_keys,
        disk=(Path(disk), parse_size(disk_size or 0, name="disk_size")) if disk else None,
        cluster=None if cluster is None else parse_etcd_address(cluster, name="cluster"),
        metrics_listen=None if metrics_port is None else Address("", _check_port(metrics_port, "metrics_port")),
        private=True,
    )
    return RayNodes(options, check_seconds(timeout, name="timeout"))


class RayNodes:
    """They stop when this is closed, or when the driver ends. `address` is the cluster's, or else lists the nodes."""

    def __init__(self, options: NodeOptions, timeout: float) -> None:
        try:
            import ray
            from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
        except ModuleNotFoundError as error:
            raise MissingExtraError("tensorway.ray_nodes", "ray") from error
        self._ray: Any = ray
        if not self._ray.is_initialized():
            raise UsageError("This process has not joined a Ray cluster. Call ray.init() first.")
        token, self._owner = ensure_token(), os.getpid()
        ids = {node["NodeManagerAddress"]: node["NodeID"] for node in self._ray.nodes() if node["Alive"]}
        actor = self._ray.remote(num_cpus=0)(Host)
        self._hosts = {
            ip: actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(ids[ip], soft=False)).remote()
            for ip in sorted(ids)
        }
        # This also keeps the actors alive when nothing else refers to them.
        atexit.register(self.close)
        try:
            # The token is a call's argument: Ray logs runtime environments, and stores a constructor's arguments.
            starts = {host.start.remote(_on(ip, options), token): ip for ip, host in self._hosts.items()}
            addresses = self._await_addresses(starts, timeout)
        except BaseException:
            self.close()
            raise
        self.address = str(options.cluster or ",".join(addresses))

    def close(self) -> None:
        atexit.unregister(self.close)
        hosts, self._hosts = self._hosts.values(), {}
        if not hosts or os.getpid() != self._owner or not self._ray.is_initialized():
            return
        # Ray raises a bare Exception for an actor from before a shutdown(), which has ended anyway.
        with contextlib.suppress(Exception):
            try:
                stops = [host.stop.remote() for host in hosts]
                self._ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS + 5)
            finally:
                for host in hosts:
                    self._ray.kill(host)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _await_addresses(self, starts: Mapping[Any, str], timeout: float) -> list[str]:
        pending, deadline = list(starts), time.monotonic() + timeout
        while pending:
            done, pending = self._ray.wait(pending, timeout=min(max(deadline - time.monotonic(), 0), 1e6))
            if not done:
                late = [starts[start] for start in pending]
                for ip in late:
                    self._ray.kill(self._hosts.pop(ip))
                raise NodeError(
                    f"No node served on {', '.join(late[:10])} within {timeout:g} s. "
                    "See Ray's logs on that host, or pass a longer timeout."
                )
            try:
                answer = self._ray.get(done[0])
            except self._ray.exceptions.RayError as error:
                raise NodeError(
                    f"Ray could not start a node on {starts[done[0]]}. See that the host is up, and has this release "
                    f"of Tensorway installed. Ray says: {error}"
                ) from None
            if isinstance(answer, TensorwayError):
                raise type(answer)(f"On {starts[done[0]]}: {answer}")
        addresses: list[str] = self._ray.get(list(starts))
        return addresses


def _on(ip: str, options: NodeOptions) -> NodeOptions:
    metrics = options.metrics_listen and options.metrics_listen._replace(host=ip)
    return dataclasses.replace(options, listen=options.listen._replace(host=ip), metrics_listen=metrics)


def _check_port(port: int, name: str) -> int:
    if not 0 <= operator.index(port) <= 65535:
        raise UsageError(f"{name} is {port}. Pass a number from 1 to 65535, or 0 for a free one.")
    return operator.index(port)
