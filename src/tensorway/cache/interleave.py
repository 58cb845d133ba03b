"""The short path of a cluster's call: all its parts on the caller's thread, in one native call."""

import errno
from collections.abc import Sequence

from tensorway import _native
from tensorway._native import Call, Part
from tensorway.cache.link import Link, Loan
from tensorway.units import MIB

# Beyond this a thread for each node pays for itself, since the copies then use several cores.
MAX_BYTES = 4 * MIB
MAX_PARTS = 256


def interleave(
    call: Call, batch: _native.Batch, parts: list[Part], links: Sequence[Link | None], seconds: float
) -> tuple[list[Part], list[Exception | None]]:
    """Returns the parts that are left for the usual path, and the errors of those that have failed for good."""
    if not 1 < len(parts) <= MAX_PARTS or batch.allocates or batch.total_bytes() > MAX_BYTES:
        return parts, []
    loans: list[tuple[Part, Link, Loan]] = []
    # If the call raises, no connection can be trusted.
    outcomes = [errno.EINTR] * len(parts)
    try:
        for part in parts:
            if not (link := links[part.owner]) or not (loan := link.lend(call)):
                outcomes = [-1] * len(parts)
                break
            # A local copy goes last, so that the requests travel meanwhile.
            loans.insert(len(loans) if loan.attachment.mapping else 0, (part, link, loan))
        else:
            parts = [part for part, _, _ in loans]
            outcomes = _native.call_together(call, [loan.reader for _, _, loan in loans], parts, seconds)
    finally:
        errors = [link.take_back(loan, call, code) for (_, link, loan), code in zip(loans, outcomes, strict=False)]
    errors += [None] * (len(parts) - len(errors))
    return [part for part, code, error in zip(parts, outcomes, errors, strict=True) if code and not error], [*errors]
