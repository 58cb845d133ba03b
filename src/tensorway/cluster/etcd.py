"""Requests to etcd's v3 gateway through etcd3gw, with TLS, a login, and a choice of endpoints."""

import contextlib
import errno
import http.client
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tensorway import settings
from tensorway.cluster.address import EtcdAddress
from tensorway.errors import AuthenticationError, MissingExtraError, ProtocolError, UnavailableError, UsageError

try:
    import requests
    from etcd3gw.client import Etcd3Client
    from etcd3gw.exceptions import Etcd3Exception
except ImportError:
    raise MissingExtraError("An etcd:// address", "etcd") from None

Result = TypeVar("Result")
Json = dict[str, Any]

_LOGIN_FAULTS = ("auth token", "user name is empty", "authentication failed", "permission denied", "CommonName")
_TLS_REMEDY = (
    "For TLS, set TENSORWAY_ETCD_CA, and TENSORWAY_ETCD_CERT and TENSORWAY_ETCD_KEY if it wants a certificate."
)


class EtcdStoppedError(UnavailableError):
    """Each endpoint's host has said that nothing listens there."""


class Etcd:
    """For one thread at a time. Every fault is a TensorwayError."""

    def __init__(self, address: EtcdAddress, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self._user, self._password = settings.variable("ETCD_USER"), settings.variable("ETCD_PASSWORD")
        ca, cert, key = map(_file_setting, ("ETCD_CA", "ETCD_CERT", "ETCD_KEY"))
        if bool(cert) != bool(key) or bool(self._user) != bool(self._password):
            pair = "USER and TENSORWAY_ETCD_PASSWORD" if bool(cert) == bool(key) else "CERT and TENSORWAY_ETCD_KEY"
            raise UsageError(f"Only one of TENSORWAY_ETCD_{pair} is set. Set both, or neither.")
        self._clients = [
            Etcd3Client(host, port, "https" if ca or cert else "http", ca, key, cert, timeout, "/v3/")
            for host, port in address.endpoints
        ]
        self._is_interrupted = False
        self._waiting: requests.Response | None = None
        for client in self._clients:
            client.session.trust_env = False  # A proxy for the internet is no way to etcd.
            # An etcd member that is cut off from the others would otherwise keep a watch silent.
            client.session.headers["Grpc-Metadata-Hasleader"] = "true"

    def post(self, path: str, request: Json) -> Json:
        return self._attempt(lambda client: _checked(client.post(client.get_url(path), json=request)))

    def await_change(self, keys: Json, revision: int, seconds: float) -> bool:
        """False if `keys` are known to be as they were at `revision`, after `seconds`.

        etcd3gw's own watcher is of no use here, since it does not tell when its connection is lost.
        """

        def watch(client: Etcd3Client) -> bool:
            request = {"create_request": {**keys, "start_revision": revision + 1}}
            timeouts = (self._timeout, seconds)
            with client.session.post(client.get_url("/watch"), json=request, stream=True, timeout=timeouts) as stream:
                lines = filter(None, stream.iter_lines())
                first = json.loads(next(lines, b"{}")).get("result", {}) if stream.ok else {}
                if first.get("canceled") or not first.get("created") or int(first["header"]["revision"]) < revision:
                    time.sleep(0.05)  # If it is refused every time, its caller must not spin.
                    return True
                self._waiting = stream
                try:
                    if not self._is_interrupted:
                        next(lines, None)
                except requests.RequestException as error:
                    return "timed out" not in str(error)
                finally:
                    self._waiting = None
                return True

        return self._attempt(watch)

    def interrupt(self) -> None:
        """Has await_change return at once, from now on. Any thread may call this."""
        self._is_interrupted = True
        if (stream := self._waiting) is not None:
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # It has just ended.
                stream.raw.shutdown()

    def close(self) -> None:
        for client in self._clients:
            client.session.close()

    def _attempt(self, call: Callable[[Etcd3Client], Result]) -> Result:
        causes, callers_own = set(), sys.exception()
        for _ in list(self._clients):
            client = self._clients[0]
            try:
                return self._logged_in(client, call)
            except (Etcd3Exception, OSError) as error:
                causes.add(cause := _cause(error, callers_own))
                _clear_frames(error, callers_own)
            except (ValueError, LookupError, TypeError, AttributeError):
                raise ProtocolError(
                    f"{client.base_url} does not answer as etcd 3.4 or later. Check the address."
                ) from None
            if any(fault in cause for fault in _LOGIN_FAULTS):
                raise AuthenticationError(
                    f"etcd at {client.base_url} refused this process: {cause}. Set TENSORWAY_ETCD_USER and "
                    f"TENSORWAY_ETCD_PASSWORD to a user who may use the prefix /tensorway/{self._address.name}/."
                )
            self._clients.append(self._clients.pop(0))
        endpoints = ", ".join(client.base_url for client in self._clients)
        if "404 page not found" in causes:
            raise ProtocolError(
                f"The server at {endpoints} has no v3 gateway. etcd 3.4 leaves it off when it is started with "
                "--config-file: add 'enable-grpc-gateway: true' to that file. If it is not etcd, check the address."
            )
        kind = EtcdStoppedError if causes == {os.strerror(errno.ECONNREFUSED)} else UnavailableError
        raise kind(f"Cannot use etcd at {endpoints}: {cause}. See that it runs, and check the address. {_TLS_REMEDY}")

    def _logged_in(self, client: Etcd3Client, call: Callable[[Etcd3Client], Result]) -> Result:
        headers, callers_own = client.session.headers, sys.exception()
        if "Authorization" in headers:
            try:
                return call(client)
            except Etcd3Exception as error:
                # Its tokens expire, and do not outlive a restart or a change of roles.
                if "auth" not in _cause(error, callers_own):
                    raise
                del headers["Authorization"]
        if self._user:
            login = {"name": self._user, "password": self._password}
            headers["Authorization"] = client.post(client.get_url("/auth/authenticate"), json=login)["token"]
        return call(client)


def _checked(reply: Json) -> Json:
    if "error" in reply:
        raise Etcd3Exception(json.dumps(reply["error"]))
    result: Json = reply.get("result", reply)
    if "revision" not in result["header"]:
        raise ValueError
    return result


def _file_setting(name: str) -> str | None:
    path = settings.path_variable(name)
    if path and not os.access(path, os.R_OK):
        raise UsageError(f"TENSORWAY_{name} names {path}, which cannot be read. Correct the path or its mode.")
    return str(path) if path else None


def _layers(error: BaseException | None, callers_own: BaseException | None) -> Iterator[BaseException]:
    """An error and those within it, short of the one that the caller was already handling."""
    while error and error is not callers_own:
        yield error
        error = error.__cause__ or error.__context__


def _clear_frames(error: BaseException, callers_own: BaseException | None) -> None:
    """urllib3's frames hold their own errors, and that cycle would keep every caller's variables until a collection."""
    for layer in _layers(error, callers_own):
        traceback.clear_frames(layer.__traceback__)


def _cause(error: BaseException, callers_own: BaseException | None) -> str:
    """etcd's own message, or else the innermost of the many layers' errors."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(json.loads(getattr(error, "detail_text", ""))["message"])
    *_, error = _layers(error, callers_own)
    if type(error) is http.client.BadStatusLine:  # Its text is the peer's own bytes.
        return "what answers there does not speak HTTP"
    text = getattr(error, "detail_text", None) or getattr(error, "strerror", None) or str(error)
    return " ".join(str(text).split())[:200].rstrip(".")
