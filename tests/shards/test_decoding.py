import argparse
import codecs
import collections
import datetime
import decimal
import gzip
import io
import math
import os
import pickle
import random
import struct
import tracemalloc
import zipfile

import cbor2
import numpy as np
import pytest
import torch
from PIL import Image
from shards.helpers import tar_bytes
from torch.utils.data import default_collate

from tensorway import UsageError
from tensorway.shards import Dataset, Loader, SampleError, pickles
from tensorway.shards.decode import Decoders, stack_all
from tensorway.shards.pickles import tensors


@pytest.fixture
def decoded(tmp_path):
    def decoded(suffix, data, **options):
        path = tmp_path / f"{len(list(tmp_path.glob('*.tar')))}.tar"
        path.write_bytes(tar_bytes([(f"k.{suffix}", data)]))
        return Dataset(path, **options)[0][suffix]

    return decoded


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def torch_saved(value, **options):
    return saved(lambda file: torch.save(value, file, **options))


class Call:
    """Pickles as a call, and then the setting of a state."""

    def __init__(self, function, *arguments, state=None):
        self.recipe = function, arguments, state

    def __reduce__(self):
        return self.recipe


def same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        facts = [(each.dtype, each.shape, each.stride(), each.requires_grad) for each in (found, expected)]
        assert facts[0] == facts[1]
        assert found.tolist() == expected.tolist()
    elif isinstance(expected, np.ndarray):
        assert (found.dtype.newbyteorder("="), found.shape) == (expected.dtype.newbyteorder("="), expected.shape)
        assert found.flags.writeable
        np.testing.assert_equal(found.tolist(), expected.tolist())
    elif isinstance(expected, dict):
        same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | collections.deque):
        for pair in zip(found, expected, strict=True):
            same(*pair)
    else:
        assert found == expected


GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = [
    *(GRID.astype(code) for code in ("?", "u1", ">i4", "f2", "c16", "U3", "S2", "M8[ms]", "m8[5s]")),
    *(np.asfortranarray(GRID), GRID.transpose(1, 0, 2), GRID[:, ::2], np.array(1.5), np.empty((0, 3))),
    np.array([(1, [2, 3], "x")], [("a", "i1"), ("猫", ">f4", (2,)), ("c", "U1")]),
    np.array([{"a": np.arange(2)}, None, [1, 2], np.arange(3)], object),
]
TENSORS = [
    *(torch.arange(6).to(dtype) for dtype in (torch.bool, torch.int32, torch.bfloat16, torch.uint16, torch.cfloat)),
    *(torch.arange(12.0).reshape(3, 4).T[1:], torch.tensor(3), torch.empty(0, 2), torch.ones(1).expand(3)),
    *(torch.ones(2).to(torch.float8_e4m3fn), torch.tensor([1j]).conj(), torch.ones(70_000)[:2]),
    *(torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2)), torch.nn.Linear(2, 2).state_dict()),
    *(torch.Size([1, 2]), torch.float16, torch.device("cpu")),
]
PLAIN = [
    *(None, 2**80, 1j, b"\xff", b"", bytearray(b"x"), {1}, frozenset({(1, 2)}), range(3), slice(1, None)),
    *(collections.Counter("aab"), collections.defaultdict(list, a=[np.arange(2)]), collections.deque([GRID], 3)),
    *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.date(2020, 1, 2), decimal.Decimal("1.10")),
    *(np.float32(1.5), np.str_("x"), np.str_(""), np.datetime64("2020-01-02"), np.dtype("f4"), ((GRID,),)),
]


