"""A cluster's keys in etcd, under /tensorway/NAME/.

`roster` is the whole membership, changed by compare-and-swap, so its history is one sequence of revisions.
`alive/ID` is held under that node's lease.
"""

import base64
from typing import NamedTuple, TypeVar

import msgspec

from tensorway.cluster.address import EtcdAddress
from tensorway.cluster.etcd import Etcd, Json
from tensorway.cluster.roster import FORMAT_VERSION, Roster
from tensorway.errors import ProtocolError, TensorwayError, VersionError

# A watch whose packets vanish is replaced after this long.
WATCH_SECONDS = 5.0
_MAX_HISTORY = 1024

Record = TypeVar("Record")


class Presence(msgspec.Struct, frozen=True):
    process: int
    address: str
    host: str


class View(NamedTuple):
    roster: Roster
    alive: dict[int, Presence]
    # etcd's own revisions: of the roster's last change, and of this view.
    changed_at: int
    seen_at: int


class _Versioned(msgspec.Struct):
    version: int


class Registry:
    """For one thread at a time. Every fault is a TensorwayError."""

    def __init__(self, address: EtcdAddress, timeout: float, *, roster_only: bool = False) -> None:
        self.address = address
        self._etcd = Etcd(address, timeout)
        self._prefix = f"/tensorway/{address.name}/"
        self._roster_key = {"key": _encode(self._prefix + "roster")}
        every_key = {"key": _encode(self._prefix), "range_end": _encode(self._prefix[:-1] + "0")}
        self._keys = self._roster_key if roster_only else every_key

    def read(self) -> View:
        return self._view(self._etcd.post("/kv/range", self._keys))

    def await_change(self, view: View, seconds: float = WATCH_SECONDS) -> bool:
        return self._etcd.await_change(self._keys, view.seen_at, seconds)

    def history(self, view: View, since: int) -> list[Roster]:
        """The rosters from the view's back to the revision `since`; none if etcd no longer has them all."""
        rosters = [view.roster]
        while view.roster.revision != since:
            if not since or view.roster.number <= 1 or len(rosters) > _MAX_HISTORY:
                return []
            try:
                view = self._view(self._etcd.post("/kv/range", {**self._roster_key, "revision": view.changed_at - 1}))
            except TensorwayError as error:
                if "compacted" in str(error):
                    return []
                raise
            rosters.append(view.roster)
        return rosters

    def replace(self, view: View, roster: Roster) -> bool:
        """False if the roster has changed since the view."""
        unchanged = {**self._roster_key, "target": "MOD", "mod_revision": view.changed_at}
        put = {**self._roster_key, "value": _encode(msgspec.json.encode(roster).decode())}
        return "succeeded" in self._etcd.post("/kv/txn", {"compare": [unchanged], "success": [{"request_put": put}]})

    def announce(self, node_id: int, presence: Presence, seconds: int) -> str:
        """Returns the lease."""
        lease = str(self._etcd.post("/lease/grant", {"TTL": seconds})["ID"])
        key, value = f"{self._prefix}alive/{node_id}", msgspec.json.encode(presence).decode()
        self._etcd.post("/kv/put", {"key": _encode(key), "value": _encode(value), "lease": lease})
        return lease

    def renew(self, lease: str) -> None:
        self._etcd.post("/lease/keepalive", {"ID": lease})

    def revoke(self, lease: str) -> None:
        self._etcd.post("/lease/revoke", {"ID": lease})

    def interrupt(self) -> None:
        """Has await_change return at once, from now on. Any thread may call this."""
        self._etcd.interrupt()

    def close(self) -> None:
        self._etcd.close()

    def _view(self, reply: Json) -> View:
        roster, alive, changed_at = Roster(), {}, 0
        for pair in reply.get("kvs", []):
            key, value = base64.b64decode(pair["key"]).decode(errors="replace"), base64.b64decode(pair.get("value", ""))
            kind, _, node_id = key.removeprefix(self._prefix).partition("/")
            if kind == "roster":
                if (version := self._decode(key, value, _Versioned).version) != FORMAT_VERSION:
                    raise VersionError(
                        f"The cluster {self.address} has a roster of version {version}, and this release reads version "
                        f"{FORMAT_VERSION}. Install the release that its nodes run."
                    )
                roster, changed_at = self._decode(key, value, Roster), int(pair["mod_revision"])
            elif kind == "alive" and node_id.isascii() and node_id.isdigit():
                alive[int(node_id)] = self._decode(key, value, Presence)
        return View(roster, alive, changed_at, int(reply["header"]["revision"]))

    def _decode(self, key: str, value: bytes, kind: type[Record]) -> Record:
        try:
            return msgspec.json.decode(value, type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise ProtocolError(
                f"The key {key!r} in etcd is not Tensorway's ({error}). Delete it, or give the cluster another name."
            ) from None


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
