"""What a sync tells its caller."""

from typing import TypedDict


class TargetReport(TypedDict):
    target: str
    ok: bool
    error: str | None
    relayed_by: str | None
    files_sent: int
    files_unchanged: int
    files_deleted: int
    bytes_sent: int
    bytes_reused: int
    would_send: list[str]
    would_delete: list[str]


class Report(TypedDict):
    """`files_sent`, `bytes_sent` and `wire_bytes` count what left the source. The other counts add up the targets."""

    source: str
    ok: bool
    dry_run: bool
    seconds: float
    files_sent: int
    files_unchanged: int
    files_deleted: int
    bytes_sent: int
    bytes_reused: int
    wire_bytes: int
    vanished: list[str]
    skipped: list[str]
    followed: list[str]
    open_for_writing: list[str]
    targets: list[TargetReport]
