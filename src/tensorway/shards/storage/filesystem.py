"""The file systems of fsspec, and requests to them that are tried again."""

import contextlib
import re
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

import tenacity

from tensorway.errors import TensorwayError, UsageError
from tensorway.shards.errors import ShardError, describe, import_extra
from tensorway.shards.storage.processes import PerProcess

TRIES = 6
FIRST_DELAY_SECONDS = 0.3
MAX_RETRY_AFTER_SECONDS = 60
HTTP_SILENCE_SECONDS = 30

# Any chain of caches, the protocol, and the host or bucket.
URL = re.compile(r"(?:[a-z][a-z0-9+]*::)*[a-z][a-z0-9+]*://[^/]*", re.IGNORECASE)
_CACHE = re.compile(r"(?:simplecache|filecache|blockcache)::")

CHECK_ACCESS = "Check the URL, the server and your credentials."

Result = TypeVar("Result")


def is_url(text: str) -> bool:
    return bool(URL.match(text)) and not text.startswith("file://")


class FileSystem:
    """The file system of a URL."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.is_http = url.lower().startswith(("http://", "https://"))
        self._url, self._options = url, dict(options)
        self._outermost = PerProcess(self._connect)
        # fsspec's own caches give a replaced file's old bytes, and half a file while it downloads. So only their
        # folder is used, for whole copies that all workers share.
        self.copies = Path(self._outermost().storage[-1]).absolute() if _CACHE.match(url) else None

    def client(self) -> Any:
        """fsspec's object for it, in this process."""
        return self._outermost().fs if self.copies else self._outermost()

    def path(self, url: str) -> str:
        """What the client calls a URL."""
        return url if self.is_http else str(self._resolve(url)[1])

    def urls(self, paths: list[str], *, listed: str) -> list[str]:
        """Gives the paths from a listing the protocol and the host of the URL that was listed."""
        before, found, after = listed.rpartition(self.path(listed).rstrip("/") or "/")
        return [before + each + after.lstrip("/") if found else self.client().unstrip_protocol(each) for each in paths]

    def read(self, path: str, start: int, end: int) -> bytes:
        import fsspec  # type: ignore[import-untyped]

        client = self.client()
        # A file system with no ranged request of its own, such as hf://, opens a file, which would read ahead.
        opens_a_file = getattr(client.cat_file, "__func__", None) is fsspec.AbstractFileSystem.cat_file
        data: bytes = client.cat_file(path, start=start, end=end, **({"cache_type": "none"} if opens_a_file else {}))
        return data

    def move(self, path: str, target: str) -> None:
        import fsspec

        client = self.client()
        # fsspec's general way would take brackets in a name for a pattern.
        if getattr(client.mv, "__func__", None) is fsspec.AbstractFileSystem.mv:
            client.cp_file(path, target)
            client.rm_file(path)
        else:
            client.mv(path, target)

    def _connect(self) -> Any:
        client = self._resolve(self._url)[0]
        # fsspec shares a client within the process, with whatever it has listed before.
        client.invalidate_cache()
        return client

    def _resolve(self, url: str) -> Any:
        import fsspec

        options = dict(self._options)
        if self.is_http:
            aiohttp = import_extra("aiohttp", "Reading shards over HTTP", "shards")
            timeout = aiohttp.ClientTimeout(sock_connect=HTTP_SILENCE_SECONDS, sock_read=HTTP_SILENCE_SECONDS)
            options["client_kwargs"] = {"timeout": timeout, "trust_env": True, **options.get("client_kwargs", {})}
        elif re.search(r"(?:^|::)s3a?://", url):
            import_extra("s3fs", "Shards on S3", "s3")
        try:
            return fsspec.url_to_fs(url, **options)
        except (ImportError, ValueError) as error:
            raise UsageError(f"fsspec cannot open {shown(url)}: {describe(error)}") from error


def shown(text: str) -> str:
    """Without the passwords and signatures of its URLs, which would end up in logs."""
    return re.sub(r"(?i)(https?://[^\s?'\"]*)\?[^\s'\"]*", r"\1", re.sub(r"(?<=://)[^/\s]*:[^/\s]*@", "", text))


def retried(name: str, request: Callable[[], Result], *, verb: str = "read", remedy: str = CHECK_ACCESS) -> Result:
    backoff = tenacity.wait_exponential(FIRST_DELAY_SECONDS) + tenacity.wait_random(0, FIRST_DELAY_SECONDS)
    retrying = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(TRIES),
        wait=lambda state: max(backoff(state), _retry_after(state.outcome.exception() if state.outcome else None)),
        retry=tenacity.retry_if_exception(_may_pass),
        reraise=True,
    )
    try:
        return retrying(request)
    except TensorwayError:
        raise
    # Each file system has errors of its own, with no common base.
    except Exception as error:
        raise ShardError(f"Cannot {verb} {name}: {shown(describe(_cause(error)))} {remedy}") from None


def _cause(error: BaseException) -> BaseException:
    """fsspec turns any failure of an HTTP server to describe a file into FileNotFoundError."""
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _may_pass(error: BaseException) -> bool:
    cause = _cause(error)
    if not isinstance(error, Exception) or isinstance(error, TensorwayError):
        return False
    # aiohttp's errors have a status, and those of requests and httpx a response.
    status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(status, int):
        return not 400 <= status < 500 or status in (408, 429)
    is_of_network = isinstance(cause, OSError) or type(cause).__module__.startswith("aiohttp")
    return not isinstance(cause if is_of_network else error, FileNotFoundError | PermissionError | IsADirectoryError)


def _retry_after(error: BaseException | None) -> float:
    """The seconds that the server asked for, within a limit."""
    for each in (error, error and error.__cause__):
        response: Any = getattr(each, "response", each)
        headers = getattr(response, "headers", None)
        # As botocore's is.
        if isinstance(response, dict):
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
        if text := (headers or {}).get("retry-after"):
            with contextlib.suppress(ValueError):
                seconds = int(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
                return min(seconds, MAX_RETRY_AFTER_SECONDS)
    return 0
