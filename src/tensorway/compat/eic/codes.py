"""Status codes, and how a batch's overall code follows from those of its keys."""

from dataclasses import dataclass
from enum import IntEnum


class StatusCode(IntEnum):
    SUCCESS = 0
    PARTIAL_FAILED = 1
    KEY_NOT_EXIST = 2
    FAILED = 3

    # Callers print codes in their own error messages, where a bare number says nothing.
    def __str__(self) -> str:
        return f"StatusCode.{self.name}"


@dataclass(slots=True)
class Outcome:
    """One code per key, in order, whatever went wrong."""

    status_codes: list[StatusCode]


def summarize(codes: list[StatusCode], *, miss_is_success: bool = False) -> tuple[StatusCode, Outcome]:
    """`FAILED` only when every key failed: on that code, callers throw away the whole batch."""
    outcome = Outcome(codes)
    if not any(codes):
        return StatusCode.SUCCESS, outcome
    failed = codes.count(StatusCode.FAILED)
    if failed == len(codes):
        return StatusCode.FAILED, outcome
    if miss_is_success and not failed:
        return StatusCode.SUCCESS, outcome
    return StatusCode.PARTIAL_FAILED, outcome
