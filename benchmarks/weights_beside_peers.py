"""How soon four hosts hold a training step, beside gloo and rsync; and a whole load, beside the loaders of files.

The hosts are network namespaces whose links are limited to 1 Gbit/s, so this needs root, iproute2 and rsync. Run it
with tests/ and the packages of weights_peers.txt on PYTHONPATH, as `make bench-weights` does.
"""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from weights.models import digest_of  # type: ignore[import-not-found]

from hosts import Hosts  # type: ignore[import-not-found]
from support import Node  # type: ignore[import-not-found]
from tensorway import weights
from tensorway.bench.figure import Figure
from tensorway.bench.timing import take_turns
from tensorway.cli.bench.record import record_figures
from tensorway.units import MIB, format_size, parse_size

SUBSCRIBERS = 4
TENSOR_SHAPE = (2048, 4096)
# What AdamW changes of a model in bfloat16 at a learning rate of 1e-6. `make run-weights` shows real steps.
CHANGED_SHARE = 0.0025
NODE_PORT, RSYNC_PORT = 7411, 8730


class Host:
    """Host 0 trains. Each method but the first is a command from the parent, who times it on all hosts together."""

    def __init__(self, rank: int, trainer: str, folder: Path, nbytes: int) -> None:
        self.rank, self.trainer, self.folder = rank, trainer, folder
        self.file = folder / str(rank) / "model.safetensors"
        self.file.parent.mkdir()
        first = (0.02 * torch.randn(TENSOR_SHAPE)).bfloat16()
        self.tensors = {f"layers.{number}.weight": first.roll(number) for number in range(-(-nbytes // first.nbytes))}
        self.address = f"{trainer}:{NODE_PORT}"
        self.end = weights.Subscriber("policy", self.address) if rank else weights.Publisher("policy", self.address)
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=1 + SUBSCRIBERS)

    def step(self) -> None:
        for tensor in self.tensors.values() if self.rank == 0 else ():
            count = int(CHANGED_SHARE * tensor.numel())
            changes = (2 * torch.randint(2, (count,)) - 1) * torch.empty(count).geometric_(0.4)
            tensor.view(torch.int16).view(-1)[torch.randint(tensor.numel(), (count,))] += changes.short()

    def digest(self) -> str:
        return str(digest_of(self.tensors))

    def tensorway(self) -> int:
        if isinstance(self.end, weights.Publisher):
            return self.end.publish(self.tensors).delta_bytes
        assert self.end.load_into(self.tensors, wait=600)
        return 0

    def gloo(self) -> None:
        # All at once, so that a host passes one tensor on while it gets the next.
        for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in self.tensors.values()]:
            work.wait()

    def rsync(self) -> None:
        if self.rank == 0:
            safetensors.torch.save_file(self.tensors, self.file)
        dist.barrier()
        if self.rank:
            # A step touches nearly every block, so rsync's own deltas would only cost time.
            source = f"rsync://{self.trainer}:{RSYNC_PORT}/model/{self.file.name}"
            subprocess.run(["rsync", "--whole-file", "--inplace", "--ignore-times", source, self.file], check=True)
            self.load_safetensors()
            self.file.unlink()

    def save(self) -> None:
        if self.rank == 0:
            safetensors.torch.save_file(self.tensors, self.file)

    def erase(self) -> None:
        for tensor in self.tensors.values():
            tensor.zero_()

    def load_tensorway(self) -> None:
        with weights.Subscriber("policy", self.address) as subscriber:
            subscriber.load_into(self.tensors)

    def load_safetensors(self) -> None:
        for name, tensor in safetensors.torch.load_file(self.file).items():
            self.tensors[name].copy_(tensor)

    def load_runai(self) -> None:
        from runai_model_streamer import SafetensorsStreamer  # type: ignore[import-not-found]

        with SafetensorsStreamer() as streamer:
            streamer.stream_file(str(self.file))
            for name, tensor in streamer.get_tensors():
                self.tensors[name].copy_(tensor)

    def load_fastsafetensors(self) -> None:
        from fastsafetensors import fastsafe_open  # type: ignore[import-not-found]

        with fastsafe_open(filenames=[str(self.file)], nogds=True, device="cpu") as file:
            for name in self.tensors:
                self.tensors[name].copy_(file.get_tensor(name))


class Fleet:
    def __init__(self, workers: list[subprocess.Popen[str]]) -> None:
        self._workers = workers

    def ask(self, command: str, hosts: int = 1 + SUBSCRIBERS) -> list[str]:
        for worker in self._workers[:hosts]:
            print(command, file=worker.stdin, flush=True)
        answers = [worker.stdout.readline().strip() for worker in self._workers[:hosts] if worker.stdout]
        if not all(answers):
            sys.exit(f"error: a host failed in {command}.")
        return answers

    def time_step(self, subject: str) -> float:
        self.ask("step")
        began = time.perf_counter()
        self.answers = self.ask(subject)
        seconds = time.perf_counter() - began
        assert len(set(self.ask("digest"))) == 1, f"{subject} left the hosts with different weights"
        return seconds

    def time_load(self, subject: str) -> float:
        expected = self.ask("digest", 1)
        self.ask("erase", 1)
        began = time.perf_counter()
        self.ask(f"load_{subject}", 1)
        seconds = time.perf_counter() - began
        assert self.ask("digest", 1) == expected, f"{subject} loaded other weights"
        return seconds


@contextlib.contextmanager
def start(nbytes: int) -> Iterator[tuple[Fleet, Callable[[], None]]]:
    """Gives the hosts, and a call that limits their links."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm", prefix="tensorway-bench-")))
        os.environ.update(TENSORWAY_HOME=str(folder / "home"), GLOO_SOCKET_IFNAME="eth0")
        hosts = stack.enter_context(Hosts(1 + SUBSCRIBERS))
        trainer, state = hosts.ips[0], folder / "state"
        flags = ["--quota", f"weights={nbytes + 128 * MIB}"]
        node = Node(state, nbytes + 256 * MIB, flags, prefix=hosts.on(0), address=f"{trainer}:{NODE_PORT}")
        node.start()
        stack.callback(node.kill)

        def run(host: int, *command: object) -> subprocess.Popen[str]:
            # The hosts share a file system, so the others must not see the node's socket.
            hide = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', state] if host else []
            words = [*hosts.on(host), *map(str, (*hide, *command))]
            process = stack.enter_context(
                subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            return process

        def limit() -> None:
            for host in range(1 + SUBSCRIBERS):
                rule = "tc qdisc add dev eth0 root tbf rate 1gbit burst 1mb latency 50ms"
                subprocess.run([*hosts.on(host), *rule.split()], check=True)

        (config := folder / "rsyncd.conf").write_text(f"uid = 0\nuse chroot = no\n[model]\npath = {folder / '0'}\n")
        run(0, "rsync", "--daemon", "--no-detach", f"--config={config}", f"--address={trainer}", f"--port={RSYNC_PORT}")
        worker = sys.executable, __file__, "--host"
        yield Fleet([run(rank, *worker, rank, trainer, folder, nbytes) for rank in range(1 + SUBSCRIBERS)]), limit


def measure(nbytes: int, rounds: int) -> list[Figure]:
    with start(nbytes) as (fleet, limit):
        fleet.ask("tensorway")
        fleet.ask("save")
        loaders = ("tensorway", "safetensors", "runai", "fastsafetensors")
        loads = take_turns({name: functools.partial(fleet.time_load, name) for name in loaders}, rounds)
        limit()
        steps = take_turns({"tensorway": functools.partial(fleet.time_step, "tensorway")}, rounds)
        print(f"A step's delta is {format_size(int(fleet.answers[0]))} of {format_size(nbytes)}.")
        # Once each, since the link sets their time.
        steps |= {name: [fleet.time_step(name)] for name in ("gloo", "rsync")}
    return [Figure(case, *each) for case, found in (("step", steps), ("load", loads)) for each in found.items()]


def main() -> None:
    if sys.argv[1:2] == ["--host"]:
        answers, sys.stdout = sys.stdout, sys.stderr
        host = Host(int(sys.argv[2]), sys.argv[3], Path(sys.argv[4]), int(sys.argv[5]))
        for command in sys.stdin:
            print(getattr(host, command.strip())(), file=answers, flush=True)
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="1GiB", help="the model's size (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--record", action="store_true", help="keep the times in the ledger")
    arguments, home = parser.parse_args(), os.environ.copy()
    figures = measure(parse_size(arguments.data, name="--data"), arguments.rounds)
    ours = {figure.case: figure.median for figure in figures if figure.subject == "tensorway"}
    for figure in figures:
        times = figure.median / ours[figure.case]
        print(f"{figure.case}  {figure.subject:<16}{figure.median:>7.2f} s  {figure.range('.2f'):<12}{times:>6.1f}x")
    if arguments.record:
        os.environ.clear()
        os.environ.update(home)
        metrics = {f"{figure.case}_{figure.subject}_seconds": figure.median for figure in figures}
        record_figures("weights-peers", metrics, {"data": arguments.data})


if __name__ == "__main__":
    main()
