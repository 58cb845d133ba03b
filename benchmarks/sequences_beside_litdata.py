"""Shuffled epochs of packed tokens from Tensorway and from LitData's token loader, in turns, from a warm page cache.

All read the same documents: Tensorway as tars of one array each and as a flat file, LitData after its own conversion.
Each gives batches of 64-bit tokens. Only Tensorway gives position_ids, checks checksums, and shuffles the whole.
Then Tensorway's memory is compared with that at ten times the tokens, and its speed with that of two workers.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorway.bench.figure import Figure
from tensorway.bench.timing import take_turns
from tensorway.cli.bench.record import record_figures
from tensorway.cli.common import print_table
from tensorway.shards import Dataset, Loader, Sequences, Writer

LENGTH = 2048
EOS = 0


def documents(tokens: int) -> Iterator[Any]:
    """Lengths as on the web: a median of 600 tokens, a mean of 1,000, and a long tail."""
    random = np.random.default_rng(0)
    while tokens > 0:
        document = random.integers(1, 50_000, int(random.lognormal(np.log(600), 1)) + 1, np.uint16)
        tokens -= len(document) + 1
        yield document


def ended_documents(tokens: int) -> Iterator[Any]:
    for document in documents(tokens):
        yield np.append(document, np.uint16(EOS))


def pack(folder: Path, tokens: int) -> None:
    with Writer(folder / "tars") as out:
        for number, document in enumerate(documents(tokens)):
            out.write({"__key__": f"{number:09d}", "npy": document})
    with (folder / "flat.bin").open("wb") as file:
        file.writelines(ended_documents(tokens))
    ours(folder, "tars", 1), ours(folder, "flat", 1)


def convert(folder: Path, tokens: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(folder / "scratch")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(folder / "scratch-data")
    litdata = importlib.import_module("litdata")
    options = {"chunk_bytes": "64MB", "item_loader": litdata.TokensLoader(), "start_method": "fork", "verbose": False}
    litdata.optimize(ended_documents, [tokens], str(folder / "chunks"), num_workers=1, **options)


def ours(folder: Path, kind: str, batch_size: int, workers: int = 0) -> Iterable[torch.Tensor]:
    if kind == "flat":
        data = Sequences(folder / "flat.bin", LENGTH, eos=EOS, dtype="uint16")
    else:
        data = Sequences(Dataset(folder / "tars"), LENGTH, eos=EOS)
    return (batch["input_ids"] for batch in Loader(data, batch_size, shuffle=True, world_size=1, num_workers=workers))


def theirs(folder: Path, batch_size: int) -> Iterable[torch.Tensor]:
    litdata = importlib.import_module("litdata")
    data = litdata.StreamingDataset(str(folder / "chunks"), item_loader=litdata.TokensLoader(LENGTH), shuffle=True)
    return (batch.long() for batch in litdata.StreamingDataLoader(data, batch_size=batch_size))


def speed(read: Callable[[], Iterable[torch.Tensor]], tokens: int) -> float:
    started = time.perf_counter()
    count = sum(map(len, read()))
    seconds = time.perf_counter() - started
    if abs(count * LENGTH / tokens - 1) > 0.01:
        raise RuntimeError(f"An epoch gave {count:,} sequences of {tokens:,} tokens.")
    return count / seconds


def memory_mib(folder: Path, kind: str, batch_size: int) -> float:
    """The most that opening the data and an epoch add to this process's own memory."""

    def own() -> float:
        return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    before = own()
    return max(own() for _ in ours(folder, kind, batch_size)) - before


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100_000_000)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--record", action="store_true", help="keep the figures in the ledger")
    options = parser.parse_args()
    tokens, size = options.tokens, options.batch_size
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    print(f"litdata {importlib.import_module('litdata').__version__}", file=sys.stderr)
    # As torchrun does. Threads only slow copies of this size.
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory(prefix="tensorway-bench-") as scratch:
        whole, tenth = Path(scratch, "whole"), Path(scratch, "tenth")
        os.environ["TENSORWAY_HOME"], home = scratch, os.environ.get("TENSORWAY_HOME", "")
        apart(pack, whole, tokens), apart(pack, tenth, tokens // 10), apart(convert, whole, tokens)
        os.sync()
        memory = {kind: [apart(memory_mib, each, kind, size) for each in (tenth, whole)] for kind in ("flat", "tars")}
        readers = {
            "litdata": functools.partial(theirs, whole, size),
            "flat": functools.partial(ours, whole, "flat", size),
            "tars": functools.partial(ours, whole, "tars", size),
            "tars_two_workers": functools.partial(ours, whole, "tars", size, 2),
        }
        timed = take_turns(
            {name: functools.partial(speed, read, tokens) for name, read in readers.items()}, options.rounds
        )
        os.environ["TENSORWAY_HOME"] = home

    figures = {name: Figure("sequences", name, rounds) for name, rounds in timed.items()}
    rows = [["reader", "sequences/s (range)", "over LitData (range)", "MiB at a tenth / at all"]]
    for name, figure in figures.items():
        lead = figure.over(figures["litdata"])
        held = " / ".join(f"{mib:.1f}" for mib in memory.get(name, [])) or "-"
        rows.append(
            [name, f"{figure.median:,.0f} ({figure.range(',.0f')})", f"{lead.median:.1f} ({lead.range('.1f')})", held]
        )
    print(f"{tokens:,} tokens, in sequences of {LENGTH:,} and batches of {size}, {options.rounds} rounds:")
    print_table(rows, text_columns=1)
    if options.record:
        metrics = {f"{name}_sequences_per_second": figure.median for name, figure in figures.items()}
        record_figures("sequences-beside-litdata", metrics, {"tokens": tokens, "batch_size": size})


if __name__ == "__main__":
    main()
