"""A cache's address: one node, a list of nodes, or a cluster's name in etcd."""

import ipaddress
import re
from typing import NamedTuple

from tensorway.errors import UsageError
from tensorway.net.address import Address, parse_address

MAX_MEMBERS = 4096
_SCHEME = "etcd://"
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,127}", re.ASCII)


class EtcdAddress(NamedTuple):
    endpoints: tuple[Address, ...]
    name: str

    def __str__(self) -> str:
        return f"{_SCHEME}{','.join(map(str, self.endpoints))}/{self.name}"


def parse_cache_address(text: str) -> list[Address] | EtcdAddress:
    if not isinstance(text, str):
        raise TypeError(f"The address is a str like '127.0.0.1:7411', not {type(text).__name__}.")
    return parse_etcd_address(text) if text.strip().lower().startswith(_SCHEME) else _parse_list(text, "The address")


def parse_etcd_address(text: str, *, name: str = "The address") -> EtcdAddress:
    if "@" in text:
        raise UsageError(f"{name} holds a login. Put that in TENSORWAY_ETCD_USER and TENSORWAY_ETCD_PASSWORD.")
    text = text.strip()
    endpoints, _, cluster = text[len(_SCHEME) :].removesuffix("/").partition("/")
    if not text.lower().startswith(_SCHEME) or not _NAME.fullmatch(cluster):
        raise UsageError(
            f"{name} is {text[:300]!r}. Write it as etcd://HOST:PORT/NAME, with a NAME of up to 128 letters, digits, "
            "dots, dashes and underscores."
        )
    return EtcdAddress(tuple(_parse_list(endpoints, "etcd's address")), cluster)


def is_loopback(address: str) -> bool:
    """Of HOST:PORT. Names are not looked up."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _parse_list(text: str, name: str) -> list[Address]:
    parts = [part for part in text.split(",") if part.strip()] or [text]
    if len(parts) > MAX_MEMBERS:
        raise UsageError(f"{name} lists {len(parts):,} nodes, and the limit is {MAX_MEMBERS:,}. Split the cluster.")
    addresses = (parse_address(part, name=name) for part in parts)
    # An interface's name, after the percent sign, has a case.
    return list(
        dict.fromkeys(each if "%" in each.host else each._replace(host=each.host.lower()) for each in addresses)
    )
