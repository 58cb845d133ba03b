import contextlib
import itertools
import os
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from tensorway.cache.client.admin import clear_namespace, list_entries
from tensorway.cache.client.cache import Cache, encode_namespace
from tensorway.cache.client.results import Status
from tensorway.cache.client.routing import reach
from tensorway.cache.messages import Listed
from tensorway.cli.common import AddressOption, JsonOption, counted, print_json, print_json_array
from tensorway.errors import UnavailableError, UsageError, VersionError
from tensorway.units import format_size

app = typer.Typer(no_args_is_help=True, help="List and remove keys.")

NamespaceOption = Annotated[str, typer.Option("--namespace", "-n", metavar="NAME", help="Default: the unnamed one.")]


@app.command()
def ls(
    prefix: Annotated[str, typer.Argument(metavar="PREFIX", help="Only the keys that start with this.")] = "",
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Default: every namespace.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=0, metavar="COUNT", help="Stop after this many.")] = None,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """List keys, in no particular order. One that is not plain text is shown in hex, for `rm --hex`.

    \b
    Example:
      tensorway cache ls kv1/ --limit 20
    """
    with contextlib.closing(reach(address, transport="tcp")) as nodes:
        start, space = os.fsencode(prefix), None if namespace is None else encode_namespace(namespace)
        entries = itertools.islice(
            (entry for entry in list_entries(nodes, space) if entry.key.startswith(start)),
            limit and min(limit, sys.maxsize),
        )
        print_json_array(map(_as_json, entries)) if as_json else _print_as_rows(entries)


@app.command()
def rm(
    keys: Annotated[list[str], typer.Argument(metavar="KEY", help="As `cache ls` shows them.")],
    namespace: NamespaceOption = "",
    in_hex: Annotated[bool, typer.Option("--hex", help="The keys are written in hex.")] = False,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove keys. Exits 1 if one was not there.

    \b
    Example:
      tensorway cache rm block-0 block-1 --namespace llama
    """
    try:
        names = [bytes.fromhex(key.removeprefix("hex:")) if in_hex else os.fsencode(key) for key in keys]
    except ValueError:
        raise UsageError("With --hex, each key is pairs of hex digits, like hex:00ff.") from None
    with Cache(reach(address, transport="tcp"), namespace) as cache:
        outcomes = [cache.delete(names)]
    with (
        contextlib.suppress(VersionError),  # The nodes have no such keys.
        Cache(reach(address, transport="tcp", write_once=True), namespace) as cache,
    ):
        # A node that is down may hold one that was not found.
        if not all(outcomes[0]) or any(cache.exists(names)):
            outcomes.append(cache.delete(names))
    if any(Status.UNAVAILABLE in results for results in outcomes):
        raise UnavailableError("A node stopped answering, so some keys may remain. Run the command again.")
    missing = [key for key, *statuses in zip(keys, *outcomes, strict=True) if not any(statuses)]
    _report_removed(len(keys) - len(missing), as_json, missing=missing)
    for key in missing:
        remedy = "Pass --hex too" if key.startswith("hex:") and not in_hex else "See 'tensorway cache ls'"
        print(f"error: the namespace {namespace!r} has no key {key!r}. {remedy}.", file=sys.stderr)
    if missing:
        raise typer.Exit(1)


@app.command()
def clear(
    namespace: NamespaceOption = "",
    every: Annotated[bool, typer.Option("--all", help="Clear every namespace.")] = False,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove every key of one namespace, or of all.

    \b
    Example:
      tensorway cache clear --namespace llama
    """
    if every and namespace:
        raise UsageError("--all and --namespace contradict each other. Pass one of them.")
    with contextlib.closing(reach(address, transport="tcp")) as nodes:
        _report_removed(clear_namespace(nodes, None if every else encode_namespace(namespace)), as_json)


def _report_removed(count: int, as_json: bool, **more: object) -> None:
    if as_json:
        print_json({"removed": count, **more})
    else:
        print(f"removed {counted(count, 'key')}")


def _as_text(key: bytes) -> str | None:
    try:
        return key.decode()
    except UnicodeDecodeError:
        return None


def _print_as_rows(entries: Iterable[Listed]) -> None:
    print(f"{'SIZE':>10}  {'TTL':>8}  {'PIN':<3}  {'NAMESPACE':<16}  KEY")
    for entry in entries:
        # Keys come from other programs, and must not reach the terminal as control sequences.
        key, namespace = _as_text(entry.key), entry.namespace.decode()
        if not key or not key.isprintable():
            key = f"hex:{entry.key.hex()}"
        if not namespace or not namespace.isprintable():
            namespace = repr(namespace)
        ttl = "-" if entry.ttl is None else f"{entry.ttl:.0f}s"
        print(f"{format_size(entry.size):>10}  {ttl:>8}  {'yes' if entry.pin else '-':<3}  {namespace:<16}  {key}")


def _as_json(entry: Listed) -> dict[str, object]:
    names = {"namespace": entry.namespace.decode(), "key": _as_text(entry.key), "key_hex": entry.key.hex()}
    return {**names, "size": entry.size, "ttl": entry.ttl, "write_once": entry.write_once, "pinned": bool(entry.pin)}
