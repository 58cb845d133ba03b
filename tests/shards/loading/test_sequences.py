import io
import json
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from tensorway import UsageError
from tensorway.shards import Dataset, Loader, Mix, SampleError, Sequences, ShardError, Writer


def write(folder, documents):
    with Writer(folder, max_samples=7) as out:
        for number, tokens in enumerate(documents):
            out.write({"__key__": f"d{number}", "npy": tokens})
    return Dataset(folder)


def packed(documents, length, eos):
    """The plain way, a token at a time."""
    tokens = [(int(token), not at) for each in documents for at, token in enumerate([*each, *[eos][: eos is not None]])]
    sequences = []
    for start in range(0, len(tokens) - length + 1, length):
        row, positions = tokens[start : start + length], [0]
        for _, is_first in row[1:]:
            positions.append(0 if is_first else positions[-1] + 1)
        sequences.append({"input_ids": [token for token, _ in row], "position_ids": positions})
    return sequences


def plain(samples):
    return [{name: value.tolist() for name, value in sample.items()} for sample in samples]


@pytest.mark.parametrize("seed", range(40))
def test_each_token_comes_once_with_its_place_in_its_document(tmp_path, seed):
    chance = random.Random(seed)
    length, eos = chance.choice([chance.randint(1, 20), 200]), chance.choice([None, 0, 70_000])
    sizes = [chance.choice([0, 1, length, chance.randint(1, 170)]) for _ in range(chance.randint(1, 30))] + [length]
    dtypes = chance.sample(["u1", "u2", "i2", "u4", ">i4", "i8", "u8"], chance.choice([1, 1, 3]))
    documents = [np.array([chance.randint(1, 255) for _ in range(size)], chance.choice(dtypes)) for size in sizes]
    if seed % 3 == 0:
        (tmp_path / "a.jsonl").write_text("".join(json.dumps({"ids": each.tolist()}) + "\n" for each in documents))
        data = Sequences(Dataset(tmp_path / "a.jsonl"), length, field="ids", eos=eos)
    elif seed % 3 == 1:
        data = Sequences(write(tmp_path / "tars", documents), length, eos=eos)
    else:
        documents, eos = [each for each in documents if len(each)], 0
        flat = np.concatenate([[*map(int, each), eos] for each in documents]).astype(dtypes[0])
        for number, part in enumerate(np.split(flat, sorted(chance.choices(range(len(flat)), k=2)))):
            np.save(tmp_path / f"{number}.npy", part) if seed % 2 else part.tofile(tmp_path / f"{number}.bin")
        data = Sequences(tmp_path / "[012].*", length, eos=eos, dtype=dtypes[0])

    expected = packed(documents, length, eos)
    assert len(data) == len(expected)
    assert plain(data) == plain(pickle.loads(pickle.dumps(data))) == expected
    numbers = chance.choices(range(-len(data), len(data)), k=9)
    assert plain(data.__getitems__(numbers)) == [expected[number] for number in numbers]
    batches = list(Loader(data, 3, shuffle=True))
    assert {value.dtype for batch in batches for value in batch.values()} == {torch.int64}
    rows = [dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True)]
    assert sorted(map(str, plain(rows))) == sorted(map(str, expected))
    with pytest.raises(IndexError):
        data[len(data)]


def test_sequences_are_made_of_a_mix_and_of_sequences(tmp_path):
    one, other = (write(tmp_path / str(first), np.arange(first, first + 60).reshape(-1, 5)) for first in (0, 100))
    mix = Mix([(one, 2), (other, 1)], samples=15)
    assert plain(data := Sequences(mix, 8, eos=999)) == packed([sample["npy"] for sample in mix], 8, 999)
    assert plain(Sequences(data, 5, field="input_ids")) == packed([sample["input_ids"] for sample in data], 5, None)


@pytest.mark.parametrize("seed", range(12))
def test_sequences_of_a_mix_go_on_through_its_documents_in_later_epochs(tmp_path, seed):
    chance = random.Random(seed)
    one, two, three = (
        write(tmp_path / str(first), [np.full(chance.choice([0, 1, 4, 9]), first + n) for n in range(count)])
        for first, count in [(100, 41), (200, 7), (300, 13)]
    )
    mix = Mix([(one, 2), (Mix([(two, chance.random()), (three, 1)]), 1), (two, 0.5)], samples=chance.randint(15, 30))
    endless = Loader(mix, 100, collate_fn=list, rewind=False)
    documents = [sample["npy"] for _ in range(20) for batch in endless for sample in batch]
    eos = chance.choice([None, 0])
    data, expected = Sequences(mix, 5, eos=eos), packed(documents, 5, eos)
    if seed % 3 == 1:
        data = Mix([(data, 1)])
    elif seed % 3 == 2:
        data = Sequences(data, 3, field="input_ids")
        expected = packed([sample["input_ids"] for sample in expected], 3, None)
    loader = Loader(data, 4, shuffle=True, window=chance.choice([None, "1MiB"]), collate_fn=plain)
    for epoch in range(4):
        seen = [sample for batch in loader for sample in batch]
        assert sorted(map(str, seen)) == sorted(map(str, expected[epoch * len(data) :][: len(data)]))


def test_sequences_of_a_vast_mix_need_only_the_indexes_of_its_sources(tmp_path):
    one, other = (write(tmp_path / str(first), np.arange(first, first + 60).reshape(-1, 5)) for first in (0, 100))
    data = Sequences(Mix([(one, 1), (other, 1)], samples=24 * 10**9), 10)
    assert len(data) == 12 * 10**9
    assert data[-1]["input_ids"].tolist() == [*range(55, 60), *range(155, 160)]


