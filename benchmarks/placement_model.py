"""What a crash and a join cost in clusters too large to run here: the real placement, and an LRU list for each node.

python benchmarks/placement_model.py TRACE
"""

import random
import statistics
import sys
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

from tensorway import _native, chain_keys
from tensorway.bench.churn import REQUESTS_AFTER
from tensorway.bench.trace import read_trace
from tensorway.cache.messages import LOOK_AHEAD
from tensorway.cli.common import print_table

BLOCKS_PER_NODE = 6250
CHOICES = 40

Nodes = dict[int, OrderedDict[bytes, None]]


def replay(nodes: Nodes, members: int, down: list[int], replicas: int, requests: Sequence[list[str]]) -> int:
    placement, hits = _native.Placement([(number + 1, 1) for number in range(members)]), 0
    for keys in requests:
        batch = _native.Batch(b"", keys)
        asked = batch.along_order(placement, down, 0, replicas + LOOK_AHEAD)
        found = {key for part in asked for key in part.keys() if key in nodes.get(part.member, ())}  # noqa: SIM118
        hits += [*(key.encode() in found for key in keys), False].index(False)
        for part in batch.along_order(placement, down, 0, replicas):
            held = nodes.setdefault(part.member, OrderedDict())
            for key in reversed(part.keys()):
                held[key] = held.pop(key, None)
            while len(held) > BLOCKS_PER_NODE:
                held.popitem(last=False)
    return hits


def main() -> None:
    requests = [chain_keys(blocks) for blocks in read_trace(Path(sys.argv[1]))]
    middle = len(requests) // 2
    rows: list[tuple[str, ...]] = [("nodes", "replicas", "crash", "1% crash", "join")]
    for members in (8, 1000):
        for replicas in (1, 2):
            warm = Nodes()
            replay(warm, members, [], replicas, requests[:middle])

            def hits(size: int, down: list[int], warm: Nodes = warm, replicas: int = replicas) -> int:
                nodes = {number: held.copy() for number, held in warm.items()}
                return replay(nodes, size, down, replicas, requests[middle : middle + REQUESTS_AFTER])

            chance, whole = random.Random(0), hits(members, [])
            one = [hits(members, [number]) for number in chance.sample(range(members), min(CHOICES, members))]
            many = [hits(members, chance.sample(range(members), -(-members // 100))) for _ in range(CHOICES // 4)]
            lost = (1 - statistics.fmean(each) / whole for each in (one, many, [hits(members + 1, [])]))
            rows.append((f"{members:,}", str(replicas), *(f"{share:.2%}" for share in lost)))
    print_table(rows, text_columns=0)


if __name__ == "__main__":
    main()
