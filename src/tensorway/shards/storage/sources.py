"""Turns what a user passes as a source into a list of shards."""

import collections
import contextlib
import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, KeysView, Mapping, Set
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from tensorway import settings
from tensorway.errors import UsageError
from tensorway.shards.errors import ShardError
from tensorway.shards.format import index, scan
from tensorway.shards.storage.files import File, LocalFile, RemoteFile
from tensorway.shards.storage.filesystem import URL, FileSystem, is_url, retried, shown

MAX_EXPANSIONS = 1_000_000

Location = str | os.PathLike[str]
Source = Location | Iterable[Location]

_RANGE = re.compile(r"\{(-?[0-9]+)\.\.(-?[0-9]+)")
# What fsspec may put before "::": a cache, or a path inside an archive. An IPv6 address has "::" too.
_CHAIN = re.compile(r"(?:\w+::(?=\w+(?:::|://))|(?:zip|tar|libarchive)://.*?::)*(?:\w+://[^/]*\])?")
# Where Spark keeps the output of unfinished tasks, and Delta Lake its log, both as Parquet.
_WRITERS_FOLDERS = frozenset({"_temporary", "_delta_log"})
_NOT_SHARDS = (index.EXTENSION, index.COPY_EXTENSION)


def find_shards(source: Source, storage_options: Mapping[str, Any] | None = None) -> list[File]:
    """Lists keep their order; folders and globs are sorted by name."""
    systems: dict[str, FileSystem] = {}
    shards: dict[str, File] = {}
    for text in itertools.chain.from_iterable(map(_expand, _locations(source))):
        found: Iterable[File]
        if is_url(text):
            # Paths inside an archive share a file system only if they share the archive.
            if (server := text if text.count("://") > 1 else URL.findall(text)[0]) not in systems:
                systems[server] = FileSystem(text, storage_options or {})
            found = _find_remote(systems[server], text)
        else:
            found = _find_local(text.removeprefix("file://"))
        for shard in found:
            if shards.setdefault(shard.identity, shard) is not shard:
                raise UsageError(f"{shard.name} is in the source twice, so its samples would be. Name it once.")
    check_complete(shard.path for shard in shards.values() if isinstance(shard, LocalFile))
    _check_uploaded(shard for shard in shards.values() if isinstance(shard, RemoteFile) and not shard.system.is_http)
    return list(shards.values())


def incomplete_marker(prefix: str) -> str:
    """The name of a file that exists while a writer swaps one set of shards for another, which takes many steps."""
    return f".{prefix}.incomplete"


def check_complete(paths: Iterable[Path]) -> None:
    for folder, prefix in {(path.parent, path.name.rpartition("-")[0]) for path in paths}:
        if os.path.lexists(folder / incomplete_marker(prefix)):
            raise _incomplete(str(folder), prefix)


def _check_uploaded(files: Iterable[RemoteFile]) -> None:
    matches = ((re.fullmatch(r"(.*/)([^/]*)-[0-9]{6,}\.tar", file.path), file) for file in files)
    for (folder, prefix), file in {match.groups(): file for match, file in matches if match}.items():
        # Credentials may open the shards and nothing else.
        with contextlib.suppress(OSError):
            if file.system.client().exists(folder + incomplete_marker(prefix)):
                raise _incomplete(file.name.rpartition("/")[0], prefix)


def _incomplete(folder: str, prefix: str) -> ShardError:
    return ShardError(
        f"Some {prefix!r} shards in {folder} may be missing: a writer is putting them in place, or died doing so. "
        f"Wait for it, or pack them again. To read those that are there, delete {incomplete_marker(prefix)}."
    )


def _locations(source: Source) -> list[str]:
    if isinstance(source, Mapping):
        raise UsageError(
            "The source is a dict, whose values would be ignored. To mix sources by weight, use "
            "shards.Mix([(Dataset(a), 0.9), (Dataset(b), 0.1)]). To read each once, pass a list."
        )
    locations = list(source) if isinstance(source, Iterable) and not isinstance(source, str | bytes) else [source]
    if not locations:
        raise UsageError("The list of shards is empty. Pass at least one file, folder, pattern or URL.")
    for location in locations:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"A source is a path, a URL or a list of those, not {type(location).__name__}.")
    texts = [os.fspath(location) for location in locations]
    # Each process orders a set in its own way, and ranks must agree.
    return sorted(texts) if isinstance(source, Set) and not isinstance(source, KeysView) else texts


def _expand(text: str) -> list[str]:
    """Expands {000..127} and {train,val} as a shell does, unless there is a file of that very name."""
    if not text or text.startswith("pipe:"):
        raise UsageError(f"The source {shown(text)!r} cannot be read at random. Pass a path, or a URL such as s3://...")
    if os.path.lexists(text):
        return [text]
    if "::" in _CHAIN.sub("", text, count=1) and (is_url(text) or not glob.glob(text)):  # noqa: PTH207
        raise UsageError(f"The source {shown(text)} joins patterns with '::'. Pass them as a list: source.split('::').")
    too_many = UsageError(f"{shown(text)} names over {MAX_EXPANSIONS:,} shards, which is the limit. Check it.")
    # braceexpand holds each range whole.
    if any(abs(int(last) - int(first)) >= MAX_EXPANSIONS for first, last in _RANGE.findall(text)):
        raise too_many
    try:
        texts = list(itertools.islice(braceexpand(text, escape=False), MAX_EXPANSIONS + 1))
    except ValueError:
        # Its braces do not pair up, so they are part of a name.
        return [text]
    if len(texts) > MAX_EXPANSIONS:
        raise too_many
    return texts


