"""Every error that Tensorway raises on purpose. A message gives the thing, the cause and the remedy."""


class TensorwayError(Exception):
    """The base of Tensorway's errors."""


class UsageError(TensorwayError, ValueError):
    """An argument, flag or setting has a value that cannot work. Nothing was changed."""


class UnavailableError(TensorwayError, ConnectionError):
    """A node cannot be reached, or did not answer in time."""


class AuthenticationError(TensorwayError):
    """The token is missing or unreadable, or the two ends hold different ones."""


class ProtocolError(TensorwayError):
    """The other end does not speak Tensorway's protocol."""


class VersionError(TensorwayError):
    """A peer or a stored file has a version that this release does not support."""


class NodeError(TensorwayError):
    """A node cannot start: its port or state directory is taken, or its memory does not fit."""


class MissingExtraError(TensorwayError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(feature, extra)

    def __str__(self) -> str:
        feature, extra = self.args
        return f"{feature} needs the '{extra}' extra. In Tensorway's source folder, run: pip install '.[{extra}]'"
