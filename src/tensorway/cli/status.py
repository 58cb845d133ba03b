import contextlib
import datetime
import json
import logging
import sys
import time
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from tensorway.cache.client.admin import gather_stats, stalled_disks
from tensorway.cache.client.router import Router
from tensorway.cache.client.routing import reach
from tensorway.cli.common import AddressOption, JsonOption, counted, print_json, print_table
from tensorway.errors import UnavailableError
from tensorway.units import check_seconds, format_size

Figures = Mapping[str, Any]
_MAX_NAMESPACE_ROWS = 20


def status(
    address: AddressOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Show it again and again, with rates, until Ctrl-C.")] = False,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="The pause of --watch.")] = 2.0,
    as_json: JsonOption = False,
) -> None:
    """Show how full a node or a cluster is, and how often it hits. Exits 1 if a node or its disk does not answer.

    \b
    Examples:
      tensorway status --watch
      tensorway status --address etcd://10.0.0.1:2379/prod --json
    """
    check_seconds(interval, name="--interval")
    logging.getLogger("tensorway.cache").setLevel(logging.ERROR)  # It names each node that is down by itself.
    with contextlib.closing(reach(address, transport="tcp")) as nodes:
        if watch:
            with contextlib.suppress(KeyboardInterrupt):
                _watch(nodes, min(interval, 86400), as_json)
            return
        figures = _read(nodes)
    print_json(figures) if as_json else _show(figures, [])
    for address in (stalled := stalled_disks(figures, figures["address"])):
        print(f"error: The disk of {address} has stalled, so its values are unavailable. Check it.", file=sys.stderr)
    if stalled or any(member["error"] for member in figures.get("members", ())):
        raise typer.Exit(1)


def _read(nodes: Router) -> Figures:
    figures: dict[str, Any] = {"address": str(nodes.address), **gather_stats(nodes)}
    for each in _by_node(figures).values():
        each["clients"] -= 1  # this command
    if "members" in figures:
        figures["clients"] -= 1
    return figures


def _by_node(figures: Figures) -> dict[str, Any]:
    members = figures.get("members", [{"address": figures["address"], "stats": figures}])
    return {member["address"]: member["stats"] for member in members if member["stats"]}


def _watch(nodes: Router, interval: float, as_json: bool) -> None:
    """With --json, one line each time."""
    earlier: dict[str, Any] = {}
    while True:
        try:
            figures = _read(nodes)
        except UnavailableError as error:
            figures = {"address": str(nodes.address), "error": str(error), "members": []}
        if as_json:
            print(json.dumps(figures))
        else:
            print("\033[H\033[2J" if sys.stdout.isatty() else "\n", time.strftime("%Y-%m-%d %H:%M:%S"), sep="")
            print(figures["error"]) if "error" in figures else _show(figures, _rates(earlier, _by_node(figures)))
        sys.stdout.flush()
        earlier = _by_node(figures)
        time.sleep(interval)


def _rates(earlier: Mapping[str, Figures], now: Mapping[str, Figures]) -> list[tuple[str, str]]:
    """Node by node, since one that has restarted counts from zero."""
    pairs = [
        (earlier[name], after, seconds)
        for name, after in now.items()
        if name in earlier and (seconds := after["uptime_seconds"] - earlier[name]["uptime_seconds"]) > 0
    ]
    hits, puts, read, written = (
        sum(max(after[field] - before[field], 0) / seconds for before, after, seconds in pairs)
        for field in ("hits", "puts", "read_bytes", "written_bytes")
    )
    text = f"{hits:,.0f} hits ({format_size(read)}), {puts:,.0f} puts ({format_size(written)})"
    return [("each second", text)] if pairs else []