def _find_local(text: str) -> Iterator[LocalFile]:
    path = settings.typed_path(text)
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not (matches := [match for match in matches if _may_be_shard(str(match), text)]):
        raise UsageError(f"No shard matches {text}. Check the path; tensorway shards pack makes shards of a folder.")
    for match in matches:
        if not match.is_dir():
            yield LocalFile(match)
        elif inside := _shards_among(str(child) for child in match.iterdir() if not child.is_dir()):
            yield from (LocalFile(Path(each)) for each in inside)
        else:
            raise _holds_no_shards(str(match))


def _holds_no_shards(folder: str) -> UsageError:
    return UsageError(
        f"The folder {folder} holds no .tar files, and no .jsonl or .parquet. For other files, or subfolders, "
        f"pass a glob such as '{folder}/**/*.tar' or '{folder}/**/*.parquet'. "
        "To make shards of loose files, run: tensorway shards pack"
    )


def _find_remote(system: FileSystem, url: str) -> list[RemoteFile]:
    client, name, path = system.client(), shown(url), system.path(url)
    plain = url.partition("?")[0] if system.is_http else url
    # Spark calls a folder of Parquet files NAME.parquet.
    may_be_folder = not system.is_http and not plain.lower().endswith(scan.TAR.extensions + scan.JSONL.extensions)
    wildcards = re.findall(r"[*?[]", URL.sub("", plain, count=1) if system.is_http else path)
    # As on a disk, brackets are part of a name if there is one like it.
    is_name = not system.is_http and set(wildcards) == {"["} and retried(name, lambda: client.exists(path))
    if wildcards and not is_name:
        found = list(_glob_remote(system, url))
    elif plain.endswith("/") or (may_be_folder and retried(name, lambda: client.isdir(path))):
        found = _shards_in(system, path, name)
    else:
        return [RemoteFile(system, url, path)]
    if not found:
        raise UsageError(f"No shard matches {name}. If its server lists no files, name them: .../{{000..127}}.tar")
    return [RemoteFile(system, each, path) for each, path in zip(system.urls(found, listed=url), found, strict=True)]


def _glob_remote(system: FileSystem, url: str) -> Iterator[str]:
    name, pattern = shown(url), system.path(url)
    matches = retried(name, lambda: system.client().glob(pattern, detail=True))
    for path in sorted(each for each in matches if _may_be_shard(each, pattern) and _is_in_sight(each, pattern)):
        # Some tools mark a folder with an empty object, whose name ends in a slash.
        if matches[path]["type"] != "directory" and not path.endswith("/"):
            if not _is_hidden(path):
                yield path
        # A last ** has matched the folder's files too.
        elif not pattern.rstrip("/").endswith("**"):
            if not (inside := _shards_in(system, path.rstrip("/") + "/", name)):
                raise _holds_no_shards(shown(system.urls([path], listed=url)[0]).rstrip("/"))
            yield from inside


def _shards_in(system: FileSystem, folder: str, name: str) -> list[str]:
    return _shards_among(set(retried(name, lambda: system.client().ls(folder, detail=False))))


def _shards_among(paths: Iterable[str]) -> list[str]:
    """A folder's tars. Its JSONL and Parquet count only if it has none, since beside tars they are metadata.

    So is a .json.gz beside Parquet.
    """
    shards = sorted(path for path in paths if path.lower().endswith(scan.EXTENSIONS) and not _is_hidden(path))
    if tars := [path for path in shards if path.lower().endswith(scan.TAR.extensions)]:
        return tars
    if any(path.lower().endswith(scan.PARQUET.extensions) for path in shards):
        shards = [path for path in shards if not path.lower().endswith(scan.COMPRESSED_JSON)]
    for stem, count in collections.Counter(scan.split_name(path)[0] for path in shards).items():
        if count > 1:
            raise UsageError(
                f"{shown(stem)} is there in {count} forms, so its rows would come more than once. "
                "Choose one with a glob, such as '*.parquet'."
            )
    return shards


def _may_be_shard(match: str, pattern: str) -> bool:
    """A wildcard does not lead into a writer's own folders."""
    return not match.endswith(_NOT_SHARDS) and all(
        name in pattern for name in _WRITERS_FOLDERS.intersection(match.split("/"))
    )


def _is_in_sight(match: str, pattern: str) -> bool:
    """As on a disk, only a part of the pattern that starts with a dot leads into a hidden folder."""
    dotted = [part for part in pattern.split("/") if part.startswith(".")]
    hidden = (part for part in match.split("/") if part.startswith("."))
    return all(any(fnmatch.fnmatchcase(part, each) for each in dotted) for part in hidden)


def _is_hidden(path: str) -> bool:
    return path.rpartition("/")[2].startswith(".")
