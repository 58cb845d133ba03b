"""Run as a script, this is one rank of the test that needs two."""

import gc
import itertools
import os
import subprocess
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import transformers
from lightning.fabric.strategies import DDPStrategy

from tensorway import UsageError
from tensorway.shards import Dataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLE = Path(__file__).parents[3] / "examples/pretrain.py"


@pytest.fixture(autouse=True)
def no_accelerator_outlives_its_test():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def labels(batches):
    return [label for batch in batches for label in batch["cls"].tolist()]


def epochs(folder, count):
    loader = Loader(Dataset(folder), 8, shuffle=True, world_size=1)
    return [label for _ in range(count) for label in labels(loader)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, labels):
        self.seen += labels.tolist()
        return {"loss": labels.float().mean() + 0 * self.weight.sum(), "logits": labels * 2}


def trainer(folder, output, *, size=8, workers=0, seed=0, **options):
    def loader(**options):
        return Loader(Dataset(folder), size, transform=lambda sample: {"labels": sample["cls"]}, **options)

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return loader(shuffle=True, seed=seed, num_workers=workers)

        def get_eval_dataloader(self, eval_dataset=None):
            return loader()

    sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
    arguments = transformers.TrainingArguments(output, use_cpu=True, disable_tqdm=True, **sizes, **options)
    return Trainer(Model(), arguments, compute_metrics=lambda seen: {"logits": seen.predictions.tolist()})


def check_evaluation(trainer):
    metrics = trainer.evaluate()
    assert metrics["eval_logits"] == list(range(0, 106, 2))
    assert metrics["eval_loss"] == pytest.approx(26)


