import pytest
import torch

from tensorway.engines import fingerprint

WRITES = {
    "one value": lambda weight: weight[-1, -1].add_(1),
    "rows moved": lambda weight: weight.copy_(weight.flip(0)),
    "columns moved": lambda weight: weight.copy_(weight.roll(2, 1)),
    "rows swapped": lambda weight: weight.__setitem__([0, 127], weight[[127, 0]]),
    "one value up and one down": lambda weight: weight.view(torch.int64)[:128:127, 0].add_(torch.tensor([1, -1])),
    "two top bits": lambda weight: weight[0, 1:4:2].neg_(),
    "signs flipped": lambda weight: weight[:, 1:4:2].neg_(),
}


@pytest.mark.parametrize("write", WRITES)
def test_the_sums_that_a_gpu_takes_notice_a_write(write):
    weight = torch.randn(200, 32, generator=torch.Generator().manual_seed(0))
    data = weight.view(-1).view(torch.uint8)
    before = fingerprint._mixed_sums(data)
    assert fingerprint._mixed_sums(data.clone()) == before
    WRITES[write](weight)
    assert fingerprint._mixed_sums(data) != before


def test_on_the_cpu_even_a_write_that_keeps_every_sum_is_noticed():
    layer = torch.nn.Linear(32, 200)
    watched = fingerprint.Fingerprint(layer, settings=lambda _: None, scan=True)
    before = watched.current()
    layer.weight.data[[0, 127]] = layer.weight.data[[127, 0]]
    assert watched.current() != before


@pytest.mark.parametrize("size", [0, 3, 8, 29])
def test_the_sums_that_a_gpu_takes_cover_bytes_at_any_address(size):
    data = torch.arange(1, 41, dtype=torch.uint8)
    sums = {fingerprint._mixed_sums(each) for each in (data[1 : 1 + size], data[1 : 1 + size].clone())}
    assert len(sums) == 1
    data[size] = 0
    assert (fingerprint._mixed_sums(data[1 : 1 + size]) in sums) == (size == 0)


def test_a_sample_shows_a_small_step_of_training():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(1024, 1024, generator=generator).bfloat16()
    before = fingerprint.sample(weight.T)
    weight.view(torch.int16)[torch.rand(weight.shape, generator=generator) < 1 / 400] += 1
    assert len(before) < weight.nbytes / 100
    assert fingerprint.sample(weight.T) != before
