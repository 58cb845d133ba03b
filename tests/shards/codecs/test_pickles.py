import argparse
import codecs
import collections
import os
import pickle
import random

import numpy as np
import pytest
import torch
from shards.codecs.values import ARRAYS, GRID, PLAIN, TENSORS, Call, same, saved, torch_saved

from tensorway.shards import SampleError
from tensorway.shards.codecs import pickles
from tensorway.shards.codecs.pickles import tensors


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


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.", "depth"),
        (b"\x80\x02})" + b"2\x86" * 60 + b"Ns.", "repeats"),
        (b"\x80\x04\x8f()" + b"q\0h\0\x86" * 60 + b"\x90.", "repeats"),
        (b"]" + b"p0\n0(g0\ng0\nl" * 60 + b".", "repeats"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "memo"),
        (b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little"), "more bytes than it has"),
        (
            b"cbuiltins\nbytearray\nq\0B\0\0\x10\0" + bytes(1 << 20) + b"\x85q\x01" + b"h\0h\x01R" * 2000 + b".",
            "copies",
        ),
        (b"\x80\x04\x95" + (3).to_bytes(8, "little") + b"NMab.", "frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("suffix", ["pyd", "pth", "npy"])
def test_a_pickle_past_a_limit_is_refused_before_it_runs(decoded, suffix, data, message):
    if suffix == "npy":
        data = (
            saved(np.lib.format.write_array_header_1_0, {"descr": "|O", "fortran_order": False, "shape": (1,)}) + data
        )
    with pytest.raises(SampleError, match=f"limit: it .*{message}"):
        decoded(suffix, data)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_large_and_much_shared_pickles_are_within_the_limits(protocol):
    value = [[[0] * 1000] * 1000, [{"label": "x" * 10_000}] * 10_000, {(n, (n, "k")): n for n in range(20_000)}]
    assert pickles.load_pickle(pickle.dumps(value, protocol), trust=False) == value


def test_damaged_pickles_fail_or_load_but_never_crash():
    chance, loaded = random.Random(0), 0
    originals = [pickle.dumps(value, 4) for value in (ARRAYS[2], ARRAYS[7], ARRAYS[-2], ARRAYS[-1], TENSORS[5])]
    for _ in range(3000):
        data = bytearray(chance.choice(originals))
        data[chance.randrange(len(data))] = chance.randrange(256)
        try:
            loaded += bool(repr(pickles.load_pickle(bytes(data), trust=False)))
        except Exception:
            continue
    assert loaded > 100
