"""webdataset's pipeline, with its tar reader and its decoders replaced by ours."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import webdataset  # type: ignore[import-untyped]

from tensorway.errors import UsageError
from tensorway.shards.codecs.decode import Decoders
from tensorway.shards.errors import SampleError, describe
from tensorway.shards.format import names
from tensorway.shards.storage.catalog import Catalog
from tensorway.shards.storage.files import LocalFile
from tensorway.shards.storage.reader import Reader
from tensorway.shards.storage.sources import check_complete

Sample = dict[str, Any]


def shard_paths(folder: str | os.PathLike[str], prefix: str) -> list[str]:
    """The sorted `{prefix}-*.tar`, less those of a longer prefix: `w-extra-000000.tar` is not one of `w`."""
    pattern = re.compile(rf"{re.escape(prefix)}-(?!.+-[0-9]{{6,}}\.tar$).*\.tar")
    files = Path(folder).iterdir() if Path(folder).is_dir() else ()
    if not (paths := sorted(str(path) for path in files if pattern.fullmatch(path.name))):
        raise UsageError(f"{folder} has no shards like {prefix}-000000.tar. Check dirs_tars_wds and prefix_tars_wds.")
    check_complete(map(Path, paths))
    return paths


def decoded_samples(paths: list[str], options: Mapping[str, Any]) -> Any:
    """What `webdataset.WebDataset(paths, **options).decode()` gives."""
    dataset = webdataset.WebDataset(paths, **options)
    if "handler" not in options:
        # A damaged shard stops the run here, and workers find their indexes built. A handler may choose to go on.
        Catalog().open_all([LocalFile(Path(path)) for path in paths])
    openers = webdataset.cache.StreamingOpen | webdataset.cache.FileCache
    [at] = [number for number, stage in enumerate(dataset.pipeline) if isinstance(stage, openers)]
    # The stages that open a shard and take its members out. The next one groups them.
    dataset.pipeline[at : at + 2] = [_ReadMembers(options)]
    return dataset.map(_Decode())


class _ReadMembers:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._handler: Callable[[Exception], bool] = options.get("handler", webdataset.reraise_exception)
        self._rename = options.get("rename_files")
        self._select = options.get("select_files")

    def __call__(self, shards: Iterable[Mapping[str, str] | str]) -> Iterator[Sample]:
        for shard in shards:
            try:
                yield from self._members(shard if isinstance(shard, str) else shard["url"])
            except Exception as error:
                if not self._handler(error):
                    return
            # This ends the shard's last sample.
            yield {}

    def _members(self, path: str) -> Iterator[Sample]:
        reader = Reader([Catalog().open(LocalFile(Path(path)))])
        for raw in reader.stream(reader.in_order()):
            for key, (layout, fields) in zip(reader.keys(raw), reader.split(raw), strict=True):
                for suffix, data in zip(layout[1:], fields[1:], strict=True):
                    name = self._rename(f"{key}.{suffix}") if self._rename else f"{key}.{suffix}"
                    if not self._select or self._select(name):
                        yield {"fname": name, "data": data, "__url__": path, "__local_path__": path}


class _Decode:
    def __init__(self) -> None:
        self._decoders = Decoders(True, trust_pickle=True)

    def __call__(self, sample: Sample) -> Sample:
        for suffix, data in sample.items():
            if suffix.startswith("__") or not (function := self._decoders.get(suffix)):
                continue
            try:
                sample[suffix] = function(data)
            except Exception as error:
                where = f"the sample {sample[names.KEY]!r} of {sample['__url__']}"
                raise SampleError(f"Cannot decode {suffix!r} in {where}: {describe(error)}") from error
        return sample
