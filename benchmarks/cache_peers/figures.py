"""What a comparison found, as a table and as a file that later runs add to."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec

from cache_peers.subjects import BOUNDS, Phase
from tensorway.bench.cache import Shape
from tensorway.cli.common import print_table


class Figure(msgspec.Struct):
    batch: str
    subject: str
    call: str
    rounds: list[float]  # the GB/s of each
    p50_microseconds: float
    p99_microseconds: float
    cpu_seconds_per_gb: float
    peak_bytes: int

    @classmethod
    def of(cls, shape: Shape, subject: str, call: str, phases: Sequence[Phase]) -> "Figure":
        speeds = [shape.size * len(phase.nanoseconds) / sum(phase.nanoseconds) for phase in phases]
        times = sorted(nanoseconds / 1000 for phase in phases for nanoseconds in phase.nanoseconds)
        p50, p99 = (times[int(share * len(times))] for share in (0.5, 0.99))
        cpu = statistics.median(phase.cpu_seconds / (shape.size * len(phase.nanoseconds) / 1e9) for phase in phases)
        return cls(str(shape), subject, call, speeds, p50, p99, cpu, max(phase.memory_bytes for phase in phases))

    @property
    def gb_per_second(self) -> float:
        return statistics.median(self.rounds)


def load(path: Path) -> list[Figure]:
    return msgspec.json.decode(path.read_bytes(), type=list[Figure]) if path.exists() else []


def save(figures: Sequence[Figure], path: Path) -> None:
    """Replaces all that the file has on their batches, so that a batch's figures are always of one run."""
    batches = {figure.batch for figure in figures}
    kept = [figure for figure in load(path) if figure.batch not in batches]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.encode([*kept, *figures]))


def lead(figure: Figure, figures: Sequence[Figure]) -> float | None:
    """Tensorway's speed over this one's, on the same kind of transport: the median of the rounds' ratios."""
    ours = "tensorway-tcp" if figure.subject.endswith("-tcp") else "tensorway-shm"
    for other in figures:
        if (other.batch, other.subject, other.call) == (figure.batch, ours, figure.call) and other is not figure:
            return statistics.median(a / b for a, b in zip(other.rounds, figure.rounds, strict=True))
    return None


def show(figures: Sequence[Figure]) -> None:
    rows = [("batch", "call", "subject", "GB/s", "range", "p50 us", "p99 us", "CPU s/GB", "peak MiB", "ours over it")]
    ahead = []
    for figure in figures:
        ratio = lead(figure, figures)
        if ratio and ratio < 1 and figure.subject not in BOUNDS:
            ahead.append(f"{figure.subject} on {figure.call}s of {figure.batch}")
        rows.append(
            (
                figure.batch,
                figure.call,
                figure.subject,
                f"{figure.gb_per_second:#.3g}",
                f"{min(figure.rounds):#.3g}-{max(figure.rounds):#.3g}",
                f"{figure.p50_microseconds:,.1f}",
                f"{figure.p99_microseconds:,.1f}",
                f"{figure.cpu_seconds_per_gb:.2f}",
                f"{figure.peak_bytes >> 20:,}",
                f"{ratio:.2f}" if ratio else "",
            )
        )
    print_table(rows, text_columns=3)
    print(f"Peers that are ahead: {'; '.join(ahead) or 'none'}.")
