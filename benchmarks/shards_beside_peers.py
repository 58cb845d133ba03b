"""Shuffled epochs of the same samples from Tensorway and from its peers, in turns, from a warm page cache.

Each reader has a process of its own for each kind of sample. Its first epoch is not timed: every key, label and
payload is checked, and its memory is watched. A timed epoch includes opening the dataset, and its count and labels are
checked. Tensorway and webdataset read the same tars, and LitData its own conversion, which is not timed.
Tensorway and Hugging Face datasets, which streams, read the same JSONL or Parquet.
"""

import argparse
import contextlib
import functools
import importlib
import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, default_collate
from xxhash import xxh3_64_intdigest

from tensorway.bench.figure import Figure
from tensorway.bench.shards import BATCH_SIZE, KINDS, SHARD_COUNT, SHUFFLE_BUFFER
from tensorway.bench.timing import take_turns
from tensorway.cli.bench.record import record_figures
from tensorway.cli.common import print_table
from tensorway.shards import Dataset, Loader, Writer

# Rows of about 1 KiB of text, with an id and a label. A row group is as large as FineWeb's.
ROW_KINDS = ("jsonl", "parquet")
ROW_WORDS = 170
ROW_GROUP_ROWS = 1000

Batches = Iterable[Mapping[str, Any]]


def read_tensorway(folder: Path, workers: int, *, window: str | None = None) -> Batches:
    return Loader(
        Dataset(folder / "shards"), BATCH_SIZE, shuffle=True, world_size=1, num_workers=workers, window=window
    )


def read_webdataset(folder: Path, workers: int) -> Batches:
    """Its makers shuffle the shards and a buffer, and batch in the dataset, so that workers hand over whole batches."""
    webdataset = importlib.import_module("webdataset")
    data = webdataset.WebDataset(sorted(map(str, folder.glob("shards/*.tar"))), shardshuffle=SHARD_COUNT)
    batches: Batches = data.shuffle(SHUFFLE_BUFFER).decode().batched(BATCH_SIZE)
    return webdataset.WebLoader(batches, batch_size=None, num_workers=workers) if workers else batches


def read_litdata(folder: Path, workers: int, *, take: Callable[[memoryview], Any] = bytes) -> Batches:
    """It maps local chunks, and shuffles runs of neighbours. Of its ways to decode, a chunk at once is the fastest."""
    litdata = importlib.import_module("litdata")
    data = litdata.StreamingDataset(str(folder / "chunks"), shuffle=True, batch_decode="all")
    collate = functools.partial(collate_litdata, take)
    batches: Batches = litdata.StreamingDataLoader(data, batch_size=BATCH_SIZE, num_workers=workers, collate_fn=collate)
    return batches