@pytest.mark.parametrize(
    ("suffixes", "data", "expected"),
    [
        ("cls cls2 index inx id", b"12", 12),
        ("cls", b"\xef\xbb\xbf-3\r\n", -3),
        ("txt text transcript a.txt", "größe\n".encode(), "größe\n"),
        ("txt", "größe".encode("utf-16"), "größe"),
        ("json jsn", b'{"a": [1, 1e400, 100000000000000000000001]}', {"a": [1, math.inf, 10**23 + 1]}),
        ("json", b"[100000000000000000000001]", [10**23 + 1]),
        ("json", b"\xef\xbb\xbfnull", None),
        ("pyd pkl pickle", pickle.dumps([1]), [1]),
        ("mp msg", b"\x81\xa1a\x01", {"a": 1}),
        ("cbor", cbor2.dumps({"a": b"1"}), {"a": b"1"}),
        ("json.gz", gzip.compress(b"[1,") + gzip.compress(b"2]"), [1, 2]),
        ("gz nii.gz", gzip.compress(b"raw"), b"raw"),
        ("jpg png wav txt.bin", b"raw", b"raw"),
    ],
    # gzip stamps the time, and parallel workers must agree on the names.
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_members_decode_by_their_last_extension(decoded, suffixes, data, expected):
    for suffix in suffixes.split():
        assert decoded(suffix, data) == expected


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_numpy_files_decode_as_numpy_reads_them(decoded):
    for array in ARRAYS:
        same(decoded("npy", saved(np.save, array)), array)
    for save in (np.savez, np.savez_compressed):
        same(decoded("npz", saved(save, a=GRID, b=ARRAYS[-1])), {"a": GRID, "b": ARRAYS[-1]})


def test_images_and_other_suffixes_decode_when_asked(decoded):
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    png = saved(Image.fromarray(pixels).save, "PNG")
    assert decoded("png", png, decode="pil").size == (3, 2)
    same(decoded("png", png, decode="torchrgb8"), torch.from_numpy(pixels.transpose(2, 0, 1).copy()))
    same(decoded("png", png, decode="rgb"), pixels.astype(np.float32) / 255)
    assert decoded("mask.png", png, decode={"png": "rgb", "mask.png": "l8"}).shape == (2, 3)
    assert decoded("csv.gz", gzip.compress(b"1,2"), decode={".CSV": len}) == 3
    assert decoded("json", b"[]", decode={"json": None}) == b"[]"
    with pytest.raises(UsageError, match="no image style"):
        decoded("png", png, decode="rbg")


@pytest.mark.parametrize("suffix", ["cls", "txt", "json", "npy", "npz", "pyd", "pth", "mp", "ten", "txt.gz"])
def test_a_member_that_does_not_decode_is_named(decoded, suffix):
    with pytest.raises(SampleError, match=rf"Cannot decode '{suffix}' in the sample 'k' of .*0.tar"):
        decoded(suffix, b"\xc1\xff not that")


@pytest.mark.parametrize(
    ("suffix", "opening", "middle", "closing"),
    [("json", b"[", b"", b"]"), ("mp", b"\x91", b"\0", b""), ("cbor", b"\x81", b"\0", b""), ("cls", b"1", b"", b"")],
)
def test_endless_nesting_or_digits_are_an_error_and_not_a_crash(decoded, suffix, opening, middle, closing):
    with pytest.raises(SampleError, match=r"depth|limit"):
        decoded(suffix, opening * 100_000 + middle + closing * 100_000)


def test_declared_sizes_are_bounded_before_memory_is_taken(decoded, monkeypatch):
    monkeypatch.setattr("tensorway.shards.arrays.MAX_UNPACKED_BYTES", 64 << 20)
    monkeypatch.setattr("tensorway.shards.arrays._UNMEASURED_BYTES", 1 << 20)
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**10,)}
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", bytes(64 << 20))
    understated = file.getvalue().replace(struct.pack("<I", 64 << 20), struct.pack("<I", 100))
    legacy = torch_saved(torch.ones(70_000), _use_new_zipfile_serialization=False)
    cases = [
        ("txt.gz", gzip.compress(bytes(1 << 20)) * 100, "limit"),
        ("npy", saved(np.lib.format.write_array_header_1_0, header), "declares 80,000,000,000 bytes"),
        ("npz", file.getvalue(), "limit"),
        ("pth", file.getvalue(), "limit"),
        ("npz", understated, "CRC"),
        ("pth", legacy.replace(struct.pack("<i", 70_000), struct.pack("<i", 1 << 30)), "more bytes than it has"),
        ("ten", b"~TenBin~" + struct.pack("<q", 1 << 40), "format"),
        ("pyd", pickle.dumps(Call(bytearray, 1 << 30)), "TypeError"),
    ]
    tracemalloc.start()
    try:
        for suffix, data, message in cases:
            with pytest.raises(SampleError, match=message):
                decoded(suffix, data)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert decoded("gz", gzip.compress(bytes(1 << 20)) * 3) == bytes(3 << 20)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_arrays_and_tensors_unpickle_by_default(protocol):
    for value in [*PLAIN, *ARRAYS, *TENSORS]:
        same(pickles.load_pickle(pickle.dumps(value, protocol), trust=False), value)


@pytest.mark.parametrize("is_zip", [True, False])
def test_both_forms_of_pth_load_by_default(decoded, is_zip):
    value = {"tensors": TENSORS, "array": GRID}
    same(decoded("pth", torch_saved(value, _use_new_zipfile_serialization=is_zip)), value)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", ["pyd", "zip", "legacy"])
def test_sparse_tensors_and_attributes_load_by_default(decoded, form):
    dense = torch.eye(3) * 2
    noted = [torch.ones(2), torch.nn.Parameter(torch.ones(2)), collections.OrderedDict(a=1)]
    for each in noted:
        each.note = GRID
    value = [dense.to_sparse(), dense.to_sparse_csr(), *noted]
    data = pickle.dumps(value) if form == "pyd" else torch_saved(value, _use_new_zipfile_serialization=form == "zip")
    found = decoded("pyd" if form == "pyd" else "pth", data)
    torch.testing.assert_close(found[:2], value[:2])
    same(found[2:], noted)
    same([each.note for each in found[2:]], [GRID] * 3)


