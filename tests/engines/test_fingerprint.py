import pytest
import torch

from tensorway.engines import fingerprint

WRITES = {
    "one value": lambda weight: weight[-1, -1].add_(1),
    "rows moved": lambda weight: weight.copy_(weight.flip(0)),
    "columns moved": lambda weight: weight.copy_(weight.roll(2, 1)),
    "signs flipped": lambda weight: weight[:, 1:4:2].neg_(),
}


@pytest.mark.parametrize("write", WRITES)
def test_the_sums_that_a_gpu_takes_notice_a_write(write):
    weight = torch.randn(200, 32, generator=torch.Generator().manual_seed(0))
    data = weight.view(-1).view(torch.uint8)
    before = fingerprint._lane_sums(data)
    assert fingerprint._lane_sums(data.clone()) == before
    WRITES[write](weight)
    assert fingerprint._lane_sums(data) != before


def test_on_the_cpu_even_a_write_that_keeps_every_sum_is_noticed():
    layer = torch.nn.Linear(32, 200)
    watched = fingerprint.Fingerprint(layer, settings=lambda _: None, scan=True)
    before = watched.current()
    layer.weight.data[[0, 127]] = layer.weight.data[[127, 0]]
    assert watched.current() != before
