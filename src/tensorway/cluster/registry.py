"""A cluster's keys in etcd, under /tensorway/NAME/.

`roster` is the whole membership, changed by compare-and-swap, so its history is one sequence of revisions.
`alive/ID` is held under that node's lease.
"""

import base64
from typing import NamedTuple, TypeVar

import msgspec

from tensorway.cluster.address import EtcdAddress
from tensorway.cluster.etcd import Etcd, Json
from tensorway.cluster.member_list import FORMAT_VERSION, MemberList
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
    member_list: MemberList
    alive: dict[int, Presence]
    # etcd's own revisions: of the member list's last change, and of this view.
    changed_at: int
    seen_at: int
    leases: dict[int, str]  # of those that are alive


class _Versioned(msgspec.Struct):
    version: int


class Registry:
    """For one thread at a time. Every fault is a TensorwayError."""

    def __init__(self, address: EtcdAddress, timeout: float, *, member_list_only: bool = False) -> None:
        self.address = address
        self._etcd = Etcd(address, timeout)
        self._prefix = f"/tensorway/{address.name}/"
        self._member_list_key = {"key": _encode(self._prefix + "roster")}
        every_key = {"key": _encode(self._prefix), "range_end": _encode(self._prefix[:-1] + "0")}
        self._keys = self._member_list_key if member_list_only else every_key

    def read(self) -> View:
        return self._view(self._etcd.post("/kv/range", self._keys))

    def await_change(self, view: View, seconds: float = WATCH_SECONDS) -> bool:
        return self._etcd.await_change(self._keys, view.seen_at, seconds)

    def history(self, view: View, since: int) -> list[MemberList]:
        """The member lists from the view's back to the revision `since`; none if etcd no longer has them all."""
        member_lists = [view.member_list]
        while view.member_list.revision != since:
            if not since or view.member_list.number <= 1 or len(member_lists) > _MAX_HISTORY:
                return []
            try:
                view = self._view(
                    self._etcd.post("/kv/range", {**self._member_list_key, "revision": view.changed_at - 1})
                )
            except TensorwayError as error:
                if "compacted" in str(error):
                    return []
                raise
            member_lists.append(view.member_list)
        return member_lists

    def replace(self, view: View, member_list: MemberList) -> bool:
        """False if the member list has changed since the view."""
        unchanged = {**self._member_list_key, "target": "MOD", "mod_revision": view.changed_at}
        put = {**self._member_list_key, "value": _encode(msgspec.json.encode(member_list).decode())}
        return "succeeded" in self._etcd.post("/kv/txn", {"compare": [unchanged], "success": [{"request_put": put}]})

    def announce(self, node_id: int, presence: Presence, seconds: int) -> str:
        """Returns the lease."""
        lease = str(self._etcd.post("/lease/grant", {"TTL": seconds})["ID"])
        key, value = f"{self._prefix}alive/{node_id}", msgspec.json.encode(presence).decode()
        self._etcd.post("/kv/put", {"key": _encode(key), "value": _encode(value), "lease": lease})
        return lease

    def renew(self, lease: str) -> bool:
        """False if it has expired."""
        return int(self._etcd.post("/lease/keepalive", {"ID": lease}).get("TTL", 0)) > 0

    def revoke(self, lease: str) -> None:
        self._etcd.post("/lease/revoke", {"ID": lease})

    def interrupt(self) -> None:
        """Has await_change return at once, from now on. Any thread may call this."""
        self._etcd.interrupt()

    def close(self) -> None:
        self._etcd.close()

    def _view(self, reply: Json) -> View:
        member_list, alive, leases, changed_at = MemberList(), {}, {}, 0
        for pair in reply.get("kvs", []):
            key, value = base64.b64decode(pair["key"]).decode(errors="replace"), base64.b64decode(pair.get("value", ""))
            kind, _, node_id = key.removeprefix(self._prefix).partition("/")
            if kind == "roster":
                if (version := self._decode(key, value, _Versioned).version) != FORMAT_VERSION:
                    raise VersionError(
                        f"The cluster {self.address} has a member list of version {version}, and this release reads "
                        f"version {FORMAT_VERSION}. Install the release that its nodes run."
                    )
                member_list, changed_at = self._decode(key, value, MemberList), int(pair["mod_revision"])
            elif kind == "alive" and node_id.isascii() and node_id.isdigit():
                alive[int(node_id)] = self._decode(key, value, Presence)
                leases[int(node_id)] = str(pair.get("lease", ""))
        return View(member_list, alive, changed_at, int(reply["header"]["revision"]), leases)

    def _decode(self, key: str, value: bytes, kind: type[Record]) -> Record:
        try:
            return msgspec.json.decode(value, type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise ProtocolError(
                f"The key {key!r} in etcd is not Tensorway's ({error}). Delete it, or give the cluster another name."
            ) from None


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
