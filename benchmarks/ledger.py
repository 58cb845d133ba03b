"""Times `runs list` and `runs check` as the ledger grows, and `runs import` as its file grows."""

import argparse
import functools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tensorway.bench.figure import Figure
from tensorway.bench.timing import take_turns
from tensorway.cli.common import print_table
from tensorway.units import MIB

IDS = ["--model", "llama", "--hardware", "h100", "--software", "jax"]
ROUNDS = 7


def command(ledger: Path | str, *arguments: object) -> tuple[float, float]:
    """The seconds and peak MiB of one whole command, start-up included."""
    line = [sys.executable, "-m", "tensorway", "runs", *map(str, arguments), "--ledger", str(ledger)]
    started = time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr
        complaints = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(line)} failed: {complaints.decode()}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def registered(ledger: Path | str) -> Path | str:
    for flag, name in zip(IDS[::2], IDS[1::2], strict=True):
        command(ledger, "register", flag.removeprefix("--"), name)
    return ledger


def csv_lines(runs: int) -> Iterator[str]:
    """One series, which is the hardest case for `check`."""
    chance = random.Random(0)
    yield "timestamp,chips,step_time,mfu,commit\n"
    for number in range(runs):
        noise = chance.gauss(1, 0.005)
        yield f"{1_600_000_000 + 600 * number},8,{5 * noise:.4f},{0.4 / noise:.4f},{chance.getrandbits(160):040x}\n"


def console_lines(size: int) -> Iterator[str]:
    """Nothing but steps, which is the hardest case for memory."""
    line = "completed step: {}, seconds: 5.{:03}, TFLOP/s/device: 134.909, Tokens/s/device: 8671.794, loss: 10.879\n"
    for step in range(size // len(line.format(0, 0))):
        yield line.format(step, 600 + step % 97)


def time_import(
    ledger: Path | str, file: Path, lines: Callable[[int], Iterator[str]], size: int
) -> tuple[float, float]:
    with file.open("w") as output:
        output.writelines(lines(size))
    return command(ledger, "import", file, *IDS, "--chips", 8)


def queries(folder: Path, urls: list[str]) -> None:
    sizes = (1000, 100_000)
    ledgers = [registered(each) for each in urls or [f"{folder}/{size}.sqlite" for size in sizes]]
    rows = [["command", *(f"s with {size:,} runs" for size in sizes), "ratio"]]
    imported = [
        time_import(ledger, folder / "runs.csv", csv_lines, size) for ledger, size in zip(ledgers, sizes, strict=True)
    ]
    for name, (small, large) in zip(["import of that CSV", "its peak MiB"], zip(*imported, strict=True), strict=True):
        rows.append([name, f"{small:.2f}", f"{large:.2f}", f"{large / small:.2f}"])
    for arguments in (["list"], ["list", "--model", "llama"], ["check"]):
        timed = take_turns({each: functools.partial(command, each, *arguments) for each in ledgers}, ROUNDS)
        few, many = (Figure(arguments[0], str(each), [seconds for seconds, _ in timed[each]]) for each in ledgers)
        rows.append([" ".join(arguments), f"{few.median:.2f}", f"{many.median:.2f}", f"{many.over(few).median:.2f}"])
    print_table(rows)


def imports(folder: Path) -> None:
    ledger, file = registered(folder / "imports.sqlite"), folder / "input"
    rows = [["console log", "s", "MB/s", "peak MiB"]]
    for size in (50 * MIB, 500 * MIB):
        seconds, peak = time_import(ledger, file, console_lines, size)
        megabytes = file.stat().st_size / 1e6
        rows.append([f"{megabytes:,.0f} MB", f"{seconds:.1f}", f"{megabytes / seconds:.0f}", f"{peak:.0f}"])
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["queries", "imports"])
    parser.add_argument("--urls", nargs=2, default=[], metavar="URL", help="Two empty databases to fill, not SQLite.")
    arguments = parser.parse_args()
    os.environ.pop("TENSORWAY_BIGQUERY", None)  # These made-up runs must not reach a team's tables.
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "imports":
            queries(Path(folder), arguments.urls)
        if arguments.only != "queries":
            imports(Path(folder))


if __name__ == "__main__":
    main()
