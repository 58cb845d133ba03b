import fcntl
import fractions
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import webdataset

from tensorway import UsageError
from tensorway.compat.webdatamodule import PickledDataWDS, Split, WebDataModule, pickles_to_tars
from tensorway.shards import Dataset, ShardError

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = [f"s.{number}" for number in range(10)]


@pytest.fixture
def pickles(tmp_path):
    folder = tmp_path / "pickles"
    folder.mkdir()
    for number, name in enumerate(NAMES):
        (folder / f"{name}.x.pyd").write_bytes(pickle.dumps(torch.tensor(number)))
        (folder / f"{name}.y.pyd").write_bytes(pickle.dumps(fractions.Fraction(number, 3)))
    return folder


@pytest.fixture
def tars(pickles, tmp_path):
    pickles_to_tars(pickles, NAMES, ["x.pyd", "y.pyd"], tmp_path / "100% [tars]", "w", min_num_shards=3)
    return tmp_path / "100% [tars]"


def module(tars, suffixes="x.pyd", **settings):
    made = WebDataModule(
        suffixes, dict.fromkeys(Split, str(tars)), "w", **{k: dict.fromkeys(Split, v) for k, v in settings.items()}
    )
    made.setup("fit")
    return made


def values(made):
    return [sample[0].item() for sample in made._dataset[Split.train]]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_packing_follows_the_contract(tars):
    assert [len(Dataset(path)) for path in sorted(tars.glob("w-00000?.tar"))] == [3, 3, 3, 1]
    assert [sample["__key__"] for sample in Dataset(tars, decode=False)] == [f"s-{number}" for number in range(10)]


def test_packing_again_gives_the_same_bytes_and_no_stale_shard(pickles, tars):
    before = contents(tars)
    pickles_to_tars(pickles, NAMES, "x.pyd", tars, "w", min_num_shards=99)
    assert [len(Dataset(path)) for path in tars.glob("*.tar")] == [1] * 10
    pickles_to_tars(pickles, NAMES, (each for each in ("x.pyd", "y.pyd")), tars, "w", min_num_shards=3)
    assert contents(tars) == before


def test_nodes_that_pack_into_one_folder_take_turns(pickles, tars, monkeypatch):
    before, flock, has_asked = contents(tars), fcntl.flock, threading.Event()

    def watched(descriptor, operation):
        if not operation & fcntl.LOCK_NB:
            has_asked.set()
        flock(descriptor, operation)

    def pack(*arguments):
        pickles_to_tars(pickles, NAMES, ["x.pyd", "y.pyd"], tars, "w", *arguments, min_num_shards=3)

    def start_another(key, members):
        if not others:
            monkeypatch.setattr(fcntl, "flock", watched)
            others.append(pool.submit(pack))
            others[0].add_done_callback(lambda _: has_asked.set())
            has_asked.wait()
        return {"__key__": key, **members}

    others = []
    with ThreadPoolExecutor(1) as pool:
        pack(start_another)
        others[0].result()
    assert contents(tars) == before


def test_a_prefix_reads_only_its_own_shards(pickles, tars):
    pickles_to_tars(pickles, NAMES, "x.pyd", tars, "w-extra")
    assert values(module(tars)) == list(range(10))


def test_a_function_makes_the_sample(pickles, tars):
    pickles_to_tars(pickles, NAMES[:1], "x.pyd", tars, "w", lambda key, data: {"__key__": key, "json": list(data)})
    assert list(Dataset(tars)) == [{"__key__": "s-0", "json": ["x.pyd"]}]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input_suffix": 3}, TypeError, "input_suffix"),
        ({"min_num_shards": 0}, ValueError, "min_num_shards"),
        ({"input_prefix_subset": [*NAMES, "absent"]}, RuntimeError, "absent"),
        ({"func_output_data": lambda key, data: 1 / 0}, RuntimeError, "s.0"),
    ],
)
def test_a_failed_packing_changes_nothing(pickles, tars, change, error, message):
    before, good = contents(tars), {"input_prefix_subset": NAMES, "input_suffix": "x.pyd", "min_num_shards": 5}
    with pytest.raises(error, match=message):
        pickles_to_tars(pickles, dir_output=tars, output_prefix="w", **{**good, **change})
    assert contents(tars) == before


