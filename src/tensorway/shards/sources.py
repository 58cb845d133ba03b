"""Turns what a user passes as a source into a list of shards."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorway import settings
from tensorway.errors import UsageError
from tensorway.shards import index
from tensorway.shards.errors import ShardError
from tensorway.shards.files import File, LocalFile, RemoteFile, Store, retried, shown

MAX_EXPANSIONS = 1_000_000
EXTENSIONS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tbz", ".tar.xz", ".txz")

Location = str | os.PathLike[str]
Source = Location | Iterable[Location]

_BRACES = re.compile(r"\{(?:([0-9]{1,18})\.\.([0-9]{1,18})|([^{}]*,[^{}]*))\}")
_URL = re.compile(r"(?:[a-z][a-z0-9+]*::)*[a-z][a-z0-9+]*://[^/]*", re.IGNORECASE)


def find_shards(source: Source, storage_options: Mapping[str, Any] | None = None) -> list[File]:
    """Lists keep their order; folders and globs are sorted by name."""
    locations = list(source) if isinstance(source, Iterable) and not isinstance(source, str | bytes) else [source]
    if not locations:
        raise UsageError("The list of shards is empty. Pass at least one file, folder, pattern or URL.")
    stores: dict[str, Store] = {}
    shards: dict[str, File] = {}
    for location in locations:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"A source is a path, a URL or a list of those, not {type(location).__name__}.")
        for text in _expand(os.fspath(location)):
            found: Iterable[File]
            if (url := _URL.match(text)) and not text.startswith("file://"):
                if url[0] not in stores:
                    stores[url[0]] = Store(text, storage_options or {})
                found = _find_remote(stores[url[0]], text)
            else:
                found = _find_local(text.removeprefix("file://"))
            for shard in found:
                if shards.setdefault(shard.identity, shard) is not shard:
                    raise UsageError(f"{shard.name} is in the source twice, so its samples would be. Name it once.")
    check_complete(shard.path for shard in shards.values() if isinstance(shard, LocalFile))
    return list(shards.values())


def incomplete_marker(folder: Path, prefix: str) -> Path:
    """A file that exists while a writer swaps one set of shards for another, which takes many steps."""
    return folder / f".{prefix}.incomplete"


def check_complete(paths: Iterable[Path]) -> None:
    for folder, prefix in {(path.parent, path.name.rpartition("-")[0]) for path in paths}:
        if os.path.lexists(marker := incomplete_marker(folder, prefix)):
            raise ShardError(
                f"Some {prefix!r} shards in {folder} may be missing: a writer is putting them in place, or died doing "
                f"so. Wait for it, or pack them again. To read those that are there, delete {marker.name}."
            )


def _expand(text: str) -> Iterator[str]:
    """Expands {000..127} and {train,val} as a shell does, unless there is a file of that very name."""
    if not text or text.startswith("pipe:"):
        raise UsageError(f"The source {shown(text)!r} cannot be read at random. Pass a path, or a URL such as s3://...")
    if os.path.lexists(text):
        return iter([text])
    choices: list[list[str]] = []
    total, position = 1, 0
    for match in _BRACES.finditer(text):
        first, last, listed = match.groups()
        total *= listed.count(",") + 1 if listed else abs(int(last) - int(first)) + 1
        if total > MAX_EXPANSIONS:
            raise UsageError(f"{shown(text)} names over {MAX_EXPANSIONS:,} shards, which is the limit. Check it.")
        choices += [[text[position : match.start()]], listed.split(",") if listed else _count(first, last)]
        position = match.end()
    return ("".join(parts) + text[position:] for parts in itertools.product(*choices))


def _count(first: str, last: str) -> list[str]:
    width = max(len(first), len(last)) if any(len(end) > 1 and end[0] == "0" for end in (first, last)) else 0
    step = 1 if int(last) >= int(first) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]


def _find_local(text: str) -> Iterator[LocalFile]:
    path = settings.typed_path(text)
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    matches = [match for match in matches if not match.name.endswith((index.EXTENSION, index.COPY_EXTENSION))]
    if not matches:
        raise UsageError(f"No shard matches {text}. Check the path; tensorway shards pack makes shards of a folder.")
    for match in matches:
        if not match.is_dir():
            yield LocalFile(match)
        elif inside := sorted(child for child in match.iterdir() if _is_shard(child.name) and not child.is_dir()):
            yield from map(LocalFile, inside)
        else:
            raise UsageError(
                f"The folder {match} holds no .tar files. For those in its subfolders, pass '{match}/**/*.tar'. "
                "To make shards of loose files, run: tensorway shards pack"
            )


def _find_remote(store: Store, url: str) -> list[RemoteFile]:
    system, name = store.system, shown(url)
    path = url.partition("?")[0] if store.is_http else url
    if re.search(r"[*?[]", _URL.sub("", path, count=1)):
        found = [each for each in retried(name, lambda: system.glob(url)) if not each.endswith(index.EXTENSION)]
    elif path.endswith("/") or not (store.is_http or _is_shard(path) or not retried(name, lambda: system.isdir(url))):
        found = [each for each in retried(name, lambda: system.ls(url, detail=False)) if _is_shard(each)]
    else:
        return [RemoteFile(store, url)]
    if not found:
        raise UsageError(f"No shard matches {name}. If its server lists no files, name them: .../{{000..127}}.tar")
    # A listing gives paths without the protocol and the host, which this puts back.
    root = system._strip_protocol(url)
    stem = url.rstrip("/").removesuffix(root.rstrip("/"))
    return [RemoteFile(store, stem + each) for each in sorted(set(found))]


def _is_shard(path: str) -> bool:
    name = path.rpartition("/")[2]
    return name.lower().endswith(EXTENSIONS) and not name.startswith(".")
