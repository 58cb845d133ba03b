"""Values of every kind that a member can hold, and ways to save and compare them."""

import collections
import datetime
import decimal
import io

import numpy as np
import torch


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
