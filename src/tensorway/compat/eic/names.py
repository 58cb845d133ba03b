"""Turns EIC's endpoints, instance ids and namespaces into Tensorway's addresses and namespaces."""

import re

_SCHEME = re.compile(r"^eic://", re.IGNORECASE)


def node_address(endpoint: str | None) -> str | None:
    """Returns None for an empty endpoint, which leaves the choice to the usual settings."""
    parts = (_SCHEME.sub("", part.strip()).rstrip("/").strip() for part in (endpoint or "").split(","))
    return ",".join(filter(None, parts)) or None


def as_name(value: object, *, field: str) -> str:
    """YAML gives None for a name that is left empty, and an int for one that is all digits."""
    if value is None:
        return ""
    if isinstance(value, str | int) and not isinstance(value, bool):
        return str(value)
    raise TypeError(f"{field} is {value!r}, which is not a string. In YAML, put it in quotes.")


def cache_namespace(instance_id: str, ns: str) -> str:
    """Slashes in the instance id are escaped, so that no two pairs give one namespace."""
    return f"eic/{instance_id.replace('%', '%25').replace('/', '%2F')}/{ns}"