@pytest.mark.parametrize(
    "options",
    [
        {"shardshuffle": 100, "seed": 3, "nodesplitter": webdataset.split_by_node},
        {"shardshuffle": 100, "detshuffle": True, "seed": 3},
        {"select_files": lambda name: "-3" not in name, "rename_files": lambda name: name.replace("s-", "t-")},
    ],
)
def test_samples_are_those_of_webdatasets_own_pipeline(tars, options):
    def stages():
        return [webdataset.shuffle(4, rng=random.Random(1)), lambda source: (pair[::-1] for pair in source)]

    theirs = webdataset.WebDataset(sorted(map(str, tars.glob("*.tar"))), **options)
    theirs = theirs.decode().extract_keys("*.x.pyd", "*.y.pyd").compose(*stages())
    ours = module(tars, iter(["x.pyd", "y.pyd"]), kwargs_wds=options, pipeline_wds=stages())._dataset[Split.train]
    assert [list(ours), list(ours)] == [list(theirs), list(theirs)]


def test_each_loader_is_new_and_follows_the_settings_of_the_moment(tars):
    settings = {"num_workers": 2}
    made = module(
        tars,
        pipeline_wds=lambda source: (sample[0] for sample in source),
        pipeline_prebatch_wld=webdataset.batched(5, collation_fn=torch.vstack),
        kwargs_wld=settings,
        invoke_wds=[("repeat", {"nepochs": 2})],
        invoke_wld=[("with_epoch", {"nbatches": 4})],
    )
    assert made._kwargs_wld[Split.train] is settings
    assert made.train_dataloader() is not made.train_dataloader()
    batches = list(made.train_dataloader())
    assert [batch.shape for batch in batches] == [(5, 1)] * 4
    assert sorted(torch.cat(batches).ravel().tolist()) == sorted([*range(10)] * 2)
    settings["num_workers"] = 5
    loader = made.train_dataloader()
    with pytest.raises(ValueError, match="have fewer shards than workers"):
        list(loader)


def test_each_stage_builds_its_splits(pickles, tmp_path):
    names = dict(zip(Split, [NAMES[:6], NAMES[6:8], NAMES[8:]], strict=True))
    for stage, splits in {"fit": "train val", "validate": "val", "test": "test", "predict": "test"}.items():
        made = PickledDataWDS(pickles, names, "x.pyd", {split: tmp_path / split.name for split in Split}, n_tars_wds=2)
        made.prepare_data()
        made.setup(stage)
        assert [split.name for split in made._dataset] == splits.split()
    assert [sample[0].tolist() for sample in made.predict_dataloader()] == [[8], [9]]
    with pytest.raises(NotImplementedError):
        made.setup("tune")
    with pytest.raises(TypeError, match="suffix_keys_wds"):
        WebDataModule(3, {})


def test_splits_with_other_names_cannot_share_a_folder(pickles, tmp_path):
    def prepare(train, val):
        folders = {Split.train: tmp_path / "tars", Split.val: f"{tmp_path}/tars/"}
        PickledDataWDS(pickles, {Split.train: train, Split.val: val}, "x.pyd", folders).prepare_data()

    prepare(NAMES, NAMES)
    with pytest.raises(UsageError, match="its own folder"):
        prepare(NAMES[:6], NAMES[6:])
    assert len(Dataset(tmp_path / "tars")) == 10


def test_a_cut_shard_stops_setup_unless_a_handler_passes_over_it(tars):
    path = tars / "w-000001.tar"
    path.write_bytes(path.read_bytes()[:1024])
    with pytest.raises(ShardError, match=r"w-000001.tar cannot be read at offset 1024"):
        module(tars)
    assert values(module(tars, kwargs_wds={"handler": webdataset.ignore_and_continue})) == [0, 1, 2, 6, 7, 8, 9]
