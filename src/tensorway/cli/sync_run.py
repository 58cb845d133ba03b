"""What `tensorway sync` does, apart from Typer: importing that takes longer than checking 20,000 files."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from tensorway.sync import agent, coordinator
from tensorway.sync.errors import printable
from tensorway.sync.locations import parse_location
from tensorway.sync.options import make_options
from tensorway.sync.protocol.messages import Heartbeat
from tensorway.sync.report import Report
from tensorway.units import format_size

_SWITCHES = ("--delete", "--atomic", "--checksum", "--dry-run", "--no-fsync", "--json")
_VALUES: dict[str, type] = {
    "--exclude": str,
    "--max-size": str,
    "--bwlimit": str,
    "--streams": int,
    "--ssh": str,
    "--remote-command": str,
    "--timeout": float,
}


def run_if_plain(arguments: Sequence[str]) -> bool:
    """Runs a well-formed command line. False leaves it to Typer, which gives the help and words each mistake."""
    if list(arguments) == ["--agent"]:
        agent.serve_standard_streams()
    elif parsed := parse(arguments):
        run(**parsed)
    else:
        return False
    return True


def parse(arguments: Sequence[str]) -> dict[str, Any] | None:
    parsed: dict[str, Any] = {"exclude": []}
    locations, words = [], iter(arguments)
    try:
        for word in words:
            flag, equals, text = word.partition("=")
            name = flag[2:].replace("-", "_")
            if not word.startswith("-"):
                locations.append(word)
            elif word in _SWITCHES:
                parsed[name] = True
            elif flag in _VALUES:
                value = _VALUES[flag](text if equals else next(words))
                parsed[name] = [*parsed[name], value] if name == "exclude" else value
            else:
                return None
    except (StopIteration, ValueError):
        return None
    return {"source": locations[0], "targets": locations[1:], **parsed} if len(locations) > 1 else None


def run(source: str, targets: Sequence[str], *, no_fsync: bool = False, json: bool = False, **given: Any) -> None:
    options = make_options(fsync=not no_fsync, progress=sys.stderr.isatty() and not given.get("dry_run"), **given)
    origin, states, progress = parse_location(source), [parse_location(target) for target in targets], Heartbeat()
    with _progress_bar(progress) if options.progress else contextlib.nullcontext():
        report = coordinator.run(origin, states, options, progress=progress)
    if json:
        from json import dumps

        print(dumps(report, indent=2))
    else:
        _print_report(report)
    coordinator.check(report)


def _print_report(report: Report) -> None:
    def show(text: str) -> str:
        return printable(os.fsencode(text))

    for name in report["vanished"]:
        print(f"warning: {show(name)} vanished before it could be sent.", file=sys.stderr)
    for name in report["skipped"]:
        print(f"warning: {show(name)} was skipped: it is no file or folder, and leads to none.", file=sys.stderr)
    for name in report["followed"]:
        print(f"warning: {show(name)} is a link out of the source, and is copied as what it leads to.", file=sys.stderr)
    for name in report["open_for_writing"]:
        print(f"warning: {show(name)} is open for writing, and may not be complete.", file=sys.stderr)
    for target in report["targets"]:
        if not target["ok"]:
            continue
        sent, deleted = target["files_sent"], target["files_deleted"]
        for verb, names, count in (("send", target["would_send"], sent), ("delete", target["would_delete"], deleted)):
            for name in names:
                print(f"{verb} {show(name)}")
            if names and count > len(names):
                print(f"... and {count - len(names):,} more to {verb}")
        files = f"{sent:,} file{'' if sent == 1 else 's'} ({format_size(target['bytes_sent'])})"
        parts = [f"would send {files}" if report["dry_run"] else f"sent {files}"]
        if target["bytes_reused"]:
            parts.append(f"reused {format_size(target['bytes_reused'])}")
        if deleted:
            parts.append(f"{'would delete' if report['dry_run'] else 'deleted'} {deleted:,}")
        parts.append(f"{target['files_unchanged']:,} unchanged")
        print(f"{show(target['target'])}: {', '.join(parts)}")


@contextlib.contextmanager
def _progress_bar(progress: Heartbeat) -> Iterator[None]:
    def draw() -> None:
        # Not before there is something to show: ssh may be asking for a password. A short sync needs no bar.
        while not finished.wait(0.25) and not (progress.done_bytes or progress.queued):
            pass
        if finished.is_set():
            return
        from rich import console
        from rich import progress as bars

        columns = (
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.DownloadColumn(binary_units=True),
            bars.TransferSpeedColumn(),
            bars.TimeRemainingColumn(),
        )
        with bars.Progress(*columns, console=console.Console(stderr=True), auto_refresh=False, transient=True) as bar:
            task = bar.add_task("", total=None)
            while True:
                state = "waiting for another sync" if progress.queued else "syncing"
                bar.update(
                    task, description=state, completed=progress.done_bytes, total=progress.total_bytes, refresh=True
                )
                if finished.wait(0.1):
                    return

    finished = threading.Event()
    thread = threading.Thread(target=draw, name="tensorway-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
