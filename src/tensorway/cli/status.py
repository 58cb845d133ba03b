import datetime

from tensorway.cache.client import Cache
from tensorway.cache.link import Link
from tensorway.cli.common import AddressOption, JsonOption, print_json, print_table
from tensorway.units import format_size


def status(address: AddressOption = None, as_json: JsonOption = False) -> None:
    """Show how full a node is, and how often it hits."""
    link = Link(address, transport="tcp")
    with Cache(link, "") as cache:
        stats = cache.stats()
    stats["clients"] -= 1  # this command
    if as_json:
        print_json({"address": str(link.address), **stats})
        return

    uptime = datetime.timedelta(seconds=int(stats["uptime_seconds"]))
    used, capacity = stats["used_bytes"], stats["capacity_bytes"]
    rows = [
        ("node", f"{link.address}, version {stats['version']}, up {uptime}"),
        ("memory", f"{format_size(used)} of {format_size(capacity)} ({used / capacity:.0%})"),
        ("reserved", format_size(stats["reserved_bytes"])),
        ("keys", f"{stats['keys']:,} of {stats['max_keys']:,}"),
        ("clients", f"{stats['clients']:,}"),
        ("gets", _hits(stats["hits"], stats["hits"] + stats["misses"])),
        ("prefixes", _hits(stats["prefix_hits"], stats["prefix_keys"])),
        ("puts", f"{stats['puts']:,}"),
        *(
            (
                f"over {name}",
                f"{format_size(traffic['read_bytes'])} read, {format_size(traffic['written_bytes'])} written",
            )
            for name, traffic in stats["transports"].items()
        ),
        ("dropped", f"{stats['evictions']:,} evicted, {stats['expirations']:,} expired"),
        ("checksums", f"{stats['checksum_failures']:,} failed"),
    ]
    print_table(rows, text_columns=2)


def _hits(hits: int, keys: int) -> str:
    return f"{hits:,} of {keys:,} keys hit" + (f" ({hits / keys:.1%})" if keys else "")
