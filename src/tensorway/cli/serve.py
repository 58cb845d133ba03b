import logging
import os
import re
import socket
from typing import Annotated

import typer

from tensorway import settings
from tensorway.cache.client.cache import encode_namespace
from tensorway.cluster.address import parse_etcd_address
from tensorway.errors import UsageError
from tensorway.net.address import Address, parse_address
from tensorway.node.options import DEFAULT_GRACE_SECONDS, NodeOptions
from tensorway.node.server import run_node
from tensorway.units import KIB, format_size, parse_size

MAX_GRACE_SECONDS = 86_400
MIN_QUOTA_BYTES = 4 * KIB


def serve(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", envvar="TENSORWAY_LISTEN", help="Port 0 picks a free one.")
    ] = settings.DEFAULT_ADDRESS,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            envvar="TENSORWAY_MEMORY",
            help="Room for values, such as 16GiB. Default: a quarter of the free memory, up to 4GiB.",
        ),
    ] = None,
    max_keys: Annotated[
        int | None,
        typer.Option(
            metavar="COUNT",
            envvar="TENSORWAY_MAX_KEYS",
            help="The size of the index. Default: at least one key for each 4KiB of memory.",
        ),
    ] = None,
    quota: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMESPACE=SIZE",
            envvar="TENSORWAY_QUOTA",
            help="The most memory that a namespace holds, and that nobody else's puts take from it. Repeatable.",
        ),
    ] = None,
    state_dir: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            envvar="TENSORWAY_STATE_DIR",
            help="Holds the memory file and socket. Default: /dev/shm/tensorway-UID-PORT.",
        ),
    ] = None,
    keep_memory: Annotated[
        bool,
        typer.Option(
            "--keep-memory",
            envvar="TENSORWAY_KEEP_MEMORY",
            help="On a clean stop, keep the values for the next node.",
        ),
    ] = False,
    allow_path: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR", help="Let sync and rm work inside this folder. Repeatable. Default: no files."),
    ] = None,
    ucx: Annotated[
        bool,
        typer.Option("--ucx", envvar="TENSORWAY_UCX", help="Offer UCX (RDMA) too. It needs a trusted fabric."),
    ] = False,
    disk: Annotated[
        str | None,
        typer.Option(metavar="DIR", envvar="TENSORWAY_DISK", help="Evicted values spill to this folder."),
    ] = None,
    disk_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", envvar="TENSORWAY_DISK_SIZE", help="The most that --disk may hold."),
    ] = None,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="etcd://HOST:PORT/NAME", envvar="TENSORWAY_CLUSTER", help="Join this cluster."),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            envvar="TENSORWAY_ADVERTISE",
            help="Where the cluster's clients reach this node. Default: --listen.",
        ),
    ] = None,
    grace: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", envvar="TENSORWAY_GRACE", help="How long this node may be away and keep its keys."
        ),
    ] = DEFAULT_GRACE_SECONDS,
    metrics_listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            envvar="TENSORWAY_METRICS_LISTEN",
            help="Serve /metrics and /healthz here, with no token.",
        ),
    ] = None,
) -> None:
    """Run a node, until SIGTERM or Ctrl-C.

    \b
    Examples:
      tensorway serve --memory 16GiB
      tensorway serve --listen 10.0.0.5:7411 --allow-path /data
      tensorway serve --memory 64GiB --quota search=16GiB --quota weights=32GiB
      tensorway serve --disk /nvme/tensorway --disk-size 1TiB --keep-memory
    """
    for flag, folders in (("--state-dir", [state_dir]), ("--allow-path", allow_path or []), ("--disk", [disk])):
        if "" in folders:
            raise UsageError(f"{flag} is empty. Give it a folder, or leave it out.")
    if (disk is None) != (disk_size is None):
        raise UsageError(
            "--disk and --disk-size go together. Pass both, like --disk /nvme/tensorway --disk-size 500GiB."
        )
    if not 0 < grace <= MAX_GRACE_SECONDS:
        raise UsageError(f"--grace is {grace:g}. Pass a number of seconds above 0, up to {MAX_GRACE_SECONDS:,}.")
    options = NodeOptions(
        listen=parse_address(listen, name="--listen", any_port=True),
        memory_bytes=None if memory is None else parse_size(memory, name="--memory"),
        max_keys=max_keys,
        quotas=_parse_quotas(quota or []),
        state_dir=settings.typed_path(state_dir) if state_dir else None,
        keep_memory=keep_memory,
        allow_paths=[settings.typed_path(folder) for folder in allow_path or ()],
        ucx=ucx,
        disk=(settings.typed_path(disk), parse_size(disk_size or "", name="--disk-size")) if disk else None,
        cluster=None if cluster is None else parse_etcd_address(cluster, name="--cluster"),
        advertise=None if advertise is None else parse_address(advertise, name="--advertise", any_port=True),
        grace=grace,
        metrics_listen=None
        if metrics_listen is None
        else parse_address(metrics_listen, name="--metrics-listen", any_port=True),
    )
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    run_node(options, _announce)


def _parse_quotas(texts: list[str]) -> dict[str, int]:
    quotas: dict[str, int] = {}
    for text in texts:
        namespace, equals, size = text.rpartition("=")
        if not equals:
            raise UsageError(f"--quota is {text!r}. Write it as NAMESPACE=SIZE, like search=16GiB.")
        if re.search(r"=\s*\d[^,;=]*[,;]", namespace):
            raise UsageError(f"--quota is {text!r}. Give the flag once for each, or in a variable put spaces between.")
        if namespace in quotas:
            raise UsageError(f"--quota names the namespace {namespace!r} twice. Give it one size.")
        encode_namespace(namespace)
        quotas[namespace] = parse_size(size, name=f"The --quota of {namespace!r}")
        if quotas[namespace] < MIN_QUOTA_BYTES:
            raise UsageError(
                f"The --quota of {namespace!r} is {format_size(quotas[namespace])}, and the least is "
                f"{format_size(MIN_QUOTA_BYTES)}. Write it with its unit, like 16GiB."
            )
    return quotas


def _announce(address: Address) -> None:
    print(f"tensorway node ready on {address}", flush=True)
    # systemd waits for this under Type=notify, so that a rolling restart goes on only once the node serves.
    if path := os.environ.get("NOTIFY_SOCKET"):
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.sendto(b"READY=1", socket.MSG_DONTWAIT, f"\0{path[1:]}" if path.startswith("@") else path)
        except OSError as error:
            logging.getLogger(__name__).warning("Cannot tell systemd at %s that the node serves: %s", path, error)
