import contextlib
import dataclasses
import itertools
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorway.cli.common import JsonOption, counted, print_json, print_json_array, print_table
from tensorway.units import format_size, parse_size

if TYPE_CHECKING:
    from tensorway.shards.storage.catalog import Shard

app = typer.Typer(no_args_is_help=True, help="Pack, index, check and list shards: WebDataset tars, JSONL and Parquet.")

Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE", help="Files, folders, globs, brace patterns or fsspec URLs.")
]
IndexDirOption = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="Where indexes go. Default: beside the shards, else the user's cache folder."),
]


@app.callback()
def _clean_up_when_terminated(context: typer.Context) -> None:
    # Unwinding removes lock files and half-written shards.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    context.call_on_close(lambda: signal.signal(signal.SIGTERM, before))


def _example(arguments: str) -> str:
    """The mark keeps the line from being wrapped."""
    return f"\b\nExample:\n  tensorway shards {arguments}"


@app.command(epilog=_example("pack images/ shards/ --prefix train --max-bytes 256MiB"))
def pack(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Holds files named KEY.SUFFIX, at any depth.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="The folder or the fsspec URL for the shards.")],
    prefix: Annotated[str, typer.Option(metavar="NAME", help="Shards are named PREFIX-000000.tar.")] = "shard",
    max_bytes: Annotated[str, typer.Option(metavar="SIZE", help="The size of a shard, at most.")] = "1GiB",
    max_samples: Annotated[
        int | None, typer.Option(min=1, metavar="COUNT", help="Samples in a shard, at most.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Pack a folder's files, grouped by name, into shards. Replaces earlier shards with that prefix."""
    from tensorway.shards.folders import list_folder
    from tensorway.shards.writer import Writer

    limit = parse_size(max_bytes, name="--max-bytes")
    listing = list_folder(folder, output=Path(output))
    if listing.ignored:
        print(
            f"note: {counted(len(listing.ignored), 'file')} not in any sample, such as {listing.ignored[0]!r}",
            file=sys.stderr,
        )
    for key, files in listing.samples.items():
        if numbered := [path for suffix, path in files.items() if "." in suffix and suffix[0].isdigit()]:
            print(f"note: a key ends at the first dot, so {numbered[0]!r} is in the sample {key!r}", file=sys.stderr)
            break
    with (
        Writer(output, prefix=prefix, max_bytes=limit, max_samples=max_samples) as writer,
        _progress("packing", len(listing.samples)) as advance,
    ):
        for sample in listing.read():
            writer.write(sample)
            advance()
    samples, size = len(listing.samples), writer._written_bytes
    if as_json:
        print_json(
            {"samples": samples, "bytes": size, "shards": list(map(str, writer.paths)), "ignored": listing.ignored}
        )
    else:
        print(f"packed {counted(samples, 'sample')} into {counted(len(writer.paths), 'shard')}, {format_size(size)}")


@app.command(epilog=_example("index 'data/train-{000..127}.tar'"))
def index(
    sources: Sources,
    index_dir: IndexDirOption = None,
    force: Annotated[bool, typer.Option("--force", help="Rebuild even the indexes that look fresh.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Build the indexes that are missing or stale, so that training need not."""
    shards = _open(sources, index_dir, rebuild=force)
    built, samples = sum(shard.was_scanned for shard in shards), sum(shard.index.header.samples for shard in shards)
    if as_json:
        print_json(
            [{**_summary(shard), "index": str(shard.index.path), "built": shard.was_scanned} for shard in shards]
        )
    else:
        totals = f"{counted(len(shards), 'shard')}, {counted(samples, 'sample')}"
        print(f"{totals}: {built:,} indexed, {len(shards) - built:,} up to date")


@app.command(epilog=_example("check shards/"))
def check(sources: Sources, index_dir: IndexDirOption = None, as_json: JsonOption = False) -> None:
    """Read every byte, and compare it with the index's checksums. Exits 1 if a shard is damaged."""
    from tensorway.shards.storage.catalog import Catalog
    from tensorway.shards.storage.sources import find_shards
    from tensorway.shards.storage.verify import verify

    files, catalog, results = find_shards(sources), Catalog(index_dir), []
    with _progress("checking", len(files)) as advance:
        for file in files:
            results.append(verify(file, catalog))
            for problem in results[-1].problems:
                print(f"error: {_printable(problem)}", file=sys.stderr)
            advance()
    if bare := sum(not result.has_index and not result.problems for result in results):
        print(
            f"note: {counted(bare, 'shard')} without an index: only their structure could be checked", file=sys.stderr
        )
    damaged, samples = sum(bool(result.problems) for result in results), sum(each.samples for each in results)
    if as_json:
        print_json([dataclasses.asdict(result) for result in results])
    else:
        print(f"checked {counted(len(files), 'shard')}, {counted(samples, 'sample')}: {damaged or 'none'} damaged")
    if damaged:
        raise typer.Exit(1)


@app.command(epilog=_example("ls shards/ --samples --limit 10"))
def ls(
    sources: Sources,
    samples: Annotated[bool, typer.Option("--samples", help="List each sample instead of each shard.")] = False,
    limit: Annotated[
        int | None, typer.Option(min=0, max=sys.maxsize, metavar="COUNT", help="Stop after this many.")
    ] = None,
    index_dir: IndexDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """List shards, with their samples' counts, and suffixes or columns. Builds missing indexes."""
    shards = _open(sources, index_dir)
    if samples:
        (print_json_array if as_json else _print_samples)(itertools.islice(_samples(shards), limit))
        return
    summaries = [_summary(shard) for shard in shards]
    if as_json:
        print_json(summaries[:limit])
        return
    rows = [("SHARD", "SUFFIXES", "SAMPLES", "SIZE")]
    for each in summaries[:limit]:
        suffixes = " ".join(each["suffixes"][:8]) + " ..." * (len(each["suffixes"]) > 8)
        rows.append(
            (_printable(each["shard"]), _printable(suffixes), f"{each['samples']:,}", format_size(each["bytes"]))
        )
    total, size = (sum(each[name] for each in summaries) for name in ("samples", "bytes"))
    print_table(
        [*rows, (f"total: {counted(len(shards), 'shard')}", "", f"{total:,}", format_size(size))], text_columns=2
    )


def _open(sources: Sequence[str], index_dir: str | None, *, rebuild: bool = False) -> "list[Shard]":
    from tensorway.shards.storage.catalog import Catalog
    from tensorway.shards.storage.sources import find_shards

    files = find_shards(sources)
    with _progress("indexing", len(files)) as advance:
        return Catalog(index_dir, rebuild=rebuild).open_all(files, advance)


def _summary(shard: "Shard") -> dict[str, Any]:
    header = shard.index.header
    suffixes = sorted(shard.index.names)
    return {"shard": shard.name, "samples": header.samples, "bytes": header.file_bytes, "suffixes": suffixes}


def _samples(shards: "Sequence[Shard]") -> Iterator[dict[str, Any]]:
    from tensorway.shards.storage.reader import stems

    for shard, stem in zip(shards, stems(shards), strict=True):
        if shard.index.header.format != "tar":
            rows = range(shard.index.header.samples)
            yield from ({"shard": shard.name, "key": f"{stem}/{row}", "members": {}} for row in rows)
            continue
        layouts, (numbers, _, _, sizes, _) = shard.index.layouts, shard.index.columns()
        next_sizes = iter(sizes.tolist())
        for key, number in zip(shard.index.keys(), numbers.tolist(), strict=True):
            members = list(zip(layouts[number], next_sizes, strict=False))[1:]
            yield {"shard": shard.name, "key": key, "members": dict(members)}


def _print_samples(samples: Iterator[dict[str, Any]]) -> None:
    print("KEY\tMEMBERS\tSHARD")
    for sample in samples:
        members = ", ".join(f"{suffix} {format_size(size)}" for suffix, size in sample["members"].items())
        print(*map(_printable, (sample["key"], members, sample["shard"])), sep="\t")


@contextlib.contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[], object]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


def _printable(text: str) -> str:
    """Names come from other people's archives, and must not reach the terminal as control sequences."""
    encoding = sys.stdout.encoding or "utf-8"
    return (text if text.isprintable() else repr(text)).encode(encoding, "backslashreplace").decode(encoding)
