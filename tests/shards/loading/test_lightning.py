import contextlib
import datetime
import itertools
import pickle
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from shards.helpers import labels, pack

from tensorway import UsageError
from tensorway.shards import DataModule, Dataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLE = Path(__file__).parents[3] / "examples/resume_training.py"


class Crash(Exception):
    pass


class Model(lightning.LightningModule):
    def __init__(self, crash_step=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.crash_step, self.trained, self.evaluated = crash_step, [], []

    def training_step(self, batch):
        if self.global_step == self.crash_step:
            raise Crash
        self.trained.append(batch)
        return self.weight.sum()

    def on_validation_start(self):
        self.evaluated.append([])

    def validation_step(self, batch):
        self.evaluated[-1] += batch["cls"].tolist()

    on_test_start, test_step = on_validation_start, validation_step

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **quiet, **options
    )


def epochs(folder, count):
    loader = Loader(Dataset(folder), 8, shuffle=True)
    return [label for _ in range(count) for label in labels(loader)]


def test_two_killed_ranks_resume_with_each_sample_once():
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert [line for line in result.stdout.splitlines() if "[Gloo]" not in line][-4:] == [
        "2 ranks died of SIGKILL at step 13",
        "the checkpoint of step 10 had trained on 160 samples",
        "3 ranks resumed, and trained on 339",
        "each sample came exactly once",
    ]


@pytest.mark.parametrize("has_val", [False, True])
@pytest.mark.parametrize("way", ["steps", "validation", "epoch end", "max_steps", "exception"])
def test_every_kind_of_checkpoint_resumes_exactly(folder, tmp_path, way, has_val):
    val = pack(tmp_path / "val", 3) if has_val or way == "validation" else None
    # An epoch has 7 steps, so these fall inside one, on its last step and in the next.
    for step in {"validation": [3, 7], "epoch end": [7], "exception": [3, 6, 7]}.get(way, [3, 7, 9]):
        path, first = tmp_path / f"{step}.ckpt", Model(crash_step=None if way == "max_steps" else step)
        when = {
            "steps": {"every_n_train_steps": step},
            "validation": {"save_on_train_epoch_end": False},
            "epoch end": {"save_on_train_epoch_end": True},
        }
        if way == "max_steps":
            (stopped := trainer(max_steps=step)).fit(first, DataModule(folder, val=val, batch_size=8))
            stopped.save_checkpoint(path)
        else:
            saver = OnExceptionCheckpoint(tmp_path, str(step))
            if way in when:
                saver = ModelCheckpoint(tmp_path, str(step), **when[way])
            crashing = trainer(saver, max_epochs=3, val_check_interval=step if way == "validation" else 1.0)
            with pytest.raises(Crash):
                crashing.fit(first, DataModule(folder, val=val, batch_size=8))

        for batch_size, limit in [(8, {}), (20, {}), (5, {"max_steps": 99})]:
            second = Model()
            module = DataModule(folder, val=val, batch_size=batch_size)
            trainer(max_epochs=3, num_sanity_val_steps=0, **limit).fit(second, module, ckpt_path=path)
            assert labels(first.trained + second.trained) == epochs(folder, 3), (step, batch_size, limit)
            assert not val or len(second.evaluated) >= 3 - step // 7, (step, batch_size, limit)


@pytest.mark.parametrize(
    ("when", "resumes"),
    [
        ({"every_n_train_steps": 1}, [(3, 20), (6, 20)]),
        ({"save_on_train_epoch_end": False}, [(2, 27), (3, 20)]),
    ],
)
def test_a_resumed_run_resumes_again(folder, tmp_path, when, resumes):
    def fit(size, path=None):
        saver = ModelCheckpoint(tmp_path / str(len(trained)), "{step}", save_top_k=-1, **when)
        module = DataModule(folder, val=folder, batch_size=size, eval_batch_size=53)
        trainer(saver, max_epochs=3, val_check_interval=2).fit(model := Model(), module, ckpt_path=path)
        return model.trained, Path(saver.dirpath)

    trained = []
    batches, saved = fit(20)
    for step, size in resumes:
        trained += batches[: step - len(trained)]
        batches, saved = fit(size, saved / f"step={step}.ckpt")
    assert labels(trained + batches) == epochs(folder, 3)


