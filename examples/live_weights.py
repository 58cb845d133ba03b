"""One process trains a model and publishes each step; two others follow it, and all three give the same logits.

Usage: python examples/live_weights.py [--model NAME_OR_FOLDER] [--steps COUNT] [--learning-rate RATE]
"""

import argparse
import contextlib
import hashlib
import logging
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tensorway
from tensorway import weights
from tensorway.errors import MissingExtraError, TensorwayError
from tensorway.units import format_size

TEXT = Path(__file__).with_name("station_handbook.txt")
TOKENS = 128
FOLLOWERS = 2


class Replica:
    """The model in bfloat16, as an inference engine holds it. Its weights are random until it loads some."""

    def __init__(self, name: str) -> None:
        # Imported here so that the parent, which only hosts the node, does not pay for them.
        try:
            import torch
            import transformers
        except ModuleNotFoundError as error:
            raise MissingExtraError("This example", "transformers") from error

        logging.disable(logging.WARNING)
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            config = transformers.AutoConfig.from_pretrained(name)
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise TensorwayError(f"cannot load the model {name}: {cause}. Check the name and the network.") from None
        self.model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
        self.batches = torch.tensor(tokenizer.encode(TEXT.read_text(encoding="utf-8"))).split(TOKENS)  # type: ignore[no-untyped-call]

    def hash_of_logits(self) -> str:
        import torch

        with torch.no_grad():
            logits = self.model(self.batches[0][None, :16]).logits
        return hashlib.sha256(logits.float().numpy()).hexdigest()[:8]


class Trainer(Replica):
    def __init__(self, name: str, address: str, learning_rate: float) -> None:
        super().__init__(name)
        import torch
        import transformers

        self.master: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.optimizer = torch.optim.AdamW(self.master.parameters(), lr=learning_rate, fused=True)
        self.publisher = weights.Publisher("policy", address)

    def step(self, number: int) -> tuple[weights.Version, float, str]:
        if number:
            tokens = self.batches[number % (len(self.batches) - 1)][None]
            self.master(tokens, labels=tokens).loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.model.load_state_dict(self.master.state_dict())
        began = time.perf_counter()
        version = self.publisher.publish(self.model.state_dict())
        return version, time.perf_counter() - began, self.hash_of_logits()


class Follower(Replica):
    def __init__(self, name: str, address: str) -> None:
        super().__init__(name)
        self.subscriber = weights.Subscriber("policy", address)

    def step(self, number: int) -> tuple[weights.Version, float, str]:
        began = time.perf_counter()
        version = self.subscriber.load_into(self.model.state_dict(), wait=60)
        assert version
        return version, time.perf_counter() - began, self.hash_of_logits()


role: Trainer | Follower


def become(kind: Callable[..., Trainer | Follower], *arguments: object) -> None:
    global role
    role = kind(*arguments)


def step(number: int) -> tuple[weights.Version, float, str]:
    return role.step(number)


def run(options: argparse.Namespace) -> bool:
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(tensorway.local_node(memory=options.memory)).address
        spawn = multiprocessing.get_context("spawn")
        trainer, *followers = (stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(1 + FOLLOWERS))
        print(f"One process trains {options.model} with AdamW, and {FOLLOWERS} others follow it.")
        print("Step 0 is the checkpoint, which each follower fetches whole. Loading the model...", flush=True)
        starts = [trainer.submit(become, Trainer, options.model, address, options.learning_rate)]
        for start in starts + [each.submit(become, Follower, options.model, address) for each in followers]:
            start.result()
        print("\nStep     Fetched  Of the model   Publish      Load  Logits' hashes: trainer, followers")
        all_same = True
        for number in range(options.steps + 1):
            _, publish_seconds, expected = trainer.submit(step, number).result()
            versions, seconds, hashes = zip(
                *(each.result() for each in [it.submit(step, number) for it in followers]), strict=True
            )
            all_same &= set(hashes) == {expected}
            if not number:
                # Tied tensors are fetched once.
                model_bytes = versions[0].fetched_bytes
            fetched = max(version.fetched_bytes for version in versions)
            print(
                f"{number:>4}  {format_size(fetched):>10}  {fetched / model_bytes:>12.2%}  {publish_seconds:>6.2f} s  "
                f"{max(seconds):>6.2f} s  {expected} {' '.join(hashes)}",
                flush=True,
            )
    print(f"\nSame logits in all {1 + FOLLOWERS} processes: {'yes' if all_same else 'no'}")
    return all_same


def main() -> int:
    parser = argparse.ArgumentParser(description="Follow a training run's weights from other processes.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--learning-rate", type=float, default=1e-6, help="default: %(default)s")
    parser.add_argument("--memory", default="768MiB", help="the node's size (default: %(default)s)")
    try:
        return 0 if run(parser.parse_args()) else 1
    except TensorwayError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