@pytest.mark.parametrize("trust", [False, True])
def test_an_array_that_python_2_pickled_loads(decoded, trust):
    data = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x02\x85"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
        b"U\x02\x01\xfftbs."
    )
    same(decoded("pkl", data, trust_pickle=trust), {"data": np.array([1, 255], np.uint8)})


class Volume(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("value", "named"), [(torch.ones(1).as_subclass(Volume), "Volume"), ({torch.float32: 1}, "a dict's key")]
)
def test_what_is_refused_of_torch_is_named_with_the_remedy(decoded, value, named):
    with pytest.raises(SampleError, match=f"{named}.*trust_pickle=True"):
        decoded("pth", torch_saved(value))


def test_a_pickled_tensor_takes_the_fast_path_and_lands_on_the_cpu(monkeypatch):
    monkeypatch.delattr(tensors, "_load_legacy")
    data = pickle.dumps([torch.arange(300.0)])
    same(pickles.load_pickle(data.replace(b"\0cpuq", b"\0xpuq"), trust=False), [torch.arange(300.0)])


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_lone_tensor_needs_no_unpickler(monkeypatch, protocol):
    monkeypatch.delattr(pickles.core, "Unpickler")
    for value in (torch.tensor(3), torch.ones(1, dtype=torch.bool), torch.rand(2, 1, 3, 300), torch.rand(70_000)):
        same(pickles.load_pickle(pickle.dumps(value, protocol), trust=False), value)


def pickled(*values):
    return [pickle.dumps(value) for value in values]


def npys(*values):
    return [saved(np.save, value) for value in values]


SQUARE = torch.arange(4.0).reshape(2, 2)


