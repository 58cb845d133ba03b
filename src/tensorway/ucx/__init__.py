"""One-sided writes between processes and hosts, on UCX. It needs a trusted fabric: see docs/ucx.md."""

from tensorway.ucx.errors import QueueFullError, UcxError
from tensorway.ucx.pool import Region, WorkerPool

__all__ = ["QueueFullError", "Region", "UcxError", "WorkerPool"]
