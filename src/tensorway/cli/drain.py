import contextlib
import math
import sys
import time
from typing import Annotated

import typer

from tensorway.cache.client.admin import gather_stats, nodes_of
from tensorway.cache.client.routing import reach
from tensorway.cache.messages import WRITE_ONCE, DrainRequest
from tensorway.cli.common import JsonOption, counted, print_json
from tensorway.errors import TensorwayError, UsageError, VersionError
from tensorway.net.address import parse_address
from tensorway.units import check_seconds

_POLL_SECONDS = 0.2


def drain(
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="The node to drain.")],
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Stop waiting after this long. The node goes on.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Have a node hand its write-once values to the other members, before it goes. Exits 1 if some are left.

    \b
    Example:
      tensorway drain --address gpu-7:7411
    """
    if "," in address or "://" in address:
        raise UsageError("--address names a whole cluster. Give the HOST:PORT of the one node to drain.")
    parse_address(address, name="--address")
    deadline = time.monotonic() + (math.inf if timeout is None else check_seconds(timeout, name="--timeout"))
    with contextlib.closing(reach(address, transport="tcp", timeout=10, alone=True)) as router:
        [node] = nodes_of(router)
        if router.scope:
            raise router.scope.refusal("a drain")
        if not node.supports(WRITE_ONCE):
            raise VersionError(f"The node at {address} is of a release that has no write-once keys. Just stop it.")
        before = gather_stats(router)["copies"]["handed_off"]
        node.ask(DrainRequest(), None)
        while (copies := (stats := gather_stats(router))["copies"])["draining"] and time.monotonic() < deadline:
            if sys.stderr.isatty():
                progress = f"{copies['handed_off'] - before:,} handed on, {stats['keys']:,} keys still here"
                print(progress, end="\033[K\r", file=sys.stderr, flush=True)
            time.sleep(_POLL_SECONDS)
    handed, left = copies["handed_off"] - before, copies["left_behind"]
    if as_json:
        print_json({"handed_off": handed, "left_behind": left, "finished": not copies["draining"]})
    else:
        print("\033[K" * sys.stdout.isatty(), f"handed on {counted(handed, 'value')}", sep="")
    if copies["draining"]:
        raise TensorwayError(f"{address} is still draining. Run this again to wait for it, or raise --timeout.")
    if left:
        cause = "no other member would take them. See that the others are up, not drained, and have room for pins"
        if "revision" not in stats:
            cause = "it knows no other node. For a static list, run 'tensorway status' with the whole list first"
        raise TensorwayError(f"{address} still has {counted(left, 'write-once value')}, since {cause}.")
