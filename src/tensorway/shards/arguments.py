import numbers

from tensorway.errors import UsageError


def check_count(value: int, name: str, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is a whole number, not {type(value).__name__}.")
    if value < least:
        raise UsageError(f"{name} is {value}. Pass {least} or more.")
    return int(value)
