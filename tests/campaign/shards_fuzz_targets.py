"""Coverage-guided fuzzing of tar headers, the shard index and pickles.

Usage: shards_fuzz_targets.py tars|indexes|pickles FOLDER [libFuzzer's options] [an input to replay]
"""

import contextlib
import gc
import gzip
import inspect
import io
import logging
import os
import pickle
import random
import resource
import struct
import sys
import tarfile
import warnings
from pathlib import Path

import atheris
import msgspec
import numpy as np
import psutil
from xxhash import xxh3_64_intdigest

from tensorway.cli import shards as commands
from tensorway.errors import TensorwayError
from tensorway.shards import Dataset, ShardError
from tensorway.shards.codecs import pickles
from tensorway.shards.format import index, names, scan, tar
from tensorway.shards.storage.catalog import Catalog
from tensorway.shards.storage.files import LocalFile
from tensorway.shards.storage.verify import verify

SHARD = Path("x.tar")
TENSORS = []


def archive(form, *members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form) as out:
        for name, content, *target in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.size = (content, *target, 0) if target else (b"0", "", len(content))
            out.addfile(info, None if target else io.BytesIO(content))
        return file.getvalue() + tar.END_MARKER


def tar_seeds():
    plain, long = [("./a.cls", b"1"), ("a.txt", b"")], ("d" * 90 + "/" + "k" * 20 + ".txt", b"22")
    links = [("d/a.txt", b"1"), ("e", b"2", "d"), ("b.txt", b"2", "e/a.txt"), ("c.txt", b"1", "d/a.txt")]
    yield from (archive(form, long, ("b.txt", b"1", long[0][: 100 + 100 * form])) for form in (1, 2))
    yield from (archive(0, *members) for members in (plain, [long], links))
    yield archive(0, plain[0]) + archive(0, plain[1])
    yield gzip.compress(archive(0, *plain), mtime=0)


def mutate_tar(data, max_size, seed):
    """Mostly changes one field in place and mends the header's checksum, or little would get past that check."""
    chance, blocks = random.Random(seed), len(data) // tar.BLOCK
    if not blocks or chance.random() < 0.15:
        return atheris.Mutate(data, max_size)
    start = chance.randrange(blocks) * tar.BLOCK
    block = bytearray(data[start : start + tar.BLOCK])
    at, size = chance.choice([(0, 12), (0, 140), (124, 12), (156, 1), (157, 12), (257, 8), (345, 12)])
    block[at : at + size] = atheris.Mutate(bytes(block[at : at + size]), size).ljust(size, b"\0")
    if b"ustar" in data[start : start + tar.BLOCK]:
        block[148:156] = b"%06o\0 " % (sum(block[:148] + block[156:]) + 256)
    return data[:start] + bytes(block) + data[start + tar.BLOCK :]


def tars(data):
    """Whatever is accepted has an index that survives its file, and whose keys and checksums are the tar's."""
    copy, file = io.BytesIO(), io.BytesIO()
    try:
        scan.scan("x.tar", io.BytesIO(data), len(data), copy).write(file)
    except ShardError as error:
        assert "x.tar cannot be read at offset" in str(error)  # noqa: PT017
        return
    found, content = index.parse(file.getvalue(), "x"), copy.getvalue()
    numbers, bases, *columns = (column.tolist() for column in found.columns())
    fields = zip(*columns, strict=True)
    for key, number, base in zip(found.keys(), numbers, bases, strict=True):
        layout, pieces = found.layouts[number], []
        for _, (distance, size, checksum) in zip(layout, fields, strict=False):
            pieces.append(content[base + distance : base + distance + size])
            assert (len(pieces[-1]), xxh3_64_intdigest(pieces[-1]) & index.CHECKSUM_MASK) == (size, checksum)
        assert key == (names.key_in_header if layout[0] == names.SPLIT_KEY else tar.text)(pieces[0])
        assert len(set(layout)) == len(layout)


def index_seeds():
    split = "d" * 90 + "/" + "k" * 20 + ".txt"
    SHARD.write_bytes(archive(0, ("a.cls", b"1"), ("a.txt", b"x"), ("b.cls", b"2"), (split, b"y")))
    Dataset(SHARD)
    yield Path(f"{SHARD}{index.EXTENSION}").read_bytes()[20:]


