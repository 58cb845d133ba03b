"""Options and output that several commands share."""

import importlib
import json
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

AddressOption = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="ADDRESS",
        help="HOST:PORT, a comma list, or etcd://HOST:PORT/NAME. Default: TENSORWAY_ADDRESS, then 127.0.0.1:7411.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
RoundsOption = Annotated[int, typer.Option(min=1, max=100_000, metavar="COUNT", help="Timed rounds.")]


def add_commands(app: typer.Typer, package: str, names: Sequence[str], *, wanted: Sequence[str]) -> None:
    """Adds each module's `app`, or its function of the same name. To start quickly, imports only a wanted one."""
    for name in [name for name in names if name in wanted] or names:
        module = importlib.import_module(f"{package}.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(getattr(module, name))


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def print_json_array(rows: Iterable[object]) -> None:
    """As they come, since there may be millions."""
    print("[", end="")
    for number, row in enumerate(rows):
        print("," if number else "", json.dumps(row), sep="\n  ", end="")
    print("\n]")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def print_table(rows: Sequence[Sequence[str]], *, text_columns: int = 1) -> None:
    """Aligns the first `text_columns` to the left and the rest to the right. Nothing is wrapped or cut."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(width) if number < text_columns else cell.rjust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        print("  ".join(cells).rstrip())
