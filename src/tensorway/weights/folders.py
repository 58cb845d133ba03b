"""Publishes and fetches Hugging Face folders: safetensors files, with the configuration and tokenizer beside them."""

import contextlib
import fcntl
import itertools
import logging
import mmap
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from tensorway.errors import MissingExtraError, UsageError
from tensorway.weights.chunks import Spec
from tensorway.weights.config import CONFIG
from tensorway.weights.errors import WeightsError
from tensorway.weights.history import Snapshot
from tensorway.weights.manifest import Version

try:
    import safetensors.torch
    import torch
except ImportError:
    raise MissingExtraError("Reading and writing folders of weights", "weights") from None

from tensorway.cache.client.tensors import file_header
from tensorway.weights.publisher import Publisher
from tensorway.weights.subscriber import Subscriber
from tensorway.weights.tensors import Progress, dtype_of

_WEIGHTS = "model.safetensors"
_ADAPTER = "adapter_model.safetensors"
_ADAPTER_CONFIG = "adapter_config.json"
_INDEX = ".safetensors.index.json"
_FETCHED_WITH = "tensorway_files"
_NAMES = msgspec.json.Decoder(list[str])
_NUMBERED = re.compile(r"(.*-)\d+(-of-(\d+)\.safetensors)")
_COMPANION = re.compile(r"\.(json|jinja|model(\.v\w+)?|py|tiktoken|txt|spm|codes|bpe|tokenizer|vocab)\Z")

log = logging.getLogger("tensorway.weights")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Config(msgspec.Struct):
    transformers_weights: str | None = None


def publish_folder(publisher: Publisher, folder: Path, progress: Progress) -> Version:
    tensors: dict[str, torch.Tensor] = {}
    for path, promised in (paths := _weight_files(folder)).items():
        try:
            # This maps the file, and reads nothing yet.
            found = safetensors.torch.load_file(path)
        except (safetensors.SafetensorError, OSError) as error:
            raise WeightsError(f"{path} cannot be read as safetensors: {error}. Download or save it again.") from None
        if lacking := promised - found.keys():
            raise WeightsError(f"{path} lacks {min(lacking)}, which the index puts there. Download or save it again.")
        if twice := tensors.keys() & found.keys():
            raise UsageError(f"{folder} has {min(twice)} in two files. Remove those that are not part of the model.")
        tensors |= found
    files = {name: (folder / name).read_bytes() for name in _companions(folder)}
    if list(paths) != [folder / _ADAPTER] and files.pop(_ADAPTER_CONFIG, None) is not None:
        log.warning("Leaving out the adapter in %s. Publish it from a folder of its own.", folder)
    with contextlib.suppress(msgspec.MsgspecError):
        named = msgspec.json.decode(files.get(CONFIG, b"{}"), type=_Config).transformers_weights
        if named not in (None, _WEIGHTS):
            raise UsageError(f"The config.json in {folder} has its weights in {named}. Save it with save_pretrained.")
    return publisher._publish(tensors, files, progress)


def fetch_folder(subscriber: Subscriber, folder: Path, version: int | None, progress: Progress) -> Version:
    """The weights are one file, so that they are replaced whole. If that holds a recent version, only deltas come."""
    snapshot = subscriber._snapshot(version)
    companions = {name: content for name, content in subscriber._files(snapshot).items() if _is_companion(name)}
    # PEFT reads an adapter by no other name.
    target = folder / (_ADAPTER if _ADAPTER_CONFIG in companions else _WEIGHTS)
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Name a folder to fetch into.")
    folder.mkdir(parents=True, exist_ok=True)
    if others := [path for path in folder.iterdir() if path.name.endswith((".safetensors", _INDEX)) and path != target]:
        raise UsageError(f"{others[0]} would be loaded along with the new weights. Fetch into another folder.")
    with _replacing(target) as file:
        earlier = _fetched_with(target)
        _spare_own_files(target, earlier, companions)
        # Older releases of Transformers fail on a file that does not name its format.
        metadata = {"format": "pt", _FETCHED_WITH: msgspec.json.encode(sorted(companions)).decode()}
        loaded = _load_into_file(subscriber, snapshot, version, file, target, metadata, progress)
        for name, content in companions.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with _replacing(folder / name) as companion:
                companion.write(content)
        # An earlier version's chat template, say, would still be used.
        for name in (earlier or set()) - companions.keys():
            (folder / name).unlink(missing_ok=True)
    return loaded


def _fetched_with(weights: Path) -> set[str] | None:
    """The other files that the fetch of this one wrote. None if no fetch wrote it."""
    try:
        with safetensors.safe_open(weights, "pt") as file:
            return set(filter(_is_companion, _NAMES.decode((file.metadata() or {}).get(_FETCHED_WITH, ""))))
    except (safetensors.SafetensorError, OSError, msgspec.MsgspecError):
        return None


def _spare_own_files(target: Path, earlier: set[str] | None, companions: dict[str, bytes]) -> None:
    own = [target] if earlier is None and target.exists() else []
    for name in sorted(companions.keys() - (earlier or set())):
        path = target.parent / name
        if path.parent.is_file():
            own.append(path.parent)
        elif path.is_dir() or (path.exists() and path.read_bytes() != companions[name]):
            own.append(path)
    if own:
        raise UsageError(f"{own[0]} is in the way, and no fetch wrote it. Move it, or fetch into another folder.")