@pytest.mark.parametrize(("accumulation", "workers"), [(1, 0), (2, 1)])
def test_a_trainer_resumes_exactly_from_each_checkpoint(folder, tmp_path, accumulation, workers):
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": accumulation, "workers": workers}
    (first := trainer(folder, tmp_path / "first", save_steps=1, **options)).train()
    assert first.model.seen == epochs(folder, 2)
    steps = -(-7 // accumulation)
    for step in (2, steps - 1, steps, steps + 1):
        (second := trainer(folder, tmp_path / "second", **options)).train(str(tmp_path / f"first/checkpoint-{step}"))
        assert second.model.seen == first.model.seen[step // steps * 53 + step % steps * 8 * accumulation :]
    check_evaluation(first)


def test_a_trainer_resumes_only_where_its_count_of_steps_leads_to_the_saved_position(folder, tmp_path):
    def resumed(step, **options):
        second = trainer(folder, tmp_path / "second", num_train_epochs=2, **options)
        second.train(str(tmp_path / f"first/checkpoint-{step}"))
        return second.model.seen

    trainer(folder, tmp_path / "first", max_steps=7, save_steps=1).train()
    for step, options, message in [
        (2, {"size": 9}, "sample 16 of epoch 0.*sample 18 of epoch 0"),
        (2, {"gradient_accumulation_steps": 2}, "global batch size"),
        (7, {"size": 4}, "sample 0 of epoch 1.*sample 28 of epoch 0"),
        (2, {"seed": 1}, "seed=0"),
    ]:
        with pytest.raises(UsageError, match=f"{message}.*ignore_data_skip"):
            resumed(step, **options)
    halves = {"size": 4, "gradient_accumulation_steps": 2, "restore_callback_states_from_checkpoint": True}
    assert resumed(2, **halves) == epochs(folder, 2)[16:]
    assert resumed(2, size=9, ignore_data_skip=True)[:53] == epochs(folder, 1)


@pytest.mark.parametrize("skips", [False, True])
def test_save_state_holds_the_position_with_or_without_a_skip(folder, tmp_path, skips):
    def prepared(size):
        accelerator = accelerate.Accelerator(cpu=True)
        return accelerator, accelerator.prepare(Loader(Dataset(folder), size, shuffle=True))

    accelerator, loader = prepared(8)
    seen = labels(loader) + labels(itertools.islice(loader, 3))
    accelerator.save_state(tmp_path / "state")
    accelerator, loader = prepared(20)
    accelerator.load_state(tmp_path / "state")
    seen += labels(accelerator.skip_first_batches(loader, 3) if skips else loader)
    assert seen + labels(loader) == epochs(folder, 3)


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_evaluation_that_was_cut_short_starts_at_the_top_after_a_resume(folder, tmp_path, shuffle):
    def prepared():
        accelerator = accelerate.Accelerator(cpu=True)
        return accelerator, *accelerator.prepare(
            Loader(Dataset(folder), 8, shuffle=shuffle), Loader(Dataset(folder), 8)
        )

    accelerator, train, val = prepared()
    seen = labels(itertools.islice(running := iter(train), 3))
    labels(itertools.islice(val, 2))
    accelerator.save_state(tmp_path / "state")
    running.close()
    accelerator, train, val = prepared()
    accelerator.load_state(tmp_path / "state")
    assert labels(val) == sorted(seen + labels(train)) == list(range(53))


def test_gradients_are_applied_at_the_end_of_an_epoch(folder):
    accelerator, syncs = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3), []
    for _ in accelerator.prepare(Loader(Dataset(folder), 8)):
        with accelerator.accumulate():
            syncs.append(accelerator.sync_gradients)
    assert syncs == [False, False, True, False, False, True, True]
    assert not accelerator.gradient_state.in_dataloader


def test_a_dataloader_made_of_a_loaders_parts_is_refused(folder):
    loader = Loader(Dataset(folder), 8, num_workers=2)
    with pytest.raises(UsageError, match="cannot be rebuilt"):
        list(torch.utils.data.DataLoader(loader.dataset, collate_fn=loader.collate_fn))
    assert loader.num_workers == 2


def test_two_ranks_gather_each_sample_once(folder, tmp_path):
    environment = {**os.environ, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, folder, tmp_path], env={**environment, "RANK": rank, "LOCAL_RANK": rank}
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_the_example_is_killed_and_resumes_on_other_ranks():
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert [line for line in result.stdout.splitlines() if "Gloo" not in line][-4:] == [
        "2 ranks died of SIGKILL at step 8",
        "the checkpoint of step 6 had trained on 72 sequences",
        "3 ranks resumed, and trained on 328",
        "those are the sequences of an unbroken run, in its order",
    ]


def run_rank(folder, work):
    # The ranks meet through a file, so that no port is opened to the network.
    torch.distributed.init_process_group(
        "gloo", (work / "meeting").as_uri(), rank=int(os.environ["RANK"]), world_size=2
    )
    accelerator = accelerate.Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    # With 13, one sample would be left for the last step, so the last two are short.
    for size, shuffle in [(8, False), (13, True), (64, False)]:
        loader = accelerator.prepare(Loader(Dataset(folder), size, shuffle=shuffle))
        steps = [
            (accelerator.gather_for_metrics({"cls": batch["cls"]}), accelerator.gather_for_metrics(batch["__key__"]))
            for batch in loader
        ]
        expected = epochs(folder, 1) if shuffle else list(range(53))
        assert labels(step[0] for step in steps) == [int(key) for step in steps for key in step[1]] == expected
    check_evaluation(trainer(folder, work / "trainer"))

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=DDPStrategy())
    fabric.launch()
    loader = fabric.setup_dataloaders(Loader(Dataset(folder), 4, shuffle=True))
    for _ in range(2):
        assert sorted(accelerate.utils.gather_object(labels(loader))) == list(range(53))


if __name__ == "__main__":
    run_rank(*map(Path, sys.argv[1:]))
    # A thread of gloo's that frees a tensor while Python shuts down aborts the process, so they must end first.
    gc.collect()
    torch.distributed.destroy_process_group()
