import contextlib
import os
import platform
from collections.abc import Iterator
from typing import Literal, NamedTuple

import typer

from tensorway import _native, host, settings
from tensorway.cache.client.admin import gather_stats, nodes_of, stalled_disks
from tensorway.cache.client.routing import reach
from tensorway.cache.messages import SOCKET_NAME
from tensorway.cache.server import sizing
from tensorway.cache.server.memory_file import FILE_NAME
from tensorway.cli.common import AddressOption, JsonOption, print_json
from tensorway.cluster.address import parse_cache_address
from tensorway.errors import AuthenticationError, MissingExtraError, TensorwayError, UnavailableError
from tensorway.net import sockets
from tensorway.net.scope import scope_of
from tensorway.net.token import find_token, is_exposed, token_file, token_source
from tensorway.ucx import lanes
from tensorway.ucx.workers import Workers
from tensorway.units import GIB, format_size


class Finding(NamedTuple):
    check: str
    level: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str = ""


def doctor(address: AddressOption = None, as_json: JsonOption = False) -> None:
    """Check this host, the token and the node. Each fault comes with its remedy. Exits 1 if a check fails.

    \b
    Example:
      tensorway doctor --address gpu-2:7411
    """
    if address is not None:
        parse_cache_address(address)
    findings = [_shared_memory(), *_abandoned_memory(), _cpu(), _token(), *_ucx(), *_node(address)]
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        for check, level, detail, remedy in findings:
            print(f"{level:<5} {check:<14} {detail}" + (f"\n{'':21}{remedy}" if remedy else ""))
    if any(finding.level == "fail" for finding in findings):
        raise typer.Exit(1)


def _shared_memory() -> Finding:
    wanted = (settings.path_variable("STATE_DIR") or settings.SHARED_MEMORY_DIR).absolute()
    folder = next(path for path in (wanted, *wanted.parents) if os.path.lexists(path))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        remedy = "To run a node here, set TENSORWAY_STATE_DIR to a folder in memory that you can write to."
        return Finding("shared memory", "warn", f"{folder} is not a writable folder.", remedy)
    space, available = host.free_space(folder), host.available_memory()
    detail = (
        f"{folder} has {format_size(min(space, available))} free; a new node's default --memory would be "
        f"{format_size(sizing.default_memory(available, space))}."
    )
    if min(space, available) >= GIB:
        return Finding("shared memory", "ok", detail)
    remedy = "In Docker, pass --shm-size; in Kubernetes, mount an emptyDir with 'medium: Memory' on /dev/shm."
    if available < space:
        remedy = "Free some memory, or raise this container's memory limit."
    return Finding("shared memory", "warn", detail, remedy)


def _abandoned_memory() -> Iterator[Finding]:
    folders = set(settings.SHARED_MEMORY_DIR.glob(settings.default_state_dir("*").name))
    for folder in sorted(folders.union(filter(None, [settings.path_variable("STATE_DIR")]))):
        file = folder / FILE_NAME
        if os.access(file, os.R_OK) and not sockets.is_listening(os.fsencode(folder / SOCKET_NAME)):
            detail = f"{file.parent} holds {format_size(file.stat().st_blocks * 512)} for a node that is not running."
            yield Finding("shared memory", "warn", detail, "Start that node again, or remove the folder.")


def _cpu() -> Finding:
    kernel, threads = _native.kernels()[0], host.copy_threads()
    detail = f"{platform.machine()}; copies use the {kernel} checksum, on up to {threads} thread(s)."
    if kernel == "portable":
        remedy = "Copies are several times slower. In a virtual machine, pass the host's CPU features through."
        return Finding("cpu", "warn", detail, remedy)
    return Finding("cpu", "ok", detail)


def _token() -> Finding:
    from_file = not settings.variable("TOKEN")
    try:
        scope = scope_of(find_token())
    except AuthenticationError as error:
        if not isinstance(error.__context__, FileNotFoundError):
            return _from_error("token", "fail", error)
        remedy = "The first node makes one. For a node elsewhere, copy its file here, or set TENSORWAY_TOKEN."
        return Finding("token", "warn", f"There is none in {token_file()}.", remedy)
    if from_file and is_exposed(token_file()):
        return Finding("token", "warn", f"Other users can read {token_file()}.", "Give it mode 600 with chmod.")
    return Finding("token", "ok", f"It comes from {token_source()}." + (f" Its scope is {scope}." if scope else ""))


