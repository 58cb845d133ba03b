"""Groups a tar's members into samples."""

import posixpath
import sys
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from tensorway.shards.format import index, names, tar
from tensorway.shards.format.stream import Damage, Stream
from tensorway.shards.format.tar import BLOCK, Member

MAX_LINK_DEPTH = 40

# An offset, a size and a hash.
Field = tuple[int, int, int]


def scan(stream: Stream) -> index.Index:
    samples, headers, last_header_offset = _Samples(), xxh3_64(), 0
    for member in tar.members(stream):
        samples.add(member)
        headers.update(member.header)
        last_header_offset = member.offset - BLOCK
    return samples.build().finish(
        data_bytes=stream.position, probe_offset=last_header_offset, headers=headers.intdigest()
    )


class _Sample(NamedTuple):
    key: bytes
    key_name: str
    key_field: Field
    # A link stands in for its target until the whole archive is known.
    members: dict[str, Field | Member]


class _Samples:
    """Samples in the order of their first members, wherever the others lie."""

    def __init__(self) -> None:
        self._samples: dict[tuple[int, bytes], _Sample] = {}
        self._targets: dict[tuple[int, bytes], Field | Member] = {}

    def add(self, member: Member) -> None:
        path = names.without_leading_dots(member.name)
        entry = (member.offset, member.size, member.checksum) if member.kind == tar.FILE else member
        self._targets[member.archive, path] = entry
        if not (parts := names.split(path)):
            return
        key, suffix = parts
        if not (sample := self._samples.get((member.archive, key))):
            if member.name_offset < 0:
                name, field = names.SPLIT_KEY, (member.offset - BLOCK, BLOCK, xxh3_64_intdigest(member.header))
            else:
                offset = member.name_offset + len(member.name) - len(path)
                name, field = names.KEY, (offset, len(key), xxh3_64_intdigest(key))
            sample = self._samples[member.archive, key] = _Sample(key, name, field, {})
        if suffix in sample.members or suffix == names.KEY:
            raise Damage(member.offset - BLOCK, f"{tar.text(path)!r} comes twice in the sample {tar.text(key)!r}")
        sample.members[sys.intern(suffix)] = entry

    def build(self) -> index.Builder:
        builder = index.Builder()
        for sample in self._joined():
            suffixes, fields = sorted(sample.members), [*sample.key_field]
            for suffix in suffixes:
                entry = sample.members[suffix]
                fields += self._follow(entry) if isinstance(entry, Member) else entry
            builder.add(sample.key, (sample.key_name, *suffixes), fields)
        return builder

    def _joined(self) -> list[_Sample]:
        """In tars joined by `cat`, a key that returns with other suffixes adds to its sample. Else it is a new one."""
        samples, latest = [], dict[bytes, _Sample]()
        for sample in self._samples.values():
            if (earlier := latest.get(sample.key)) and earlier.members.keys().isdisjoint(sample.members):
                earlier.members.update(sample.members)
            else:
                samples.append(sample)
                latest[sample.key] = sample
        return samples

    def _follow(self, link: Member) -> Field:
        entry: Field | Member | None = link
        below: list[bytes] = []
        for _ in range(MAX_LINK_DEPTH):
            if not isinstance(entry, Member):
                break
            folder = posixpath.dirname(entry.name) if entry.kind == tar.SYMBOLIC_LINK else b""
            entry, below = self._nearest(link.archive, posixpath.normpath(posixpath.join(folder, entry.link, *below)))
        if entry is None or isinstance(entry, Member) or below:
            raise Damage(
                link.offset - BLOCK,
                f"{tar.text(link.name)!r} is a link to {tar.text(link.link)!r}, which is no file in the archive "
                "(tar stores the content of links with --dereference)",
            )
        return entry

    def _nearest(self, archive: int, path: bytes) -> tuple[Field | Member | None, list[bytes]]:
        """What lies at a path; or else at a folder above it, which may be a link, with the rest of the path."""
        folder, *below = path.rsplit(b"/", MAX_LINK_DEPTH)
        for kept in range(len(below), -1, -1):
            if entry := self._targets.get((archive, b"/".join([folder, *below[:kept]]))):
                return entry, below[kept:]
        return None, []