@pytest.mark.parametrize(
    ("suffix", "members", "is_stacked"),
    [
        ("cls", [b"0", b"007", b"-3", b"9223372036854775807"], True),
        ("cls", [b"1", b"-2", b" 3\n", b"1_0"], False),
        ("cls", [b"1", b"+2"], False),
        ("npy", npys(GRID, -GRID), True),
        ("npy", npys(np.float16(1), np.float16(2)), True),
        ("npy", npys(GRID, GRID.astype("f8")), False),
        ("npy", npys(np.asfortranarray(GRID), np.asfortranarray(-GRID)), False),
        ("npy", npys(np.zeros(100_000), np.ones(100_000)), False),
        ("pyd", pickled(SQUARE, -SQUARE), True),
        ("pyd", pickled(*(torch.tensor(each, dtype=torch.bfloat16) for each in (1, 2))), True),
        ("pyd", pickled(SQUARE, SQUARE.T), False),
        ("pyd", pickled(SQUARE.T, SQUARE.T), False),
        ("pyd", pickled(SQUARE[0], SQUARE[1]), False),
        ("pyd", pickled(SQUARE.double(), SQUARE.cfloat()), False),
        ("pyd", pickled(SQUARE, SQUARE.clone().requires_grad_()), False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_batch_is_what_torch_makes_of_its_samples_however_it_is_decoded(tmp_path, suffix, members, is_stacked):
    (tmp_path / "x.tar").write_bytes(tar_bytes([(f"{key}.{suffix}", data) for key, data in enumerate(members)]))
    plainly = {"cls": int, "npy": lambda data: np.load(io.BytesIO(data)), "pyd": pickle.loads}[suffix]
    [batch] = Loader(Dataset(tmp_path), len(members))
    same(batch[suffix], default_collate(list(map(plainly, members))))
    assert (stack_all(Decoders(True, trust_pickle=False).get(suffix), members) is not None) == is_stacked


@pytest.mark.parametrize(
    ("suffix", "members"),
    [
        ("cls", [b"1", b""]),
        ("cls", [b"1", b"2 3"]),
        ("npy", [*npys(GRID), b"?" + npys(GRID)[0][1:]]),
        ("npy", npys(GRID, GRID.reshape(4, 3, 2))),
        ("pyd", [*pickled(SQUARE), pickled(SQUARE)[0].replace(b"OrderedDict", b"namedtuple_")]),
        ("pyd", pickled(torch.ones(2, 3), torch.ones(3, 2))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_member_is_named_though_its_batch_starts_well(tmp_path, suffix, members):
    (tmp_path / "x.tar").write_bytes(tar_bytes([(f"{key}.{suffix}", data) for key, data in enumerate(members)]))
    with pytest.raises(SampleError, match="the sample '1' of"):
        list(Loader(Dataset(tmp_path), 2))


def test_what_a_pickle_shares_stays_shared():
    loop = [GRID]
    loop += [loop, GRID]
    found = pickles.load_pickle(pickle.dumps(loop), trust=False)
    assert found[1] is found
    assert found[0] is found[2]
    same(found[0], GRID)


@pytest.mark.parametrize("wrap", ["pyd", "pth", "legacy", "npy", "storage"])
def test_any_other_class_is_named_and_runs_only_if_trusted(decoded, tmp_path, wrap):
    call = Call(os.mkdir, str(tmp_path / "ran"))
    suffix, data = {
        "pyd": ("pyd", pickle.dumps(call)),
        "pth": ("pth", torch_saved(call)),
        "legacy": ("pth", torch_saved(call, _use_new_zipfile_serialization=False)),
        "npy": ("npy", saved(np.save, np.array([call]))),
        # torch's own function for this unpickles its argument with no restriction.
        "storage": ("pyd", pickle.dumps(Call(torch.storage._load_from_bytes, torch_saved(call, **LEGACY)))),
    }[wrap]
    with pytest.raises(SampleError, match=r"sample 'k' of .*'posix.mkdir'.*trust_pickle=True"):
        decoded(suffix, data)
    assert not (tmp_path / "ran").exists()
    decoded(suffix, data, trust_pickle=True)
    assert (tmp_path / "ran").is_dir()


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_an_instance_is_refused_by_its_class(decoded, protocol):
    with pytest.raises(SampleError, match=r"'argparse.Namespace'.*trust_pickle"):
        decoded("pkl", pickle.dumps(argparse.Namespace(a=1), protocol))


ONE = torch.ones(1)
LEGACY = {"_use_new_zipfile_serialization": False}
REBUILD, (STORAGE, *_) = torch.ones(4).__reduce_ex__(2)
RECONSTRUCT, EMPTY, _ = GRID.__reduce__()
DISGUISED_OBJECTS = Call(np.dtype, "O8", False, True, state=(3, "|", None, None, None, -1, -1, 0))


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(Call(np.ndarray, (1,), np.dtype("O"), b"A" * 8)),
        pickle.dumps(Call(RECONSTRUCT, *EMPTY, state=(1, (1,), DISGUISED_OBJECTS, False, b"A" * 8))),
        pickle.dumps(Call(RECONSTRUCT, *EMPTY, state=(1, (99,), np.dtype("O"), False, [1]))),
        pickle.dumps(Call(RECONSTRUCT, *EMPTY, state=(1, (99,), np.dtype("f8"), False, b"A" * 8))),
        pickle.dumps(Call(np.float32(1).__reduce__()[0], DISGUISED_OBJECTS, b"A" * 8)),
        pickle.dumps(Call(REBUILD, STORAGE, 0, (99,), (1,), False, {})),
        pickle.dumps(Call(REBUILD, STORAGE, 0, (3,), (1 << 62,), False, {})),
        pickle.dumps(Call(REBUILD, STORAGE, -1, (1,), (1,), False, {})),
        pickle.dumps(Call(REBUILD, STORAGE, 0, (4,), (1,), False, {}, state=(STORAGE, 0, (99,), (1,)))),
        pickle.dumps(Call(torch._utils._rebuild_sparse_tensor, torch.sparse_coo, (torch.tensor([[9]]), ONE, (2,)))),
        pickle.dumps(Call(codecs.encode, "x", "rot13")),
        pickle.dumps(Call(set, range(10**12))),
        # Sets an attribute of what a name gives, which would outlast the pickle.
        b"ccollections\nOrderedDict\n(N}Vvalue\nI1\nstb.",
        b"\x80\x04\x8c\x05numpy\x8c\x0ddtype.__new__\x93.",
    ],
    ids=lambda _: "pickle",
)
def test_a_pickle_cannot_misuse_what_is_allowed(decoded, data):
    with pytest.raises(SampleError, match="Cannot decode 'pyd'"):
        decoded("pyd", data)


def test_damaged_pickles_fail_or_load_but_never_crash():
    chance, loaded = random.Random(0), 0
    originals = [pickle.dumps(value, 4) for value in (ARRAYS[2], ARRAYS[7], ARRAYS[-2], ARRAYS[-1], TENSORS[5])]
    for _ in range(3000):
        data = bytearray(chance.choice(originals))
        # All but the opcode that sizes the memo, which can only waste memory.
        data[chance.randrange(len(data))] = chance.choice([byte for byte in range(256) if byte != ord("r")])
        try:
            loaded += bool(repr(pickles.load_pickle(bytes(data), trust=False)))
        except Exception:
            continue
    assert loaded > 100


def test_a_label_too_large_for_a_tensor_is_not_stacked_as_another():
    assert stack_all(Decoders(True, trust_pickle=False).get("cls"), [b"1", b"9223372036854775808"]) is None
