"""The publisher and the subscriber of the cache's campaign. The subscriber judges each version that it is told of.

A version holds its seed, and all its other bytes follow from that. The subscriber's tensors are files, so each life
starts from whatever the last one was killed with.
"""

import logging
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from campaign.cache_client import LOADED, PUBLISHED, TICK, WANTED, convict, open_board, stroll
from weights.models import digest_of, same

from tensorway import TensorwayError, UnavailableError
from tensorway.weights import Publisher, Subscriber

_BASE = np.random.default_rng(0).integers(1 << 62, size=16_000)


def state_of(seed):
    """Any two differ by a delta in one tensor, and wholly in the other."""
    chance, embed = np.random.default_rng(seed), _BASE.copy()
    embed[chance.integers(len(embed), size=20)] += 1
    return {"embed": torch.from_numpy(embed), "head": torch.tensor([seed, *chance.integers(1 << 62, size=100)])}


def judge(version, tensors, floor):
    """What is wrong with a version that was reported, if anything."""
    if not same(tensors, state_of(abs(int(tensors["head"][0])))) or version.digest != digest_of(tensors):
        return f"wrong weights: the tensors do not hold version {version.number}"
    return f"lost version: the newest went back from {floor} to {version.number}" if version.number < floor else None


def publish(address, folder, board, chance):
    with Publisher("policy", address, replicas=2) as out:
        while True:
            if (number := out.publish(state_of(chance.getrandbits(60))).number) <= board[PUBLISHED]:
                convict(f"lost version: {number} was published after {board[PUBLISHED]}")
            board[PUBLISHED] = number
            yield


def subscribe(address, folder, board, chance):
    tensors = {
        name: torch.from_file(str(folder / name), shared=True, size=len(each), dtype=each.dtype)
        for name, each in state_of(0).items()
    }
    with Subscriber("policy", address) as source:
        while True:
            floor = board[PUBLISHED]
            if version := source.load_into(tensors, wait=TICK):
                if fault := judge(version, tensors, floor):
                    convict(fault)
                board[LOADED] += 1
            yield


def main():
    logging.disable(logging.WARNING)
    role, address, folder, seed = sys.argv[1:]
    board, chance = open_board(Path(folder, "versions")), random.Random(seed)
    while True:
        try:
            for _ in {"publisher": publish, "subscriber": subscribe}[role](address, Path(folder), board, chance):
                stroll(lambda: board[LOADED] < board[WANTED])
        except TensorwayError as error:
            if not isinstance(error, UnavailableError):
                print(f"The {role} tries again: {error}", file=sys.stderr)
            time.sleep(TICK)
