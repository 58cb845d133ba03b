"""What a comparison found, as a table and as a file that later runs add to."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec

from cache_peers.subjects import BOUNDS, Phase
from tensorway.bench.cache import SPEED_COLUMNS, Shape, cells, speed
from tensorway.bench.figure import Figure
from tensorway.cli.common import print_table


def of_phases(shape: Shape, subject: str, operation: str, phases: Sequence[Phase]) -> Figure:
    figure = speed(shape, subject, operation, [phase.nanoseconds for phase in phases])
    cpu = statistics.median(phase.cpu_seconds / (shape.size * len(phase.nanoseconds) / 1e9) for phase in phases)
    figure.details.update(cpu_seconds_per_gb=cpu, peak_bytes=max(phase.memory_bytes for phase in phases))
    return figure


def load(path: Path) -> list[Figure]:
    return msgspec.json.decode(path.read_bytes(), type=list[Figure]) if path.exists() else []


def save(figures: Sequence[Figure], path: Path) -> None:
    """Replaces all that the file has on their batches, so that a batch's figures are always of one run."""
    batches = {figure.case for figure in figures}
    kept = [figure for figure in load(path) if figure.case not in batches]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.encode([*kept, *figures]))


def lead(figure: Figure, figures: Sequence[Figure]) -> float | None:
    """Tensorway's speed over this one's, on the same kind of transport: the median of the rounds' ratios."""
    ours = "tensorway-tcp" if figure.subject.endswith("-tcp") else "tensorway-shm"
    for other in figures:
        if (other.case, other.subject, other.operation) == (
            figure.case,
            ours,
            figure.operation,
        ) and other is not figure:
            return other.over(figure).median
    return None


def show(figures: Sequence[Figure]) -> None:
    rows: list[Sequence[str]] = [("batch", "call", "subject", *SPEED_COLUMNS, "CPU s/GB", "peak MiB", "ours over it")]
    ahead = []
    for figure in figures:
        ratio = lead(figure, figures)
        if ratio and ratio < 1 and figure.subject not in BOUNDS:
            ahead.append(f"{figure.subject} on {figure.operation}s of {figure.case}")
        rows.append(
            (
                figure.case,
                figure.operation,
                figure.subject,
                *cells(figure),
                f"{figure.details['cpu_seconds_per_gb']:.2f}",
                f"{figure.details['peak_bytes'] >> 20:,}",
                f"{ratio:.2f}" if ratio else "",
            )
        )
    print_table(rows, text_columns=3)
    print(f"Peers that are ahead: {'; '.join(ahead) or 'none'}.")
