from tensorway.errors import TensorwayError


class UcxError(TensorwayError):
    """UCX cannot be used in this process, or cannot do what was asked."""


class QueueFullError(TensorwayError):
    """Too many writes to one peer are unfinished. Nothing was queued."""
