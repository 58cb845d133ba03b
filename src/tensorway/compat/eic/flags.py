"""Reads the gflags file that `InitOption.flag_file` names."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tensorway import settings
from tensorway.cache.client.routing import TRANSPORTS
from tensorway.cache.messages import MAX_REPLICAS
from tensorway.errors import UsageError
from tensorway.units import MIB

MAX_FILE_BYTES = MIB
MAX_INCLUDES = 64
MAX_TIMEOUT_MS = 2**31 - 1

_TIMEOUTS = ("eic_client_rpc_timeout_in_ms", "eic_client_kv_req_timeout_in_ms")
_OURS = (
    "tensorway_namespace",
    "tensorway_transport",
    "tensorway_token_file",
    "tensorway_write_once",
    "tensorway_replicas",
)
_KNOWN = ("flagfile", *_TIMEOUTS, *_OURS)
_TRUE, _FALSE = ("", "true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")

# Editors and web pages turn "--" into a long dash, and straight quotes into curly ones.
_LINE = re.compile(r"[-\u2013\u2014]*(?P<name>\w[\w.-]*)(?:\s*=|(?=\s)|$)(?P<value>.*)")
_QUOTED = re.compile(r"""\s*(?:"(.*?)"|'(.*?)'|\u201c(.*?)\u201d|\u2018(.*?)\u2019)\s*(?:#.*)?""")
_COMMENT = re.compile(r"\s#.*")
_SECOND_FLAG = re.compile(r"\s--([\w-]+)")


@dataclass(frozen=True, kw_only=True)
class Flags:
    timeout_seconds: float = 2.0
    namespace: str = ""
    transport: str = "auto"
    token_file: Path | None = None
    write_once: bool = False
    replicas: int = 1
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Flag:
    name: str
    value: str
    file: Path
    line: int

    def explain(self, problem: str) -> str:
        return f"{self.file}, line {self.line}: --{self.name} {problem}"

    def locate(self, name: str) -> Path:
        """gflags resolves against the working directory; people expect the file's own folder to work too."""
        path = settings.typed_path(name)
        return path if os.path.lexists(path) else self.file.parent / path


def read_flags(path: str | os.PathLike[str] | None) -> Flags:
    """Returns the settings in a file and those that it includes. The last value of a flag wins."""
    if not path:
        return Flags()
    last = {flag.name: flag for flag in _read(settings.typed_path(os.fspath(path)), (), itertools.count(1))}
    timeouts = [_seconds(last[name]) for name in _TIMEOUTS if name in last]
    namespace, transport, token, _, replicas = (
        last[name] if name in last and last[name].value else None for name in _OURS
    )
    write_once = "tensorway_write_once" in last and _boolean(last["tensorway_write_once"])
    return Flags(
        timeout_seconds=min(timeouts, default=Flags.timeout_seconds),
        namespace=namespace.value if namespace else Flags.namespace,
        transport=_transport(transport) if transport else Flags.transport,
        token_file=token.locate(token.value) if token else None,
        write_once=write_once,
        replicas=_replicas(replicas, write_once) if replicas else Flags.replicas,
        warnings=tuple(
            flag.explain(f"is unknown, and ignored. Tensorway's flags are --{', --'.join(_OURS)}.")
            for name, flag in last.items()
            if name.startswith("tensorway") and name not in _OURS
        ),
    )


def _seconds(flag: _Flag) -> float:
    if not re.fullmatch(r"\+?[0-9]{1,10}", flag.value) or not 0 < int(flag.value) <= MAX_TIMEOUT_MS:
        raise UsageError(
            flag.explain(f"is {flag.value!r}. Write whole milliseconds, 1 to {MAX_TIMEOUT_MS}, such as 2000.")
        )
    return int(flag.value) / 1000


def _boolean(flag: _Flag) -> bool:
    """As gflags has it, where a flag with no value is true."""
    if (value := flag.value.lower()) not in (*_TRUE, *_FALSE):
        raise UsageError(flag.explain(f"is {flag.value!r}. Write true or false."))
    return value in _TRUE


def _replicas(flag: _Flag, write_once: bool) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,3}", flag.value) or not 1 <= int(flag.value) <= MAX_REPLICAS:
        raise UsageError(flag.explain(f"is {flag.value!r}. Write a number from 1 to {MAX_REPLICAS}."))
    if int(flag.value) > 1 and not write_once:
        raise UsageError(
            flag.explain("needs --tensorway_write_once, since a copy of a key that is overwritten goes stale.")
        )
    return int(flag.value)


def _transport(flag: _Flag) -> str:
    if flag.value.lower() not in TRANSPORTS:
        raise UsageError(flag.explain(f"is {flag.value!r}. Choose auto, shm, tcp or ucx."))
    return flag.value.lower()


def _read(path: Path, including: tuple[_Flag, ...], includes: Iterator[int]) -> Iterator[_Flag]:
    for flag in _parse(path, _load(path, including)):
        if flag.name != "flagfile":
            yield flag
            continue
        chain = (*including, flag)
        for name in filter(None, map(str.strip, flag.value.split(","))):
            nested = flag.locate(name)
            if any(os.path.realpath(nested) == os.path.realpath(link.file) for link in chain):
                raise UsageError(flag.explain(f"names {nested}, which includes itself. Remove this line."))
            if next(includes) > MAX_INCLUDES:
                raise UsageError(flag.explain(f"makes more than {MAX_INCLUDES} included files in all. Merge some."))
            yield from _read(nested, chain, includes)


def _load(path: Path, including: tuple[_Flag, ...]) -> str:
    subject = including[-1].explain(f"names {path}, which") if including else f"flag_file {path}"
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{subject} cannot be read ({error.strerror}). Correct the path.") from error
    # Bytes that do not decode are harmless in comments and in other programs' flags.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if len(data) > MAX_FILE_BYTES or "\0" in text:
        raise UsageError(f"{subject} is not a text file of up to 1 MiB. Name a file of --name=value lines.")
    return text


def _parse(path: Path, text: str) -> Iterator[_Flag]:
    # Files joined with cat have byte-order marks in the middle too.
    for number, line in enumerate(re.split(r"\r\n?|\n", text.replace("\ufeff", "")), start=1):
        match = _LINE.fullmatch(line.strip())
        if not match:
            continue
        quoted = _QUOTED.fullmatch(match["value"])
        bare = "" if quoted else _COMMENT.sub("", match["value"])
        value = "".join(quoted.groups("")) if quoted else bare.strip()
        flag = _Flag(_normalize(match["name"]), value, path, number)
        others = [_normalize(name) for name in _SECOND_FLAG.findall(bare)]
        if others and any(name in _KNOWN for name in (flag.name, *others)):
            raise UsageError(flag.explain(f"shares its line with --{others[0]}. Give each its own line."))
        if flag.name in _KNOWN and bare.lstrip().startswith(("'", '"')):
            raise UsageError(flag.explain(f"is {value}, whose quotes do not enclose it. Correct them."))
        if flag.name in _KNOWN and "\ufffd" in value:
            raise UsageError(flag.explain("has a value that is not UTF-8. Save the file as UTF-8."))
        yield flag


def _normalize(name: str) -> str:
    return name.lower().replace("-", "_")
