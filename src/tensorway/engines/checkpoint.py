"""Names a model or an adapter by what its files hold, so that new weights under an old name get new keys."""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from tensorway import settings
from tensorway.engines.keys import digest
from tensorway.engines.options import UnsupportedEngineError
from tensorway.units import MIB

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|gguf|tensors)")
# Not the tokenizer's files: keys are made of token ids. Not a trainer's state either.
_SETTINGS = re.compile(r"(adapter_|.*processor_)?config\.json|params\.json|.*quant.*\.json|.*\.index\.json|.*\.py")
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|training_args).*")
_LANDMARKS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "consolidated.safetensors",
    "adapter_config.json",
    "config.json",
    "params.json",
)
_THREADS = 8
_REMEMBER_FROM_BYTES = 16 * MIB
# A file system's clock may be this coarse, so a younger file can change again and keep its times.
_SETTLED_SECONDS = 2


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


class UnknownWeightsError(UnsupportedEngineError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)

    def __str__(self) -> str:
        name, cause = self.args
        return (
            f"Tensorway cannot tell which weights {name} has: {cause}. "
            'Add the option "model_id", a name that you change whenever the weights do.'
        )


def checkpoint_digest(name: str, *, revision: str | None = None, download_dir: str | None = None) -> str:
    """`name` is a folder, a file, or a repository that is already in the Hugging Face cache. Nothing is fetched."""
    files = checkpoint_files(name, revision=revision, download_dir=download_dir)
    try:
        with ThreadPoolExecutor(_THREADS, "tensorway-hash") as pool:
            return digest(dict(zip(files, pool.map(_file_digest, files.values()), strict=True)))
    except OSError as error:
        raise UnknownWeightsError(name, str(error)) from None


def checkpoint_stamp(name: str) -> str:
    """Changes whenever the digest may have, and reads no weights."""
    try:
        return digest({label: _stamp(path.stat()) for label, path in checkpoint_files(name).items()})
    except OSError as error:
        raise UnknownWeightsError(name, str(error)) from None


def checkpoint_files(name: str, *, revision: str | None = None, download_dir: str | None = None) -> dict[str, Path]:
    place = settings.typed_path(name)
    try:
        if place.is_file():
            return {"": place}
        folder = place if place.is_dir() else _snapshot(name, revision, download_dir)
        labels = {
            path.name
            for path in folder.iterdir()
            if (_WEIGHTS.fullmatch(path.name) or _SETTINGS.fullmatch(path.name))
            and not _TRAINER_STATE.fullmatch(path.name)
        }
        # An index may point into subfolders.
        for index in [label for label in labels if label.endswith(".index.json")]:
            labels.update(msgspec.json.decode((folder / index).read_bytes(), type=_Index).weight_map.values())
        files = {label: folder / label for label in sorted(labels) if (folder / label).is_file()}
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UnknownWeightsError(name, str(error)) from None
    if not any(map(_WEIGHTS.fullmatch, files)):
        raise UnknownWeightsError(name, f"{folder} has no weight files")
    return files


def _snapshot(name: str, revision: str | None, download_dir: str | None) -> Path:
    # Every engine brings this library. It refuses a name that no repository could have with a ValueError.
    with contextlib.suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        for landmark in _LANDMARKS:
            if isinstance(found := try_to_load_from_cache(name, landmark, download_dir, revision), str):
                return Path(found).parent
    raise UnknownWeightsError(name, "it is neither a local folder nor in the Hugging Face cache")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    # Unlike the modification time, the change time cannot be set back by a copy.
    return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _file_digest(path: Path) -> str:
    # The Hugging Face cache names a large file by its SHA-256. That name may in turn link to a store that all
    # repositories share, whose names are another hash.
    blob = path.readlink() if path.is_symlink() else path
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name
    path = path.resolve()
    status = path.stat()
    if status.st_size >= _REMEMBER_FROM_BYTES and time.time() - status.st_ctime > _SETTLED_SECONDS:
        # A home that cannot be written to costs only time.
        with contextlib.suppress(OSError):
            return _remembered(path, status)
    return _sha256(path)


def _remembered(path: Path, status: os.stat_result) -> str:
    folder = settings.data_dir() / "weight-digests-1"
    folder.mkdir(parents=True, exist_ok=True)
    stamp = digest(_stamp(status))
    with (folder / digest(path)).open("a+", errors="replace") as note:
        # The ranks of one engine start together, and one reading serves them all.
        fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        if known := re.fullmatch(f"{stamp} ([0-9a-f]{{64}})\n", note.read()):
            return known[1]
        found = _sha256(path)
        note.truncate(0)
        note.write(f"{stamp} {found}\n")
        return found


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