def collate_litdata(take: Callable[[memoryview], Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """LitData gives bytes as views of its mapping, which its own collation would take apart byte by byte."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {
        name: list(map(take, column)) if isinstance(column[0], memoryview) else default_collate(column)
        for name, column in columns.items()
    }


def read_datasets(folder: Path, workers: int, *, by_row: bool = False) -> Batches:
    """It shuffles the files and a buffer. Batches that it makes itself never leave Arrow, which is its fastest way."""
    datasets = importlib.import_module("datasets")
    # It would sleep for five seconds in each epoch of Parquet, which only a short one would notice.
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    files = sorted(map(str, [*folder.glob("shards/*.jsonl"), *folder.glob("shards/*.parquet")]))
    form = "json" if files[0].endswith(".jsonl") else "parquet"
    options = {"data_files": files, "split": "train", "streaming": True, "cache_dir": str(folder / "scratch")}
    data = datasets.load_dataset(form, **options).shuffle(seed=0, buffer_size=SHUFFLE_BUFFER)
    if by_row:
        return DataLoader(data, BATCH_SIZE, num_workers=workers)
    batches: Batches = data.iter(BATCH_SIZE)
    return DataLoader(data.batch(BATCH_SIZE), None, num_workers=workers) if workers else batches


READERS: dict[str, Callable[[Path, int], Batches]] = {
    "tensorway": read_tensorway,
    "webdataset": read_webdataset,
    "litdata": read_litdata,
    "datasets": read_datasets,
    "datasets_rows": functools.partial(read_datasets, by_row=True),
    # This never reads the payloads that it leaves as views, and cannot hand them over from a worker.
    "litdata_views": functools.partial(read_litdata, take=memoryview),
}


class Work(NamedTuple):
    folder: Path
    key: str
    suffix: str
    samples: int
    labels: int
    digest: int
    payload_bytes: int


class Epoch(NamedTuple):
    seconds: float
    cpu_seconds: float
    waits: list[float]


def samples(kind: str, count: int) -> Iterator[dict[str, Any]]:
    suffix, _, make = KINDS[kind]
    random = np.random.default_rng(0)
    return ({"__key__": f"{number:09d}", "cls": number % 1000, suffix: make(random)} for number in range(count))


def as_bytes(payload: Any) -> bytes:
    if isinstance(payload, str):
        return payload.encode()
    return payload if isinstance(payload, bytes) else np.asarray(payload).tobytes()


def digest(key: str, label: Any, payload: Any) -> int:
    return xxh3_64_intdigest(f"{key} {int(label)} ".encode() + as_bytes(payload))


def pack(folder: Path, kind: str, count: int) -> Work:
    suffix, labels, total, size = KINDS[kind][0], 0, 0, 0
    with Writer(folder / "shards", max_samples=-(-count // SHARD_COUNT)) as out:
        for sample in samples(kind, count):
            out.write(sample)
            labels, size = labels + sample["cls"], size + len(as_bytes(sample[suffix]))
            total += digest(sample["__key__"], sample["cls"], sample[suffix])
    return Work(folder, "__key__", suffix, count, labels, total, size)


def write_rows(folder: Path, kind: str, count: int) -> Work:
    random, labels, total, size = np.random.default_rng(0), 0, 0, 0
    words = ["".join(map(chr, random.integers(97, 123, random.integers(1, 10)))) for _ in range(10_000)]
    (folder / "shards").mkdir()
    for number, numbers in enumerate(np.array_split(np.arange(count), SHARD_COUNT)):
        texts = (
            " ".join(map(words.__getitem__, random.integers(len(words), size=ROW_WORDS).tolist())) for _ in numbers
        )
        rows = [
            {"id": f"{n:09d}", "cls": n % 1000, "text": text} for n, text in zip(numbers.tolist(), texts, strict=True)
        ]
        path = folder / f"shards/{number}.{kind}"
        if kind == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            table = importlib.import_module("pyarrow").Table.from_pylist(rows)
            importlib.import_module("pyarrow.parquet").write_table(table, path, row_group_size=ROW_GROUP_ROWS)
        labels, size = labels + sum(row["cls"] for row in rows), size + sum(len(row["text"]) for row in rows)
        total += sum(digest(*row.values()) for row in rows)
    Dataset(folder / "shards")
    return Work(folder, "id", "text", count, labels, total, size)


def convert(folder: Path, kind: str, count: int) -> None:
    """In chunks of the size that LitData advises. It stores arrays and tensors in its own forms, and not as pickles."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(folder / "scratch")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(folder / "scratch-data")
    options = {"chunk_bytes": "64MB", "num_workers": 1, "start_method": "fork", "verbose": False}
    importlib.import_module("litdata").optimize(_samples_of, [(kind, count)], str(folder / "chunks"), **options)


def _samples_of(which: tuple[str, int]) -> Iterator[dict[str, Any]]:
    yield from samples(*which)


def drop_from_cache(folder: Path) -> None:
    """Shuffled reads then bring the files back in single pages, which cost more to map than what a writer leaves."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memory_mib(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def check(reader: str, work: Work, workers: int) -> tuple[float, float]:
    """The most memory that the epoch added to this process: its own, and with the files that it maps."""
    own, resident = memory_mib("RssAnon"), memory_mib("VmRSS")
    peak, total = own, 0
    for batch in READERS[reader](work.folder, workers):
        peak = max(peak, memory_mib("RssAnon"))
        total += sum(map(digest, batch[work.key], batch["cls"], batch[work.suffix]))
    if total != work.digest:
        raise RuntimeError(f"{reader} gave other samples than were written.")
    return peak - own, memory_mib("VmHWM") - resident


def cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def run_epoch(reader: str, work: Work, workers: int) -> Epoch:
    cpu, times, labels = cpu_seconds(), [time.perf_counter()], []
    for batch in READERS[reader](work.folder, workers):
        labels.append(batch["cls"])
        times.append(time.perf_counter())
    epoch = Epoch(time.perf_counter() - times[0], cpu_seconds() - cpu, np.diff(times).tolist())
    if (sum(map(len, labels)), sum(int(np.sum(np.asarray(each))) for each in labels)) != (work.samples, work.labels):
        raise RuntimeError(f"{reader} gave other samples than were written.")
    return epoch


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def race(work: Work, readers: list[str], workers: int, rounds: int) -> dict[str, dict[str, float]]:
    with contextlib.ExitStack() as stack:
        pools = {reader: stack.enter_context(process()) for reader in readers}
        memory = {reader: pool.submit(check, reader, work, workers).result() for reader, pool in pools.items()}

        def run(reader: str) -> Epoch:
            return pools[reader].submit(run_epoch, reader, work, workers).result()

        turns = take_turns({reader: functools.partial(run, reader) for reader in readers}, rounds)
    speeds = {
        reader: Figure("load", reader, [work.samples / each.seconds for each in turns[reader]]) for reader in readers
    }
    figures = {}
    for reader, epochs in turns.items():
        figures[reader] = {
            **spread("samples_per_second", speeds[reader]),
            **spread("lead", speeds["tensorway"].over(speeds[reader])),
            "p99_batch_seconds": float(np.percentile([wait for epoch in epochs for wait in epoch.waits], 99)),
            "per_gb_cpu_seconds": statistics.median(epoch.cpu_seconds for epoch in epochs) * 1e9 / work.payload_bytes,
            "own_peak_mib": memory[reader][0],
            "mapped_peak_mib": memory[reader][1],
        }
    return figures


def spread(name: str, figure: Figure) -> dict[str, float]:
    return {name: figure.median, f"lowest_{name}": figure.lowest, f"highest_{name}": figure.highest}


def row(kind: str, reader: str, figures: Mapping[str, float]) -> list[str]:
    cells = (
        "{samples_per_second:,.0f} ({lowest_samples_per_second:,.0f}-{highest_samples_per_second:,.0f})",
        "{lead:.1f} ({lowest_lead:.1f}-{highest_lead:.1f})" if reader != "tensorway" else "-",
        f"{figures['p99_batch_seconds'] * 1000:.1f}",
        "{per_gb_cpu_seconds:.2f}",
        "{own_peak_mib:.0f} / {mapped_peak_mib:.0f}",
    )
    return [kind, reader, *(cell.format_map(figures) for cell in cells)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20_000, help="of 1 KiB; the other kinds have fewer")
    parser.add_argument("--kinds", nargs="+", choices=[*KINDS, *ROW_KINDS], default=[*KINDS, *ROW_KINDS])
    parser.add_argument(
        "--peers", nargs="*", choices=list(READERS)[1:], default=["webdataset", "litdata", "datasets", "datasets_rows"]
    )
    parser.add_argument("--workers", type=int, default=0, help="for each reader; their memory is not counted")
    parser.add_argument("--window", metavar="SIZE", help="for Tensorway's loader, in place of a full shuffle")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--refill", action="store_true", help="drop the files' cache, for the first epoch to fill")
    parser.add_argument("--record", action="store_true", help="keep the figures in the ledger")
    options = parser.parse_args()
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    READERS["tensorway"] = functools.partial(read_tensorway, window=options.window)
    packages = sorted({peer.partition("_")[0] for peer in options.peers})
    for package in packages:
        print(f"{package} {importlib.import_module(package).__version__}", file=sys.stderr)

    rows = [["kind", "reader", "samples/s (range)", "our lead (range)", "p99 ms", "CPU s/GB", "MiB own / mapped"]]
    metrics: dict[str, float] = {}
    for kind in options.kinds:
        has_rows = kind in ROW_KINDS
        peers = [peer for peer in options.peers if peer.startswith("datasets") == has_rows]
        count = max(int(options.samples * (1 if has_rows else KINDS[kind][1])), SHARD_COUNT)
        with tempfile.TemporaryDirectory(prefix="tensorway-bench-") as scratch:
            # Elsewhere, so that the readers inherit no freed memory that would hide theirs.
            with process() as pool:
                work = pool.submit(write_rows if has_rows else pack, Path(scratch), kind, count).result()
                if "litdata" in packages and not has_rows:
                    pool.submit(convert, Path(scratch), kind, count).result()
            os.sync()
            if options.refill:
                drop_from_cache(Path(scratch))
            for reader, figures in race(work, ["tensorway", *peers], options.workers, options.rounds).items():
                rows.append(row(kind, reader, figures))
                metrics |= {f"{reader}_{kind.lower()}_{name}": value for name, value in figures.items()}
    cache = "a page cache that shuffled reads filled" if options.refill else "the page cache that packing left"
    print(
        f"Shards: {options.samples:,} samples of 1 KiB and fewer of the others, {options.rounds} rounds, from {cache}:"
    )
    print_table(rows, text_columns=2)
    if options.record:
        shape = ("samples", "workers", "refill", *["window"] * bool(options.window))
        record_figures("shards-beside-peers", metrics, {name: getattr(options, name) for name in shape})


if __name__ == "__main__":
    main()
