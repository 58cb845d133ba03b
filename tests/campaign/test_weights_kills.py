"""Publishers, subscribers and nodes are killed before each of their calls, and then at random moments.

No subscriber may report a version that it does not hold, and in the end nothing may be left but what is kept.
"""

import contextlib
import itertools
import mmap
import os
import random
import signal
import time

import pytest
import torch
from campaign.knobs import SCALE, SEED
from weights.models import digest_of, model, nbytes, same, step, stored_bytes
from weights.victim import READS, WRITES, before_call, die, fork, was_killed

from support import eventually
from tensorway import TensorwayError
from tensorway.weights import Publisher, Subscriber

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(1800 * max(SCALE, 1))]


def state_of(seed):
    """Any two differ by a delta in one tensor, and wholly in another."""
    return step(model(mib=5), seed) | {"layer.weight": model(seed, mib=1)["layer.weight"]}


def shared_replica():
    """Tensors that keep what a killed child has written to them."""
    shapes = {name: each.shape for name, each in state_of(0).items()}
    return {
        name: torch.frombuffer(mmap.mmap(-1, 2 * shape.numel()), dtype=torch.bfloat16).view(shape)
        for name, shape in shapes.items()
    }


class Scene:
    def __init__(self, nodes):
        self.nodes = nodes
        self.address = ",".join(node.address for node in nodes)
        self.replica = shared_replica()
        self.seeds = itertools.count(1)

    def publish(self, seed):
        with Publisher("policy", self.address, replicas=min(2, len(self.nodes))) as out:
            return out.publish(state_of(seed))

    def load(self):
        with Subscriber("policy", self.address) as source:
            version = source.load_into(self.replica)
        assert version.digest == digest_of(self.replica)
        return version

    def check(self, *seeds):
        """The newest version is one of these, and loads."""
        self.load()
        assert any(same(self.replica, state_of(seed)) for seed in seeds)

    def check_space(self):
        for _ in range(2):
            self.publish(next(self.seeds))
        copies = min(2, len(self.nodes))
        assert stored_bytes(self.address, ["whole"]) < 1.05 * copies * nbytes(self.replica)


@pytest.fixture(params=[1, 3], ids=["one node", "three nodes"])
def scene(request, start_node):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Its pool does not survive a fork.
    yield Scene([start_node() for _ in range(request.param)])
    torch.set_num_threads(threads)


@pytest.mark.parametrize("caller", ["publisher", "subscriber"])
@pytest.mark.parametrize("victim", ["caller", "node"])
def test_a_kill_before_each_call(scene, tally, caller, victim):
    for number in itertools.count():
        old, new = next(scene.seeds), next(scene.seeds)
        scene.publish(old)
        scene.check(old)
        if caller == "subscriber":
            scene.publish(old := new)
        node = scene.nodes[(number + SEED) % len(scene.nodes)]
        work = scene.load if caller == "subscriber" else lambda new=new: scene.publish(new)
        if victim == "caller":

            def until_killed(number=number, work=work):
                with before_call(number, die, READS + WRITES):
                    work()

            happened = was_killed(fork(until_killed))
        else:
            with before_call(number, node.kill, READS + WRITES) as happened, contextlib.suppress(TensorwayError):
                work()
                old = new
            if happened:
                node.start()
        scene.check(old, new)
        if not happened:
            break
    scene.check_space()
    tally("Weights", kills=number)


def test_kills_at_random_moments(scene, tally):
    chance, kills = random.Random(SEED), max(1, int(60 * SCALE))
    scene.publish(0)

    def keep_publishing():
        while True:
            with contextlib.suppress(TensorwayError), Publisher("policy", scene.address, replicas=2) as out:
                while True:
                    out.publish(state_of(random.SystemRandom().randrange(1 << 30)))
            time.sleep(0.05)

    def keep_loading(replica):
        while True:
            with contextlib.suppress(TensorwayError), Subscriber("policy", scene.address) as source:
                while True:
                    if version := source.load_into(replica, wait=1):
                        assert version.digest == digest_of(replica)
            time.sleep(0.05)

    roles = [keep_publishing, *(lambda replica=shared_replica(): keep_loading(replica) for _ in range(2))]  # noqa: B008
    children = list(map(fork, roles))
    try:
        for _ in range(kills):
            time.sleep(chance.uniform(0, 0.4))
            # Sometimes two at once.
            for victim in chance.sample(range(len(roles) + 1), chance.choice([1, 1, 2])):
                if victim == len(roles):
                    (node := chance.choice(scene.nodes)).kill()
                    node.start()
                else:
                    os.kill(children[victim], signal.SIGKILL)
                    dead, children[victim] = children[victim], fork(roles[victim])
                    assert was_killed(dead)
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
        assert all([was_killed(child) for child in children])  # noqa: C419, so that each is reaped
    assert eventually(scene.load).number > 1
    scene.check_space()
    tally("Weights", kills=kills)
