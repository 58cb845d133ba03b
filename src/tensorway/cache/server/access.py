"""Which control messages a scoped token may send. native/wire/session.cpp judges the data path's requests."""

import errno

import msgspec

from tensorway.cache.messages import (
    AdoptRequest,
    ClearRequest,
    CopyRequest,
    ListRequest,
    MemberListRequest,
    StatsRequest,
    StreamsRequest,
    TallyRequest,
    ViewRequest,
    WeightsRequest,
)
from tensorway.net.scope import Scope

# These show how the cluster is made up, or are answered within the scope.
_FOR_ANY_SCOPE = (StatsRequest, StreamsRequest, MemberListRequest, ViewRequest, AdoptRequest, WeightsRequest)
# These name a namespace.
_READS = (ListRequest, TallyRequest, CopyRequest)
_WRITES = (ClearRequest,)


def check_request(scope: Scope, request: msgspec.Struct) -> None:
    """Raises PermissionError, also for a kind of request that is not listed here."""
    if isinstance(request, _FOR_ANY_SCOPE):
        return
    is_allowed = isinstance(request, _READS) or (isinstance(request, _WRITES) and not scope.read_only)
    if not is_allowed or getattr(request, "namespace", None) not in [name.encode() for name in scope.namespaces]:
        raise PermissionError(errno.EACCES, "a request is outside its token's scope")