class Accumulating(Model):
    """Each sample has a weight, which counts the optimizer's steps on it. `end` comes after so many batches."""

    def __init__(self, end=None, batches=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(53))
        self.end, self.batches, self.steps = end, batches, []

    def training_step(self, batch):
        if self.end == "exception" and len(self.trained) == self.batches:
            self.end = None
            raise Crash
        self.trained.append(batch)
        if self.end == "stop" and len(self.trained) == self.batches:
            self.trainer.should_stop = True
        batch = batch[0] if isinstance(batch, list) else batch
        return -self.weight[batch["cls"]].sum() * self.trainer.accumulate_grad_batches

    def validation_step(self, batch):
        if self.end == "validation" and len(self.trained) == self.batches:
            raise Crash

    def on_before_optimizer_step(self, optimizer):
        self.steps.append(self.weight.grad.nonzero().flatten().tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


@pytest.mark.parametrize(
    ("way", "loaders"), [("validated", 1), ("time", 1), ("exception", 1), ("validation", 1), ("stop", 1), ("time", 2)]
)
def test_a_checkpoint_amid_accumulation_loses_no_gradient(folder, tmp_path, way, loaders):
    def fit(model, *callbacks, size=8, path=None):
        train = [Loader(data, size, shuffle=True) for _ in range(loaders)]
        running = trainer(*callbacks, max_epochs=2, accumulate_grad_batches=3, val_check_interval=1)
        running.fit(model, train[0] if loaders == 1 else train, Loader(data, 53), ckpt_path=path)
        assert model.weight.round().tolist() == [2] * 53 or model.end
        return model

    data = Dataset(folder)
    unbroken = fit(Accumulating())
    # An epoch has 7 batches, and the optimizer steps after 3, 6 and 7 of them.
    for batches, steps in [(2, 0), (4, 1), (8, 3)]:
        saver = {
            "validated": ModelCheckpoint(tmp_path, str(batches), save_on_train_epoch_end=False),
            "time": ModelCheckpoint(tmp_path, str(batches), train_time_interval=datetime.timedelta(0)),
            "stop": ModelCheckpoint(tmp_path, str(batches), save_on_train_epoch_end=True),
        }.get(way, OnExceptionCheckpoint(tmp_path, str(batches)))
        if isinstance(saver, ModelCheckpoint):
            # Of its chances to save, it is to take the one after this batch.
            saver._should_skip_saving_checkpoint = lambda each, last=batches: each.fit_loop.total_batch_idx != last - 1
        with contextlib.suppress(Crash):
            fit(Accumulating(way, batches), saver)
        path = tmp_path / f"{batches}.ckpt"
        assert fit(Accumulating(), path=path).steps == unbroken.steps[steps:], batches
        if loaders == 1:
            fit(Accumulating(), size=20, path=path)


@pytest.mark.parametrize("end", ["exception", "stop"])
@pytest.mark.parametrize("batches", [2, 4, 8])
def test_a_trainer_that_ended_amid_accumulation_goes_on_and_saves_without_a_loss(folder, tmp_path, end, batches):
    options = {"max_epochs": 2, "accumulate_grad_batches": 3}
    running, model, module = trainer(**options), Accumulating(end, batches), DataModule(folder, batch_size=8)
    with contextlib.suppress(Crash):
        running.fit(model, module)
    running.save_checkpoint(tmp_path / "x.ckpt")
    running.should_stop = False
    running.fit(model, module)
    trainer(**options).fit(resumed := Accumulating(), DataModule(folder, batch_size=8), ckpt_path=tmp_path / "x.ckpt")
    assert model.weight.round().tolist() == resumed.weight.round().tolist() == [2] * 53


def test_a_loader_serves_on_after_a_resume_that_had_nothing_left_to_do(folder, tmp_path):
    loader, saver = Loader(Dataset(folder), 8), ModelCheckpoint(tmp_path, "x", save_on_train_epoch_end=False)
    trainer(saver, max_epochs=1).fit(Model(), loader, Loader(Dataset(folder), 53))
    trainer(max_epochs=1).fit(model := Model(), loader, ckpt_path=tmp_path / "x.ckpt")
    assert (model.trained, labels(loader)) == ([], list(range(53)))


def test_a_trainer_goes_on_across_fits_and_reloads_and_a_new_one_starts_over(folder):
    module, model = DataModule(folder, batch_size=8), Model()
    running = trainer(max_steps=3, max_epochs=2, reload_dataloaders_every_n_epochs=1)
    running.fit(model, module)
    running.fit_loop.epoch_loop.max_steps = 10
    running.fit(model, module)
    assert labels(model.trained) == epochs(folder, 2)[: 53 + 24]
    trainer(max_epochs=1).fit(fresh := Model(), module)
    assert labels(fresh.trained) == epochs(folder, 1)


def test_a_limit_on_batches_ends_the_epoch_also_after_a_resume(folder, tmp_path):
    (first := trainer(max_epochs=1, limit_train_batches=2)).fit(Model(), DataModule(folder, batch_size=8))
    first.save_checkpoint(tmp_path / "x.ckpt")
    module, model = DataModule(folder, batch_size=8), Model()
    trainer(max_epochs=2, limit_train_batches=2).fit(model, module, ckpt_path=tmp_path / "x.ckpt")
    assert labels(model.trained) == epochs(folder, 2)[53 : 53 + 16]


class Subclass(Loader):
    def __init__(self, data, size, shuffle=False):
        super().__init__(data, size, shuffle=shuffle)

    def __iter__(self):
        yield from super().__iter__()

    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


@pytest.mark.parametrize("kind", [Loader, Subclass])
@pytest.mark.parametrize("way", ["steps", "exception", "max_steps"])
def test_a_plain_loader_resumes_too_with_any_global_batch_size(folder, tmp_path, way, kind):
    first, data = Model(crash_step=3), Dataset(folder)
    if way == "max_steps":
        (stopped := trainer(max_steps=3)).fit(first, kind(data, 8, shuffle=True))
        stopped.save_checkpoint(tmp_path / "x.ckpt")
    else:
        savers = {"steps": ModelCheckpoint(tmp_path, "x", every_n_train_steps=3)}
        with pytest.raises(Crash):
            trainer(savers.get(way, OnExceptionCheckpoint(tmp_path, "x")), max_epochs=2).fit(
                first, kind(data, 8, shuffle=True)
            )
    for size, count in [(8, 2), (20, 1), (5, 2)]:
        trainer(max_epochs=count).fit(second := Model(), kind(data, size, shuffle=True), ckpt_path=tmp_path / "x.ckpt")
        assert labels(first.trained + second.trained) == epochs(folder, count)


def test_a_checkpoint_with_only_lightnings_own_record_of_the_loader_resumes(folder, tmp_path):
    (stopped := trainer(max_steps=3)).fit(model := Model(), Loader(Dataset(folder), 8, shuffle=True))
    stopped.save_checkpoint(path := tmp_path / "x.ckpt")
    del (checkpoint := torch.load(path))["tensorway_loaders"]
    torch.save(checkpoint, path)
    trainer(max_epochs=2).fit(model, Loader(Dataset(folder), 5, shuffle=True), ckpt_path=path)
    assert labels(model.trained) == epochs(folder, 2)


def test_a_model_that_counts_its_steps_before_the_restore_resumes(folder, tmp_path):
    class Scheduled(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    (stopped := trainer(max_steps=9)).fit(model := Scheduled(), Loader(Dataset(folder), 8, shuffle=True))
    stopped.save_checkpoint(tmp_path / "x.ckpt")
    trainer(max_epochs=3).fit(model, Loader(Dataset(folder), 8, shuffle=True), ckpt_path=tmp_path / "x.ckpt")
    assert labels(model.trained) == epochs(folder, 3)


def test_several_training_loaders_resume(folder, tmp_path):
    def loaders():
        return {seed: Loader(Dataset(folder), 8, shuffle=True, seed=int(seed)) for seed in "01"}

    (stopped := trainer(max_steps=3)).fit(model := Model(), loaders())
    stopped.save_checkpoint(tmp_path / "x.ckpt")
    trainer(max_epochs=2).fit(model, loaders(), ckpt_path=tmp_path / "x.ckpt")
    assert labels(batches["0"] for batches in model.trained) == epochs(folder, 2)


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size"])
def test_a_training_loader_that_has_run_out_before_another_resumes(folder, tmp_path, mode):
    def loaders():
        return CombinedLoader([Loader(data, 8, shuffle=True) for data in datasets], mode)

    def seen(model):
        return [[batch and batch["cls"].tolist() for batch in step] for step in model.trained]

    datasets, path = [Dataset(folder), Dataset(pack(tmp_path / "short", 20))], tmp_path / "x.ckpt"
    trainer(max_epochs=2).fit(unbroken := Model(), loaders())
    for step, saver in [
        (3, ModelCheckpoint(tmp_path, "x", every_n_train_steps=3)),
        (4, OnExceptionCheckpoint(tmp_path, "x")),
        (7, ModelCheckpoint(tmp_path, "x", save_on_train_epoch_end=True)),
    ]:
        with pytest.raises(Crash):
            trainer(saver, max_epochs=2).fit(first := Model(crash_step=step), loaders())
        trainer(max_epochs=2).fit(second := Model(), loaders(), ckpt_path=path)
        assert seen(first) + seen(second) == seen(unbroken), step
        path.unlink()


@pytest.mark.parametrize("step", [3, 6, 7])
def test_a_batch_that_failed_on_its_way_to_the_device_is_not_skipped(folder, tmp_path, step):
    class Failing(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            if self.global_step == step:
                raise Crash
            return batch

    with pytest.raises(Crash):
        trainer(OnExceptionCheckpoint(tmp_path, "x"), max_epochs=2).fit(
            first := Failing(), DataModule(folder, batch_size=8)
        )
    trainer(max_epochs=2).fit(second := Model(), DataModule(folder, batch_size=8), ckpt_path=tmp_path / "x.ckpt")
    assert labels(first.trained + second.trained) == epochs(folder, 2)


def test_a_validation_that_was_interrupted_twice_is_done_whole_and_no_epoch_repeats(folder, tmp_path):
    class Failing(Model):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 2:
                raise Crash

    module, options = DataModule(folder, val=folder, batch_size=8), {"max_epochs": 2, "num_sanity_val_steps": 0}
    first, path = Failing(), tmp_path / "x.ckpt"
    for earlier in (None, path):
        with pytest.raises(Crash):
            trainer(OnExceptionCheckpoint(tmp_path, "x"), **options).fit(first, module, ckpt_path=earlier)
    trainer(**options).fit(second := Model(), module, ckpt_path=path)
    assert labels(first.trained + second.trained) == epochs(folder, 2)
    assert second.evaluated == [list(range(53))] * 2


def test_a_trainer_with_the_callback_pickles_and_trains_on_other_loaders_as_ever():
    running, model = pickle.loads(pickle.dumps(trainer(max_epochs=2))), Model()
    assert [type(each).__name__ for each in running.callbacks] == ["LoaderPosition"]
    running.fit(model, torch.utils.data.DataLoader([{"cls": number} for number in range(5)], 2))
    assert labels(model.trained) == [*range(5)] * 2


def test_fabric_resumes_in_a_later_epoch_and_goes_on_from_it(folder, tmp_path):
    def prepared():
        return fabric.setup_dataloaders(Loader(Dataset(folder), 8, shuffle=True))

    fabric = lightning.Fabric(accelerator="cpu")
    next(iter(loader := prepared()))
    seen = labels(loader) + labels(loader) + labels(itertools.islice(loader, 3))
    fabric.save(tmp_path / "x.ckpt", {"loader": loader})
    fabric.load(tmp_path / "x.ckpt", {"loader": (loader := prepared())})
    assert seen + labels(loader) + labels(loader) == epochs(folder, 4)
    loader.sampler.set_epoch(0)
    assert labels(loader) == epochs(folder, 1)


@pytest.mark.parametrize("kind", [Loader, Subclass])
@pytest.mark.parametrize(("limit", "count"), [(None, 53), (3, 24)])
def test_plain_loaders_lose_nothing_to_a_look_the_sanity_check_or_a_limit(folder, limit, count, kind):
    train, val, model = kind(Dataset(folder), 8, shuffle=True), kind(Dataset(folder), 8), Model()
    next(iter(train))
    trainer(max_epochs=1, val_check_interval=3, limit_val_batches=limit).fit(model, train, val)
    assert labels(model.trained) == epochs(folder, 1)
    assert model.evaluated == [list(range(16)), *[list(range(count))] * 2]
    assert labels(trainer().predict(model, val)) == list(range(53))


def test_each_evaluation_has_each_sample_once_even_after_the_sanity_check(folder):
    module, model = DataModule(folder, val=folder, test=folder, predict=folder, batch_size=8), Model()
    running = trainer(max_epochs=1, val_check_interval=3)
    running.fit(model, module)
    running.validate(model, module, verbose=False)
    running.test(model, module, verbose=False)
    assert model.evaluated == [list(range(16)), *[list(range(53))] * 4]
    assert labels(running.predict(model, module)) == list(range(53))


def test_a_missing_split_is_named(folder):
    with pytest.raises(UsageError, match="no test data"):
        trainer().test(Model(), DataModule(folder, batch_size=8))


def test_a_checkpoint_serves_only_a_resumed_fit_on_the_same_data(folder, tmp_path):
    (first := trainer(max_steps=2)).fit(Model(), DataModule(folder, batch_size=8))
    first.save_checkpoint(tmp_path / "x.ckpt")
    module, model = DataModule(folder, test=folder, batch_size=8), Model()
    trainer().test(model, module, ckpt_path=tmp_path / "x.ckpt", verbose=False)
    trainer(max_epochs=1).fit(model, module)
    assert labels(model.trained) == epochs(folder, 1)
    other = DataModule(pack(tmp_path / "other", 52), batch_size=8)
    with pytest.raises(UsageError, match="other data"):
        trainer(max_epochs=1).fit(Model(), other, ckpt_path=tmp_path / "x.ckpt")
