"""State dicts that change as a model's do, and exact comparisons of them."""

import torch

import tensorway
from support import MIB
from tensorway.cache.client.admin import list_entries
from tensorway.weights.chunks import add_up, digest
from tensorway.weights.repository import PINNED
from tensorway.weights.tensors import checksums, shards_of


def raw(tensor):
    return (
        tensor.detach()
        .resolve_conj()
        .contiguous()
        .as_strided((tensor.numel(),), (1,))
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )


def same(tensors, others):
    """Bit for bit."""
    return tensors.keys() == others.keys() and all(
        (each.dtype, each.shape) == (others[name].dtype, others[name].shape) and raw(each) == raw(others[name])
        for name, each in tensors.items()
    )


def digest_of(tensors):
    """What these tensors' digest would be as a version."""
    shards = shards_of(tensors).values()
    return digest({shard.spec: add_up(checksums([(shard, part) for part in shard.box.split()])) for shard in shards})


def model(seed=0, mib=10):
    """A matrix of several chunks, a small one, a vector and a scalar."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"embed": (mib * MIB // 2 // 1001, 1001), "layer.weight": (64, 33), "layer.bias": (33,), "scale": ()}
    return {
        name: torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16, generator=generator).view(torch.bfloat16)
        for name, shape in shapes.items()
    }


def step(tensors, seed, share=0.002):
    """Moves that share of the elements to a neighbouring value, in place."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors.values():
        bits = tensor.view(torch.int16).view(-1)
        bits[torch.randint(len(bits), (int(len(bits) * share),), generator=generator)] += 1
    return tensors


def clone(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def blank(tensors):
    """Filled, since memory that was freed may hold the very bytes that a test expects to be fetched."""
    made = {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}
    for tensor in made.values():
        tensor.untyped_storage().fill_(1)
    return made


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def stored_bytes(address, kinds=PINNED):
    with tensorway.connect(address, timeout=20, write_once=True) as cache:
        entries = list_entries(cache._router, b"weights")
        return sum(entry.size for entry in entries if entry.pin and entry.key.decode().split(":")[1] in kinds)
