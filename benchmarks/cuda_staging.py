"""Puts and gets of CUDA tensors over shared memory, beside plain copies between the GPU and pinned memory."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

import tensorway
from tensorway.bench.cache import PAGED_SHAPES, WHOLE_SHAPES, Shape
from tensorway.bench.figure import Figure
from tensorway.bench.timing import take_turns
from tensorway.cli.common import print_table
from tensorway.units import GIB, MIB

SHAPES = (*PAGED_SHAPES, *WHOLE_SHAPES, Shape(4, 32 * MIB))
ROUNDS = 5


def gb_per_second(call: Callable[[int], object], batches: int, size: int) -> float:
    started = time.perf_counter()
    for number in range(batches):
        call(number)
        torch.cuda.synchronize()
    return batches * size / (time.perf_counter() - started) / 1e9


def values(memory: torch.Tensor, shape: Shape) -> Callable[[int], Any]:
    """Each batch of that memory, as a list of tensors or as scattered blocks."""
    if shape.pieces == 1:
        return [list(batch) for batch in memory].__getitem__
    pages = tensorway.Pages(list(memory.view(shape.pieces, -1, shape.value_bytes // shape.pieces)))
    ids = torch.randperm(len(pages), generator=torch.Generator().manual_seed(0)).view(len(memory), -1).tolist()
    return lambda number: pages[ids[number]]


def measure(cache: tensorway.Cache, shape: Shape) -> list[str]:
    batches = min(GIB // shape.size, 200)
    source = torch.randint(256, (batches, shape.values, shape.value_bytes), dtype=torch.uint8, device="cuda")
    target, pinned = torch.zeros_like(source), torch.empty_like(source, device="cpu").pin_memory()
    sources, targets = values(source, shape), values(target, shape)
    keys = [[f"{shape}/{number}/{place}" for place in range(shape.values)] for number in range(batches)]
    calls: dict[str, Callable[[int], object]] = {
        "put": lambda number: cache.put(keys[number], sources(number)),
        "down": lambda number: pinned[number].copy_(source[number], non_blocking=True),
        "get": lambda number: cache.get_into(keys[number], targets(number)),
        "up": lambda number: source[number].copy_(pinned[number], non_blocking=True),
    }
    timers = {name: functools.partial(gb_per_second, call, batches, shape.size) for name, call in calls.items()}
    put, down, get, up = (Figure(str(shape), *each) for each in take_turns(timers, ROUNDS).items())
    if not torch.equal(source, target):
        raise SystemExit("The cache returned other bytes than were put.")
    return [str(shape), *(f"{figure.median:.2f}" for figure in (get, get.over(up), put, put.over(down)))]


def main() -> None:
    print(torch.cuda.get_device_name())
    with tensorway.local_node(memory="2GiB") as node, tensorway.connect(node.address) as cache:
        rows = [measure(cache, shape) for shape in SHAPES]
    print_table([["batch", "get GB/s", "x one copy", "put GB/s", "x one copy"], *rows])


if __name__ == "__main__":
    main()
