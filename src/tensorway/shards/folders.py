"""The samples in a folder of loose files, grouped by name as they would be in a tar."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorway.errors import UsageError
from tensorway.shards.codecs.encode import Stored
from tensorway.shards.format import index, names, scan, tar


@dataclass
class Listing:
    root: Path
    # The files' paths under the root, by key and then suffix.
    samples: dict[str, dict[str, str]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)

    def read(self) -> Iterator[dict[str, Any]]:
        """Yields each sample's files as they are. Nothing is decoded, so no pickle runs."""
        for key in sorted(self.samples):
            files = self.samples[key]
            yield {
                names.KEY: key,
                **{suffix: Stored((self.root / path).read_bytes()) for suffix, path in files.items()},
            }


def list_folder(root: Path, *, output: Path) -> Listing:
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder. Pass the folder that holds files like 0001.jpg and 0001.cls.")
    if output.resolve() == root.resolve():
        raise UsageError(f"The shards cannot go into {root} itself, or they would be packed next time. Name another.")
    listing = Listing(root)
    for path in _walk(root, "", output.resolve(), (root.resolve(),)):
        if not (parts := names.split(os.fsencode(path))) or parts[1].startswith("__"):
            listing.ignored.append(path)
            continue
        if not (root / path).is_file():
            raise UsageError(f"{str(root / path)!r} is a broken link or a special file. Mend or remove it.")
        files = listing.samples.setdefault(tar.text(parts[0]), {})
        if (other := files.setdefault(parts[1], path)) != path:
            raise UsageError(f"{other!r} and {path!r} are one member, as a suffix's case is ignored. Rename one.")
    paths = (path for files in listing.samples.values() for path in files.values())
    if all(path.endswith((*scan.TAR.extensions, index.EXTENSION)) for path in paths):
        raise UsageError(
            f"{root} holds no files to pack. They are named KEY.SUFFIX, like 0001.jpg; tars are read as they are."
        )
    return listing


def _walk(root: Path, inside: str, output: Path, ancestors: tuple[Path, ...]) -> Iterator[str]:
    with os.scandir(root / inside) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        path = inside + entry.name
        if not entry.is_dir():
            yield path
        elif (real := Path(entry.path).resolve()) in ancestors:
            raise UsageError(f"{entry.path!r} is a link to a folder that holds it. Remove it.")
        # Hidden folders hold such things as .git and .ipynb_checkpoints.
        elif real != output and not entry.name.startswith("."):
            yield from _walk(root, f"{path}/", output, (*ancestors, real))
