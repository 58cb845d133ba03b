"""Puts and gets of CUDA tensors over shared memory, beside plain copies between the GPU and pinned memory."""

import statistics
import time
from collections.abc import Callable

import torch

import tensorway
from tensorway.bench.cache import Shape
from tensorway.cli.common import print_table
from tensorway.units import GIB, KIB, MIB

SHAPES = (Shape(16, 72 * KIB), Shape(32, MIB), Shape(256, 4 * KIB), Shape(4, 32 * MIB))
ROUNDS = 5


def gb_per_second(call: Callable[[int], object], batches: int, size: int) -> float:
    started = time.perf_counter()
    for number in range(batches):
        call(number)
        torch.cuda.synchronize()
    return batches * size / (time.perf_counter() - started) / 1e9


def measure(cache: tensorway.Cache, shape: Shape) -> list[str]:
    batches = min(GIB // shape.size, 200)
    source = torch.randint(256, (batches, shape.values, shape.value_bytes), dtype=torch.uint8, device="cuda")
    target, pinned = torch.zeros_like(source), torch.empty_like(source, device="cpu").pin_memory()
    sources, targets = ([list(batch) for batch in whole] for whole in (source, target))
    keys = [[f"{shape}/{number}/{place}" for place in range(shape.values)] for number in range(batches)]
    calls: list[Callable[[int], object]] = [
        lambda number: cache.put(keys[number], sources[number]),
        lambda number: pinned[number].copy_(source[number], non_blocking=True),
        lambda number: cache.get_into(keys[number], targets[number]),
        lambda number: source[number].copy_(pinned[number], non_blocking=True),
    ]
    rounds = [[gb_per_second(call, batches, shape.size) for call in calls] for _ in range(ROUNDS + 1)][1:]
    if not torch.equal(source, target):
        raise SystemExit("The cache returned other bytes than were put.")
    put, down, get, up = (statistics.median(speeds) for speeds in zip(*rounds, strict=True))
    return [str(shape), *(f"{figure:.2f}" for figure in (get, get / up, put, put / down))]


def main() -> None:
    print(torch.cuda.get_device_name())
    with tensorway.local_node(memory="2GiB") as node, tensorway.connect(node.address) as cache:
        rows = [measure(cache, shape) for shape in SHAPES]
    print_table([["batch", "get GB/s", "x one copy", "put GB/s", "x one copy"], *rows])


if __name__ == "__main__":
    main()