def test_the_tokens_are_read_once_for_the_index(tmp_path, server):
    write(tmp_path / "tars", np.arange(600).reshape(-1, 20))
    np.save(tmp_path / "flat.npy", np.arange(100_000))
    data = Dataset(f"{server.url}/tars/")
    Sequences(data, 16), Sequences(f"{server.url}/flat.npy", 16)
    server.log.clear()
    assert len(Sequences(data, 7, eos=1)) == 90
    assert not server.shard_requests()
    flat = Sequences(f"{server.url}/flat.npy", 16)
    assert flat[5000]["input_ids"].tolist() == list(range(80_000, 80_016))
    assert sum(server.shard_requests()) < 20_000


def test_another_tokenizer_gets_an_index_of_its_own(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "to be"}\n{"text": "or not"}\n')
    for tokenize in (lambda text: list(text.encode()), lambda text: list(map(len, text.split()))):
        data = Sequences(Dataset(tmp_path / "a.jsonl", decode={"text": tokenize}), 2, field="text")
        assert plain(data) == packed(map(tokenize, ["to be", "or not"]), 2, None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"ids": "words"}, "is a str.*Tokenize"),
        ({"ids": [0.5]}, "float64"),
        ({"ids": [[1], [2]]}, r"shape \(2, 1\)"),
        ({"ids": [1, None]}, "object"),
        ({"ids": None}, "NoneType"),
        ({"tokens": [1]}, "has no 'ids'.*'tokens'"),
    ],
)
def test_what_is_no_list_of_tokens_is_named_before_training(tmp_path, row, message):
    (tmp_path / "a.jsonl").write_text('{"ids": [1, 2]}\n' + json.dumps(row))
    with pytest.raises(SampleError, match=f"'a/1' of .*a.jsonl.*{message}"):
        Sequences(Dataset(tmp_path / "a.jsonl"), 2, field="ids")


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("a.bin", {}, UsageError, "Pass dtype"),
        ("a.bin", {"dtype": "uint32"}, ShardError, "no whole number of uint32"),
        ("a.bin", {"dtype": "float16"}, UsageError, "whole numbers"),
        ("a.bin", {"dtype": "uint16", "eos": 100_000}, UsageError, "eos is 100000"),
        ("a.bin", {"dtype": "uint16", "length": 10}, UsageError, "9 tokens, too few"),
        ("a.npy", {"dtype": "uint16"}, UsageError, "holds int64"),
        ("cut.npy", {}, ShardError, "cut or damaged"),
        ("data", {}, UsageError, r"pass Dataset\(source\)"),
    ],
)
def test_a_flat_file_is_never_guessed_at(tmp_path, folder, name, options, error, message):
    np.arange(9, dtype="u2").tofile(tmp_path / "a.bin")
    np.save(tmp_path / "a.npy", np.arange(9))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-8])
    with pytest.raises(error, match=message):
        Sequences(tmp_path / name, **{"length": 2, **options})


def test_damage_to_a_flat_file_does_not_reach_training(tmp_path):
    np.arange(64, dtype="u2").tofile(path := tmp_path / "a.bin")
    data = Sequences(path, 8, dtype="uint16")
    state = Loader(data, 1).state_dict()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"\x40", 71)
    os.utime(path, (1, 1))
    for opened in (data, Sequences(path, 8, dtype="uint16")):
        with pytest.raises(ShardError, match=r"a.bin at offset 64 differ.*delete") as refusal:
            opened[4]
    Path(str(refusal.value).rpartition("delete ")[2][:-1]).unlink()
    with pytest.raises(UsageError, match="other data"):
        Loader(Sequences(path, 8, dtype="uint16"), 1).load_state_dict(state)
    os.truncate(path, 100)
    with pytest.raises(ShardError, match="was cut"):
        data[7]


def test_a_failure_names_the_sequence_and_its_document(tmp_path):
    data = Mix([(Sequences(write(tmp_path, np.arange(40).reshape(-1, 4)), 8), 1)])
    with pytest.raises(SampleError, match=r"sequence 4, which starts in the sample 'd8' of .*000001.tar"):
        list(Loader(data, 2, transform=lambda sample: 1 // int(sample["input_ids"][0] - 32)))


def test_the_users_decoder_makes_the_tokens_of_a_compound_suffix(tmp_path):
    with Writer(tmp_path) as out:
        out.write({"__key__": "a", "tokens.npy": np.arange(4)})
    data = Dataset(tmp_path, decode={"npy": lambda stored: np.load(io.BytesIO(stored)) + 100})
    assert Sequences(data, 4, field="tokens.npy")[0]["input_ids"].tolist() == [100, 101, 102, 103]


@pytest.mark.parametrize(("start", "dtype"), [((20240520, 1), "<u2"), ((20240801, 7), "<u4")])
def test_the_header_of_llm_c_is_no_tokens(tmp_path, start, dtype):
    content = np.array([*start, 8, *[0] * 253], "<i4").tobytes() + np.arange(8, dtype=dtype).tobytes()
    (path := tmp_path / "train.bin").write_bytes(content)
    for options in ({}, {"dtype": dtype}):
        assert [each["input_ids"] for each in plain(Sequences(path, 4, **options))] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    path.write_bytes(content[:-4])
    with pytest.raises(ShardError, match="cut or damaged"):
        Sequences(path, 4)
