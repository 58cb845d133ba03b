"""One process reads a long document; a second answers another question about it without reading it again.

Usage: python examples/prefix_reuse.py [--model NAME_OR_FOLDER]
"""

import argparse
import logging
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import tensorway
from tensorway.errors import MissingExtraError, TensorwayError

DOCUMENT = Path(__file__).with_name("station_handbook.txt")
FIRST_QUESTION = "How long does a tour of duty last?"
SECOND_QUESTION = "What colour is the roof of the main house painted?"
ANSWER_TOKENS = 24
QUESTION_ROOM_TOKENS = 72

T = TypeVar("T")


class ModelError(Exception):
    """The model cannot be used."""


@dataclass
class Answer:
    text: str
    tokens: list[int]
    prompt_tokens: int
    first_token_seconds: float


class Reader:
    """A model that answers questions about the document."""

    def __init__(self, name: str) -> None:
        # Imported here so that the parent, which only hosts the node, does not pay for them.
        try:
            import torch
            import transformers
        except ModuleNotFoundError as error:
            raise ModelError(str(MissingExtraError("This example", "transformers"))) from error

        logging.disable(logging.WARNING)
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            # In half precision, rounding alone can tip the choice between two likely tokens.
            self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise ModelError(
                f"cannot load the model {name}: {cause}. "
                "Check the name and the network, or pass --model a folder that holds a model."
            ) from error
        self.document = DOCUMENT.read_text(encoding="utf-8").strip()
        context = getattr(self.model.config, "max_position_embeddings", None) or sys.maxsize
        room = context - QUESTION_ROOM_TOKENS - ANSWER_TOKENS
        if room < 1:
            raise ModelError(f"{name} reads only {context} tokens. Pass --model one with a longer context.")
        tokens = self.tokenizer.encode(self.document, add_special_tokens=False)
        if len(tokens) > room:
            self.document = str(self.tokenizer.decode(tokens[:room]))

    def prompt(self, question: str) -> Any:
        text = f"{self.document}\n\nQuestion: {question}"
        if not self.tokenizer.chat_template:
            return self.tokenizer(f"{text}\nAnswer:", return_tensors="pt").input_ids
        messages = [{"role": "user", "content": f"{text}\nAnswer in one short sentence."}]
        chat = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return chat.input_ids

    def warm_up(self) -> None:
        """Pays the model's one-time costs, so that neither timed run does."""
        self.model.generate(self.prompt(FIRST_QUESTION)[:, :128], max_new_tokens=2, do_sample=False)

    def ask(self, generate: Callable[..., Any], question: str) -> Answer:
        prompt = self.prompt(question)
        clock = TokenClock()
        start = time.perf_counter()
        output = generate(
            prompt,
            attention_mask=prompt.new_ones(prompt.shape),
            max_new_tokens=ANSWER_TOKENS,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            streamer=clock,
        )
        tokens = output[0, prompt.shape[1] :].tolist()
        text = " ".join(self.tokenizer.decode(tokens, skip_special_tokens=True).split())
        return Answer(text, tokens, prompt.shape[1], clock.times[1] - start)


class TokenClock:
    """A streamer. `generate` hands it the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def first_process(model: str, address: str) -> None:
    reader = Reader(model)
    from tensorway.engines.transformers import PrefixCache

    with tensorway.connect(address, write_once=True) as cache:
        answer = reader.ask(PrefixCache(reader.model, cache).generate, FIRST_QUESTION)
    show("Question", FIRST_QUESTION)
    show("Answer", answer.text)
    show("Prompt", f"{answer.prompt_tokens:,} tokens")


def second_process(model: str, address: str) -> bool:
    reader = Reader(model)
    from tensorway.engines.transformers import PrefixCache

    with tensorway.connect(address, write_once=True) as cache:
        prefix = PrefixCache(reader.model, cache)
        reader.warm_up()
        # The cached run goes first, so whatever is still cold counts against the cache.
        cached = reader.ask(prefix.generate, SECOND_QUESTION)
        plain = reader.ask(reader.model.generate, SECOND_QUESTION)
        show("Question", SECOND_QUESTION)
        show("Transport", "shared memory" if cache.transport == "shm" else cache.transport)
    speedup = plain.first_token_seconds / cached.first_token_seconds
    same = cached.tokens == plain.tokens
    show("Tokens reused", f"{prefix.reused_tokens:,} of {cached.prompt_tokens:,}")
    show("First token, no cache", f"{plain.first_token_seconds:.3f} s")
    show("First token, cache", f"{cached.first_token_seconds:.3f} s ({speedup:.1f} times sooner)")
    show("Answer, no cache", plain.text)
    show("Answer, cache", cached.text)
    show("Same answer", "yes" if same else "no")
    return same


def show(label: str, value: str) -> None:
    print(f"  {label + ':':<23}{value}", flush=True)


def in_new_process(function: Callable[[str, str], T], model: str, address: str) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, model, address).result()


def main() -> int:
    parser = argparse.ArgumentParser(description="Reuse one process's KV cache in another.")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a model on the Hugging Face Hub, or a folder (default: %(default)s)",
    )
    parser.add_argument("--memory", default="256MiB", help="the cache's size (default: %(default)s)")
    options = parser.parse_args()
    try:
        with tensorway.local_node(memory=options.memory) as node:
            print(f"Process 1 loads {options.model}, reads the document and saves its KV", flush=True)
            in_new_process(first_process, options.model, node.address)
            print("\nProcess 2 asks another question, with and without that KV", flush=True)
            return 0 if in_new_process(second_process, options.model, node.address) else 1
    except (ModelError, TensorwayError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
