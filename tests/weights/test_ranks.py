"""Sharded trainers and subscribers, as real ranks over gloo."""

import contextlib

import torch
from weights.models import digest_of, same

from support import Program

RANK = """
    import torch, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from tensorway import weights
    address, folder, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    # Odd sizes, so that the shards are unequal, and the last layer's are empty on one rank.
    model = torch.nn.Sequential(torch.nn.Embedding(1001, 33), torch.nn.Linear(33, 1001), torch.nn.Linear(1001, 1))
    model[1].weight = model[0].weight
    model.register_buffer("count", torch.zeros(3))
    model = fully_shard(model.bfloat16(), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def whole(state):
        return {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in state.items()}

    def unlike(tensor):
        return distribute_tensor(torch.zeros_like(tensor), mesh, [Shard(1) if tensor.ndim == 2 else Replicate()])

    replica = {name: unlike(each) for name, each in whole(model.state_dict()).items()}
    with weights.Publisher("policy", address, keep=3) as out, weights.Subscriber("policy", address) as source:
        for _ in range(3):
            version = out.publish(model.state_dict())
            fetched = source.load_into(replica).fetched_bytes
            torch.save([whole(model.state_dict()), whole(replica)], f"{folder}/{version.number}-{rank}")
            print(version.number, version.digest, fetched)
            model(torch.arange(50)).sum().backward()
            optimizer.step()
        try:
            out.publish(model.state_dict() | ({"bad": None} if rank else {}))
        except TypeError as error:
            print(error)
    dist.destroy_process_group()
"""


def test_two_fsdp2_ranks_publish_and_any_sharding_loads_the_same_bits(node, source, tmp_path):
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(Program(RANK, node.address, tmp_path, rank)) for rank in range(2)]
        reports = [[rank.read().split() for rank in ranks] for _ in range(3)]
        # One rank's mistake is raised on all, and none waits for ever.
        assert all("'bad' is a NoneType" in rank.read() for rank in ranks)
    replica, digests = None, set()
    for number, report in enumerate(reports, 1):
        trained, resharded = torch.load(tmp_path / f"{number}-0")
        replica = replica or {name: torch.zeros_like(each) for name, each in trained.items()}
        loaded = source.load_into(replica, version=number)
        assert same(replica, trained)
        assert same(resharded, trained)
        assert [line[:2] for line in report] == [[str(number), digest_of(trained)]] * 2
        digests.add(loaded.digest)
        assert number == 1 or max(loaded.fetched_bytes, *(int(line[2]) for line in report)) < loaded.nbytes / 20
    assert len(digests) == 3