def _weight_files(folder: Path) -> dict[Path, set[str]]:
    """Each with the tensors that an index says it has."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Name one that save_pretrained or 'hf download' has filled.")
    # Transformers' order. Some folders also hold the same model under another library's names.
    if os.path.lexists(folder / _WEIGHTS):
        return {folder / _WEIGHTS: set()}
    if os.path.lexists(index := folder / f"model{_INDEX}"):
        try:
            places = msgspec.json.decode(index.read_text("utf-8-sig"), type=_Index).weight_map
        except (msgspec.MsgspecError, UnicodeDecodeError) as error:
            raise UsageError(f"{index} is not an index of weights: {error}. Download or save it again.") from None
        files: dict[Path, set[str]] = {folder / file: set() for file in sorted(set(places.values()))}
        for name, file in places.items():
            files[folder / file].add(name)
        return files
    # Beside pickled weights, such a file is something else, as a value head is.
    if not (found := sorted(folder.glob("[!.]*.safetensors"))) or any(folder.glob("pytorch_model*.bin")):
        raise UsageError(f"{folder} has no .safetensors files of its model. Save the model with save_pretrained.")
    if (adapter := folder / _ADAPTER) in found:
        base = [path for path in found if path.name.startswith(("model", "consolidated"))]
        for path in () if base else (path for path in found if path != adapter):
            log.warning("Leaving out %s, which is not part of the adapter.", path)
        found = base or [adapter]
    # The index is saved last, so a save that was cut short has none.
    for match in filter(None, (_NUMBERED.fullmatch(path.name) for path in found)):
        stem, ending, count = match.groups()
        have = sum(path.name.startswith(stem) and path.name.endswith(ending) for path in found)
        if have < int(count):
            raise WeightsError(f"{folder} has only {have} of the files {stem}*{ending}. Download or save it again.")
    return {path: set() for path in found}


def _companions(folder: Path) -> Iterator[str]:
    """Also those of a subfolder that holds nothing else, as one of chat templates or of a pooling layer does."""
    for path in _shown_in(folder):
        if path.is_dir() and os.access(path, os.R_OK | os.X_OK):
            inside = [f"{path.name}/{each.name}" for each in _shown_in(path)]
            if all(_is_companion(name) and (folder / name).is_file() for name in inside):
                yield from inside
            else:
                log.warning("Leaving out %s, which holds more than configuration.", path)
        elif _is_companion(path.name) and path.is_file():
            yield path.name
        elif _is_companion(path.name) and not path.exists():
            raise WeightsError(f"{path} is a link that leads nowhere. Download it again, or remove it.")


def _shown_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _is_companion(name: str) -> bool:
    is_inside = re.fullmatch(r"([^./][^/]*/)?[^./][^/]*", name)
    return bool(is_inside) and bool(_COMPANION.search(name)) and name.isprintable() and not name.endswith(".index.json")


def _load_into_file(
    subscriber: Subscriber,
    snapshot: Snapshot,
    version: int | None,
    file: BinaryIO,
    old: Path,
    metadata: dict[str, str],
    progress: Progress,
) -> Version:
    """The snapshot's version, or a newer one that has displaced it and has the same tensors and files."""
    # The widest first, which leaves each aligned.
    specs = sorted(snapshot.layout.specs, key=lambda spec: -spec.itemsize)
    described = {spec.name: torch.empty(spec.shape, dtype=dtype_of(spec), device="meta") for spec in specs}
    try:
        header = file_header(described, metadata=metadata)
    except TypeError as error:
        raise WeightsError(f"This version cannot be written to a folder. {error}") from None
    *starts, size = itertools.accumulate((spec.nbytes for spec in specs), initial=len(header))
    # Or a full disk would end the process with SIGBUS.
    os.posix_fallocate(file.fileno(), 0, size)
    file.write(header)
    with contextlib.suppress(FileNotFoundError), old.open("rb") as before:
        if os.fstat(before.fileno()).st_size == size and before.read(len(header)) == header:
            shutil.copyfileobj(before, file, 1 << 22)
    file.flush()
    memory = mmap.mmap(file.fileno(), size)
    tensors = {spec.name: _tensor_in(memory, start, spec) for spec, start in zip(specs, starts, strict=True)}
    loaded = subscriber._load_into(tensors, version, None, progress)
    assert loaded
    assert subscriber._loaded
    if (subscriber._loaded.layout, subscriber._loaded.files) != (snapshot.manifest.layout, snapshot.manifest.files):
        raise WeightsError(f"Another model was published as {subscriber._repository.name!r} meanwhile. Fetch it again.")
    return loaded


def _tensor_in(memory: mmap.mmap, start: int, spec: Spec) -> torch.Tensor:
    if not spec.nbytes:
        return torch.empty(spec.shape, dtype=dtype_of(spec))
    return torch.frombuffer(memory, dtype=dtype_of(spec), offset=start, count=spec.nbytes // spec.itemsize).view(
        spec.shape
    )


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    # A fixed name, so that the next fetch takes over what a killed one left.
    with os.fdopen(os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(file.fileno()), partial.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise WeightsError(f"Another fetch is writing to {path.parent}. Wait for it to end.")
        try:
            file.truncate()
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
        except BaseException:
            partial.unlink()
            raise
