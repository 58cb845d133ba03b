import gzip
import io
import math
import pickle
import struct
import tracemalloc
import zipfile

import cbor2
import numpy as np
import pytest
import torch
from PIL import Image
from shards.codecs.values import ARRAYS, GRID, Call, same, saved, torch_saved
from shards.helpers import tar_bytes
from torch.utils.data import default_collate

from tensorway import UsageError
from tensorway.shards import Dataset, Loader, SampleError
from tensorway.shards.codecs.decode import Decoders, stack_all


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
        ("json", b'["\\ud800"]', ["\ud800"]),
        ("json", '["ö"]'.encode("utf-16"), ["ö"]),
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


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_an_image_of_16_bits_is_scaled_and_not_clipped(decoded, suffix):
    deep = np.array([[0, 257, 1000, 32896, 65535]], np.uint16)
    data = saved(Image.fromarray(deep).save, {"pgm": "PPM"}.get(suffix, suffix))
    assert decoded(suffix, data, decode="l8").tolist() == [[0, 1, 4, 128, 255]]
    assert np.array(decoded(suffix, data, decode="pil"))[0, 3].tolist() == [128] * 3
    np.testing.assert_allclose(decoded(suffix, data, decode="l"), deep / 65535, rtol=1e-6)
    np.testing.assert_allclose(decoded(suffix, data, decode="torchrgba")[:, 0, 2], [1000 / 65535] * 3 + [1], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_an_image_with_no_range_is_refused(decoded, dtype):
    with pytest.raises(SampleError, match=r"no set range.*decode="):
        decoded("tif", saved(Image.fromarray(np.array([[-5, 70_000]], dtype)).save, "TIFF"), decode="rgb8")


def test_text_in_another_encoding_is_refused_with_the_remedy(decoded):
    with pytest.raises(SampleError, match=r"not UTF-8.*byte 2.*decode="):
        decoded("txt", "größe".encode("cp1252"))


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
    monkeypatch.setattr("tensorway.shards.codecs.arrays.MAX_UNPACKED_BYTES", 64 << 20)
    monkeypatch.setattr("tensorway.shards.codecs.arrays._UNMEASURED_BYTES", 1 << 20)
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


def test_a_label_too_large_for_a_tensor_is_not_stacked_as_another():
    assert stack_all(Decoders(True, trust_pickle=False).get("cls"), [b"1", b"9223372036854775808"]) is None
