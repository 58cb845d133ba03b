"""Tokenizes two JSONL corpora, mixes them, and trains a tiny Llama with Hugging Face's Trainer on two ranks.

    python examples/pretrain.py [--resume-ranks 3]

The ranks are killed in mid-epoch, and the run resumes on another number of them. It needs the 'transformers' and
'accelerate' extras, and runs on the CPU.
"""

import argparse
import json
import logging
import os
import random
import signal
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.multiprocessing.spawn import ProcessExitedException, start_processes
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from tensorway import shards

# A token is a byte, or this.
EOS = 256
LENGTH = 64
# Trainer resumes by its count of steps, so the global batch size must stay the same.
GLOBAL_BATCH_SIZE = 12
SEQUENCES = 200
CHECKPOINT_STEPS = 6
KILL_STEP = 8
WORDS = {
    "web": ["the", "tide", "rises", "over", "a", "quiet", "harbour", "and", "falls", "again"],
    "code": ["def", "return", "for", "x", "in", "range(n):", "if", "else:", "+=", "1"],
}


def write_corpus(path: Path, words: list[str]) -> None:
    chance = random.Random(path.name)
    texts = (" ".join(chance.choices(words, k=chance.randint(3, 40))) for _ in range(150))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def tokenize(corpus: Path, folder: Path) -> None:
    with shards.Writer(folder) as out:
        for row in shards.Dataset(corpus):
            tokens = np.array(list(row["text"].encode()), np.uint16)
            out.write({"__key__": row["__key__"], "npy": tokens})


def loader(work: Path, batch_size: int) -> shards.Loader:
    web, code = (shards.Sequences(shards.Dataset(work / name, index_dir=work), LENGTH, eos=EOS) for name in WORDS)
    mix = shards.Mix([(web, 0.8), (code, 0.2)], samples=SEQUENCES)
    return shards.Loader(mix, batch_size, shuffle=True, transform=with_labels)


def with_labels(sequence: dict[str, Any]) -> dict[str, Any]:
    """A document's first token is not predicted from the document before it."""
    return {**sequence, "labels": np.where(sequence["position_ids"] == 0, -100, sequence["input_ids"])}


class LoggingTrainer(Trainer):
    """Logs the sequences of each step, and dies before `kill_step`."""

    work: Path
    log_file: Path
    kill_step: int | None

    def get_train_dataloader(self) -> Any:
        return loader(self.work, self.args.per_device_train_batch_size)

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        if self.state.global_step == self.kill_step:
            os.kill(os.getpid(), signal.SIGKILL)
        with self.log_file.open("a") as log:
            print(json.dumps([self.state.global_step, self.args.process_index, inputs["input_ids"].tolist()]), file=log)
        return super().training_step(model, inputs, num_items_in_batch)


def train(rank: int, ranks: int, work: Path, name: str, kill_step: int | None, checkpoint: str | None) -> None:
    # What torchrun would set. The ranks meet through a file, so that this example opens no port to the network.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", (work / f"{name}.meeting").as_uri(), rank=rank, world_size=ranks)

    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=EOS + 1, num_attention_heads=2, use_cache=False, **sizes))
    arguments = TrainingArguments(
        str(work / name),
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=GLOBAL_BATCH_SIZE // ranks,
        save_steps=CHECKPOINT_STEPS,
        disable_tqdm=True,
    )
    trainer = LoggingTrainer(model, arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.work, trainer.log_file, trainer.kill_step = work, work / f"{name}-{rank}.log", kill_step
    trainer.train(checkpoint)


def launch(ranks: int, work: Path, name: str, *, kill_step: int | None = None, checkpoint: str | None = None) -> None:
    arguments = ranks, work, name, kill_step, checkpoint
    start_processes(train, arguments, ranks, start_method="fork")  # type: ignore[no-untyped-call]


def trained(work: Path, name: str, *, steps: int | None = None) -> list[list[int]]:
    records = sorted(json.loads(line) for log in work.glob(f"{name}-*.log") for line in log.read_text().splitlines())
    return [sequence for step, _, batch in records if steps is None or step < steps for sequence in batch]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on two ranks, be killed, and resume on others.")
    parser.add_argument("--resume-ranks", type=int, default=3, choices=[1, 2, 3, 4, 6])
    ranks = parser.parse_args().resume_ranks
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    logging.disable(logging.WARNING)

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for name, words in WORDS.items():
            write_corpus(work / f"{name}.jsonl", words)
            tokenize(work / f"{name}.jsonl", work / name)
        try:
            launch(2, work, "first", kill_step=KILL_STEP)
        except ProcessExitedException as death:
            print(f"2 ranks died of {death.signal_name} at step {KILL_STEP}", flush=True)
        before = trained(work, "first", steps=CHECKPOINT_STEPS)
        print(f"the checkpoint of step {CHECKPOINT_STEPS} had trained on {len(before)} sequences", flush=True)

        checkpoint = str(work / "first" / f"checkpoint-{CHECKPOINT_STEPS}")
        launch(ranks, work, "second", checkpoint=checkpoint)
        after = trained(work, "second")
        print(f"{ranks} ranks resumed, and trained on {len(after)}")

        unbroken = loader(work, GLOBAL_BATCH_SIZE)
        if before + after != [row for _ in range(2) for batch in unbroken for row in batch["input_ids"].tolist()]:
            raise SystemExit("some sequence was lost, repeated or moved")
        print("those are the sequences of an unbroken run, in its order")


if __name__ == "__main__":
    main()
