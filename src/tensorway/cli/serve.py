import logging
from typing import Annotated

import typer

from tensorway import settings
from tensorway.errors import UsageError
from tensorway.net.address import parse_address
from tensorway.node.server import NodeOptions, run_node
from tensorway.units import parse_size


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
) -> None:
    """Run a node, until SIGTERM or Ctrl-C."""
    if state_dir == "":
        raise UsageError("--state-dir is empty. Give it a folder, or leave it out.")
    if "" in (allow_path or ()):
        raise UsageError("--allow-path is empty. Give it a folder, or leave it out.")
    options = NodeOptions(
        listen=parse_address(listen, name="--listen", any_port=True),
        memory_bytes=None if memory is None else parse_size(memory, name="--memory"),
        max_keys=max_keys,
        state_dir=settings.typed_path(state_dir) if state_dir else None,
        keep_memory=keep_memory,
        allow_paths=[settings.typed_path(folder) for folder in allow_path or ()],
        ucx=ucx,
    )
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    run_node(options, lambda address: print(f"tensorway node ready on {address}", flush=True))
