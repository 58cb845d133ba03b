"""What TensorwayConnector gains on a hit and costs on a miss, in real vLLM on the CPU. Run: engine_tests/run bench

Runs with and without the connector take turns, so every figure is a ratio within one run. Every round has new
random prompts.
"""

import argparse
import contextlib
import random
import statistics
import sys
from typing import Any

from vllm_process import Engine, connector  # type: ignore[import-not-found]

import tensorway

PREFIX_TOKENS = 2048
QUESTION_TOKENS = 16
# Short rounds, so that the two sides of each meet the same speed of the machine.
BATCH, PROMPT_TOKENS, REPLY_TOKENS = 2, 256, 8
CPU_ROUNDS = 12


def tokens(count: int) -> list[int]:
    return random.choices(range(100, 40_000), k=count)


def check(results: Any, expected: Any, cached: int) -> None:
    if [(each["tokens"], each["cached"]) for each in results] != [(each["tokens"], cached) for each in expected]:
        sys.exit(f"With the connector, and {cached} tokens to hit, vLLM gave {results}; without it, {expected}.")


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def first_token(plain: Any, first: Any, second: Any, rounds: int) -> None:
    without, hit = [], []
    for _ in range(rounds):
        prefix = tokens(PREFIX_TOKENS)
        first.generate([prefix + tokens(QUESTION_TOKENS)], tokens=1)
        prompts = [prefix + tokens(QUESTION_TOKENS)]
        results, seconds, _ = second.timed(prompts, tokens=1)
        hit.append(seconds)
        expected, seconds, _ = plain.timed(prompts, tokens=1)
        without.append(seconds)
        check(results, expected, PREFIX_TOKENS)
    print(f"Seconds to the first token after a prefix of {PREFIX_TOKENS}, median (range) of {rounds}:")
    print(f"  without the cache  {spread(without, '.3f')}")
    print(f"  from the cache     {spread(hit, '.3f')}")
    print(f"  times sooner       {spread([slow / fast for slow, fast in zip(without, hit, strict=True)], '.1f')}")


def throughput(engine: Any, rounds: int) -> None:
    """One engine is both sides, since two like processes can differ by more than the connector costs."""
    rates: tuple[list[float], list[float]] = ([], [])
    for number in range(rounds):
        prompts = [tokens(PROMPT_TOKENS) for _ in range(BATCH)]
        results = {}
        for side in (0, 1) if number % 2 else (1, 0):
            # Until the last save has ended, not only the last token.
            timed = engine.timed if side else engine.timed_without_connector
            results[side], _, seconds = timed(prompts, tokens=REPLY_TOKENS)
            rates[side].append(BATCH * (PROMPT_TOKENS + REPLY_TOKENS) / seconds)
        check(results[1], results[0], 0)
        print(f"round {number + 1}: {rates[0][-1]:.1f} tokens/s without, {rates[1][-1]:.1f} with", file=sys.stderr)
    costs = [1 - ours / base for base, ours in zip(*rates, strict=True)]
    print(f"Tokens a second with nothing to hit, median (range) of {rounds}:")
    print(f"  without the connector  {spread(rates[0], '.0f')}")
    print(f"  with it                {spread(rates[1], '.0f')}")
    error = statistics.stdev(costs) / rounds**0.5
    print(f"  cost                   {spread(costs, '.1%')}; mean {statistics.mean(costs):.1%}, error {error:.1%}")
    # Several, since the engine reads all its weights again only every few seconds.
    batches = [[tokens(PROMPT_TOKENS) for _ in range(BATCH)] for _ in range(CPU_ROUNDS)]
    ours, whole = zip(*(engine.seconds_in_connector(each, tokens=REPLY_TOKENS) for each in batches), strict=True)
    share = f"{sum(ours) * 1000:.0f} ms of the engine's {sum(whole):.1f} s of CPU time, or {sum(ours) / sum(whole):.2%}"
    print(f"In {CPU_ROUNDS} more rounds, its calls and threads took {share}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["first-token", "throughput"])
    parser.add_argument("--rounds", type=int, help="default: 3 for first-token, 24 for throughput")
    parser.add_argument("--transport", default="shm", choices=["shm", "tcp"])
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        node = stack.enter_context(tensorway.local_node(memory="1GiB"))
        transfer = connector(node.address, transport=options.transport)
        configs = [transfer] if options.only == "throughput" else [None, transfer, transfer]
        engines = [stack.enter_context(Engine(kv_transfer_config=config)) for config in configs]
        for engine in engines:
            engine.warnings()
        for engine in engines:
            engine.generate([tokens(PROMPT_TOKENS)], tokens=2)
        if options.only != "throughput":
            first_token(engines[0], engines[1], engines[2], options.rounds or 3)
        if options.only != "first-token":
            throughput(engines[-1], max(2, options.rounds or 24))


if __name__ == "__main__":
    main()