def _show(stats: Figures, rates: list[tuple[str, str]]) -> None:
    members = stats.get("members")
    if members is None:
        title = ("node", f"{stats['address']}, version {stats['version']}, up {_uptime(stats)}")
    else:
        revision = f", revision {stats['revision']}" if "revision" in stats else ""
        title = ("cluster", f"{stats['address']}, {len(_by_node(stats))} of {len(members)} nodes up{revision}")
    rows = [
        title,
        ("memory", _fullness(stats)),
        ("reserved", format_size(stats["reserved_bytes"])),
        *(
            [("pinned", f"{format_size(stats['pinned_bytes'])} in {counted(stats['pinned_keys'], 'key')}")]
            if stats.get("pinned_keys")
            else []
        ),
        *_disk_rows(stats),
        ("keys", f"{stats['keys']:,} of {stats['max_keys']:,}"),
        ("clients", f"{stats['clients']:,}"),
        ("gets", _hits(stats["hits"], stats["hits"] + stats["misses"])),
        ("prefixes", _hits(stats["prefix_hits"], stats["prefix_keys"])),
        ("puts", f"{stats['puts']:,}"),
        *_copy_rows(stats),
        *(
            (
                f"over {name}",
                f"{format_size(traffic['read_bytes'])} read, {format_size(traffic['written_bytes'])} written",
            )
            for name, traffic in stats["transports"].items()
        ),
        ("dropped", f"{stats['evictions']:,} evicted, {stats['expirations']:,} expired"),
        ("checksums", f"{stats['checksum_failures']:,} failed"),
        *rates,
    ]
    print_table(rows, text_columns=2)
    _show_namespaces(stats.get("namespaces", {}))
    if members:
        _show_members(members)


def _disk_rows(stats: Figures) -> list[tuple[str, str]]:
    if not (disk := stats.get("disk")):
        return []
    return [
        ("disk", f"{_fullness(disk)}, {disk['keys']:,} keys, {stats['disk_hits']:,} hits, {disk['errors']:,} errors"),
        ("spills", f"{disk['spills']:,} written, {disk['spills_dropped']:,} dropped"),
    ]


def _copy_rows(stats: Figures) -> list[tuple[str, str]]:
    copies, further, rows = stats.get("copies", {}), stats.get("further_hits", 0), []
    if further or copies.get("forwarded") or copies.get("fetched"):
        made = f"{copies['forwarded']:,} brought forward, {copies['fetched']:,} to their readers' hosts"
        rows += [("further", f"{counted(further, 'hit')} past a key's first node"), ("copies", made)]
    if copies.get("drained"):
        state = "running" if copies["draining"] else "done"
        rows.append(("drain", f"{state}, {copies['handed_off']:,} handed on, {copies['left_behind']:,} left behind"))
    return rows


def _show_namespaces(namespaces: Mapping[str, Figures]) -> None:
    if not any(name or each["quota_bytes"] for name, each in namespaces.items()):
        return
    rows: list[tuple[str, ...]] = [("NAMESPACE", "MEMORY", "QUOTA", "PINNED", "KEYS", "HITS", "MISSES", "EVICTED")]
    for name, each in sorted(namespaces.items(), key=lambda pair: -pair[1]["bytes"])[:_MAX_NAMESPACE_ROWS]:
        sizes = (format_size(each[field]) if each[field] else "-" for field in ("bytes", "quota_bytes", "pinned_bytes"))
        counts = (f"{each[field]:,}" for field in ("keys", "hits", "misses", "evictions"))
        # Names come from other programs, and must not reach the terminal as control sequences.
        rows.append((name if name and name.isprintable() else repr(name), *sizes, *counts))
    print()
    print_table(rows)
    if len(namespaces) > _MAX_NAMESPACE_ROWS:
        print(f"and {len(namespaces) - _MAX_NAMESPACE_ROWS:,} smaller ones, which --json shows")


def _show_members(members: list[Figures]) -> None:
    total = sum(member["weight"] for member in members)
    rows: list[tuple[str, ...]] = [("NODE", "VERSION", "SHARE", "UP", "MEMORY", "DISK", "KEYS", "HITS", "CLIENTS")]
    for member in members:
        stats, share = member["stats"], f"{member['weight'] / total:.1%}"
        if not stats:
            rows.append((member["address"], "-", share, "down", *"-----"))
            continue
        disk = _fullness(stats["disk"]) if "disk" in stats else "-"
        counts = (f"{stats[field]:,}" for field in ("keys", "hits", "clients"))
        share = "drained" if stats.get("copies", {}).get("drained") else share
        rows.append((member["address"], stats["version"], share, _uptime(stats), _fullness(stats), disk, *counts))
    print()
    print_table(rows, text_columns=2)
    for member in members:
        if member["error"]:
            print(f"error: {member['error']}", file=sys.stderr)


def _uptime(stats: Figures) -> str:
    return str(datetime.timedelta(seconds=int(stats["uptime_seconds"])))


def _fullness(tier: Figures) -> str:
    used, capacity = tier["used_bytes"], tier["capacity_bytes"]
    return f"{format_size(used)} of {format_size(capacity)} ({used / capacity:.0%})"


def _hits(hits: int, keys: int) -> str:
    return f"{hits:,} of {keys:,} keys hit" + (f" ({hits / keys:.1%})" if keys else "")