def _ucx() -> Iterator[Finding]:
    devices = lanes.rdma_devices()
    unused = f"This host has the RDMA devices {', '.join(devices)}, which Tensorway would not use."
    try:
        workers = Workers(1, timeout=1)
    except MissingExtraError as error:
        if devices:
            yield Finding("ucx", "warn", unused, "Install UCX 1.19 or later with its RDMA modules.")
        else:
            yield Finding("ucx", "ok", f"It is not installed, and only RDMA needs it. The extra is '{error.args[1]}'.")
        return
    except TensorwayError as error:
        yield _from_error("ucx", "warn", error)
        return
    workers.close()
    yield Finding("ucx", "ok", f"{workers.library}, with the lanes {', '.join(workers.lanes)}.")
    if devices and not lanes.uses_rdma(workers.lanes):
        remedy = "See that their ports are up ('ibstat'), and that UCX_TLS and UCX_NET_DEVICES allow them."
        if not workers.library.has_rdma:
            remedy = "That UCX has no RDMA modules. Install the system's or conda-forge's, or set TENSORWAY_UCX_DIR."
        yield Finding("ucx", "warn", unused, remedy)
    if any(lane.startswith("tcp/") and lane != "tcp/lo" for lane in workers.lanes):
        detail = "Whoever reaches UCX's TCP ports can read and write this process's memory."
        yield Finding("ucx", "warn", detail, "Keep them on a trusted network, or take tcp out of UCX_TLS.")


def _node(address: str | None) -> Iterator[Finding]:
    try:
        with contextlib.closing(reach(address, transport="tcp")) as nodes:
            stats, scope = gather_stats(nodes), nodes.scope
    except TensorwayError as error:
        yield _from_error("node", "fail", error)
        return
    shown = address or settings.cache_address()
    yield Finding("node", "ok", f"{shown} runs version {stats['version']} with {format_size(stats['capacity_bytes'])}.")
    for member in stats.get("members", ()):
        if member["error"]:
            yield _from_error("node", "fail", UnavailableError(member["error"]))
    for stalled in stalled_disks(stats, shown):
        remedy = "Its values are unavailable until it answers. See the kernel's log on that host."
        yield Finding("disk", "fail", f"The disk of {stalled} has stalled.", remedy)
    if scope:
        yield Finding("transport", "ok", "A scoped token uses TCP.")
        return
    yield _shared_transport(address, is_cluster="members" in stats)
    if "ucx" in stats["transports"]:
        try:
            with contextlib.closing(reach(address, transport="ucx", timeout=10)) as nodes:
                used = sorted({lane for node in nodes_of(nodes) for lane in node.lanes()})
                yield Finding("transport", "ok", f"UCX reaches the node over {', '.join(used)}.")
        except TensorwayError as error:
            yield _from_error("transport", "warn", error)


def _shared_transport(address: str | None, *, is_cluster: bool) -> Finding:
    try:
        with contextlib.closing(reach(address, transport="auto" if is_cluster else "shm")) as nodes:
            gather_stats(nodes)
            shared = [str(node.address) for node in nodes_of(nodes) if node.transport == "shm"]
    except UnavailableError as error:
        return _from_error("transport", "warn", error)
    if not shared:
        remedy = "Run a node on this host; if its state directory is mounted elsewhere here, set TENSORWAY_STATE_DIR."
        return Finding("transport", "warn", "This process reaches every node over TCP.", remedy)
    return Finding("transport", "ok", f"This process can share the memory of {', '.join(shared)}.")


def _from_error(check: str, level: Literal["warn", "fail"], error: TensorwayError) -> Finding:
    cause, _, remedy = str(error).partition(". ")
    return Finding(check, level, cause.rstrip(".") + ".", remedy)