def mutate_index(data, max_size, seed):
    """Half the time swaps one value of the header, which changes of single bytes seldom leave readable."""
    chance = random.Random(seed)
    awkward = [0, 1, 2, 3, 511, 1 << 31, 1 << 63, (1 << 64) - 1, -1, True, b"", "", [], [8] * 5, [1] * 5]
    awkward += [[layout] * 3 for layout in (["a", "b"], ["/", "/"], ["__key__", "\\"], ["__key__", "\\U99999999"])]
    with contextlib.suppress(Exception):
        if chance.random() < 0.5:
            end = 4 + int.from_bytes(data[:4], "little")
            header = msgspec.msgpack.decode(data[4:end])
            packed = msgspec.msgpack.encode(header | {chance.choice(list(header)): chance.choice(awkward)})
            return (struct.pack("<I", len(packed)) + packed + data[end:])[:max_size]
    return atheris.Mutate(data, max_size)


def indexes(data):
    """An index with a right checksum and any content is rebuilt, used or refused, by each of its readers."""
    summed, path = struct.pack("<I", index.FORMAT_VERSION) + data, Path(f"{SHARD}{index.EXTENSION}")
    path.write_bytes(b"TWINDEX\0" + struct.pack("<Q", xxh3_64_intdigest(summed)) + summed)
    os.utime(path, ns=(0, SHARD.stat().st_mtime_ns))
    verify(LocalFile(SHARD), Catalog())
    with contextlib.suppress(TensorwayError):
        list(commands._samples([Catalog().open(LocalFile(SHARD))]))
    with contextlib.suppress(TensorwayError):
        dataset = Dataset(SHARD)
        assert all(names.KEY in sample for sample in dataset)
        dataset.__getitems__([0, -1] * 10)
        assert ("a" in dataset) in (True, False)


def pickle_seeds():
    import torch

    from tensorway.shards.codecs.encode import encoder

    tensors = [torch.arange(6.0).reshape(2, 3), torch.tensor(1), torch.ones(2, dtype=torch.uint8), torch.ones(2, 2).T]
    others = [{"a": tensors[1], "b": np.arange(3)}, np.array([(1, 2.0)], "i1,f4"), np.array([None, {1}])]
    TENSORS.extend(map(encoder("pyd"), tensors))
    assert pickles.stack_pickles([TENSORS[0]] * 2) is not None
    return [*TENSORS, *map(encoder("pyd"), others), pickle.dumps(np.eye(2), 5)]


def mutate_pickle(data, max_size, seed):
    """Mostly keeps the length, which a pickle states in two places."""
    chance = random.Random(seed)
    if not data or chance.random() < 0.3:
        return atheris.Mutate(data, max_size)
    at = max(len(data) - chance.randint(1, chance.choice([70, len(data)])), 0)
    piece = data[at : at + chance.randint(1, 4)]
    return data[:at] + atheris.Mutate(piece, len(piece)).ljust(len(piece), b"\x94") + data[at + len(piece) :]


def facts(tensor):
    return tensor.dtype, tensor.shape, tensor.requires_grad, repr(tensor.tolist())


def unpickled(data):
    """No pickle crashes the unpickler, and stacking gives only what it gives."""
    try:
        alone = pickles.load_pickle(data, trust=False)
    except Exception as error:
        alone = error
    for first in (data, *TENSORS):
        stacked = None
        with contextlib.suppress(Exception):
            stacked = pickles.stack_pickles([first, data])
        assert stacked is None or facts(stacked[1]) == facts(alone)


TARGETS = {
    "tars": (tars, tar_seeds, mutate_tar),
    "indexes": (indexes, index_seeds, mutate_index),
    "pickles": (unpickled, pickle_seeds, mutate_pickle),
}

if __name__ == "__main__":
    name, folder, *arguments = sys.argv[1:]
    target, seeds, mutate = TARGETS[name]
    os.chdir(folder)
    os.environ["TENSORWAY_HOME"] = str(Path("home").absolute())
    logging.disable()
    warnings.simplefilter("ignore")
    Path("corpus").mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        Path(f"corpus/{number}").write_bytes(seed)
    # Not as they are imported, since an editable install's finder answers before Atheris's.
    for each in filter(inspect.isfunction, gc.get_objects()):
        if (each.__module__ or "").startswith("tensorway.shards"):
            atheris.instrument_func(each)
    # A pickle may waste memory, which this makes an error. For the other targets that error is a fault.
    room = psutil.Process().memory_info().vms + (512 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    inputs = [] if any(not each.startswith("-") for each in arguments) else ["corpus"]
    atheris.Setup([sys.argv[0], "-max_len=8192", "-timeout=20", *arguments, *inputs], target, custom_mutator=mutate)
    atheris.Fuzz()
