"""The short path of a call to several nodes: all its parts on the caller's thread, in one native call."""

import errno
from collections.abc import Sequence

from tensorway import _native
from tensorway._native import Call, Part
from tensorway.cache.client.node_client import Checkout, NodeClient
from tensorway.units import MIB

# Beyond this a thread for each node pays for itself, since the copies then use several cores.
MAX_BYTES = 4 * MIB


def scatter(
    call: Call, parts: list[Part], nodes: Sequence[NodeClient | None], seconds: float
) -> tuple[list[Part], dict[int, Exception]]:
    """Returns the parts that are left for threads, and by member the errors of those that have failed for good."""
    taken: list[tuple[Part, NodeClient, Checkout]] = []
    outcomes = [-1] * len(parts)
    try:
        for part in parts:
            if not (node := nodes[part.member]) or not (checkout := node.check_out(call)):
                return parts, {}
            # A local copy goes last, so that the requests travel meanwhile.
            taken.insert(len(taken) if checkout.pool.mapping else 0, (part, node, checkout))
        parts = [part for part, _, _ in taken]
        # If the call raises, no connection can be trusted.
        outcomes = [errno.EINTR] * len(parts)
        outcomes = _native.scatter(call, [checkout.reader for _, _, checkout in taken], parts, seconds)
    finally:
        errors: dict[int, Exception] = {
            part.member: error
            for (part, node, checkout), code in zip(taken, outcomes, strict=False)
            if (error := node.check_in(checkout, call, code))
        }
    return [part for part, code in zip(parts, outcomes, strict=True) if code and part.member not in errors], errors
