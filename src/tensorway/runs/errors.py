from tensorway.errors import TensorwayError, UsageError


class InvalidRowError(UsageError):
    """A field or a line holds a value that cannot be right. Nothing was stored."""


class UnknownIdError(UsageError):
    """A run names a model, hardware, software or storage that is not registered. Nothing was stored."""


class LedgerError(TensorwayError):
    """The ledger's database cannot be opened, read or written."""


class LedgerDownError(LedgerError):
    """The ledger's server cannot be reached, but may come back."""


class BigQueryError(TensorwayError):
    """BigQuery cannot be reached, or refused a request."""
