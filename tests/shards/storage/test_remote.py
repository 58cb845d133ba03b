import email.utils
import gzip
import pickle
import time
import types

import fsspec
import numpy as np
import pytest
from shards.helpers import Server, flip, labels, pack, sample, tar_bytes

import tensorway
from support import eventually, listed, run
from tensorway.shards import Dataset, Loader, Sequences, ShardError, Writer

ALL = list(map(sample, range(53)))
PATTERN = "/data/shard-{000000..000005}.tar"


@pytest.mark.parametrize("source", [PATTERN, "/data/", "/data/*.tar", f"{PATTERN}?signature=a*b"])
def test_urls_give_the_same_samples(server, folder, source):
    assert list(Dataset(server.url + source)) == ALL


def test_other_file_systems_and_a_mix_with_local_shards(folder, tmp_path):
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for path in sorted(folder.glob("*.tar"))[1:]:
        memory.pipe(f"{root}/{path.name}", path.read_bytes())
    try:
        assert list(Dataset(root)) == list(Dataset(f"{root}/*.tar")) == ALL[10:]
        mixed = Dataset([folder / "shard-000000.tar", root])
        assert labels(Loader(mixed, 7, shuffle=True)) == labels(Loader(Dataset(folder), 7, shuffle=True))
    finally:
        memory.rm(root, recursive=True)


def test_reads_are_ranged_and_merged(server, folder):
    data = Dataset(server.url + PATTERN)
    assert max(server.shard_requests()) <= 512
    server.log.clear()
    assert data[25] == ALL[25]
    assert server.shard_requests() == [1538]
    server.log.clear()
    assert sorted(labels(Loader(data, 4, shuffle=True))) == list(range(53))
    assert len(server.shard_requests()) == 6


def test_the_next_read_is_fetched_ahead_and_no_more(server, folder, monkeypatch):
    monkeypatch.setattr("tensorway.shards.storage.reader.LARGE_READ_BYTES", 1)
    reader, asked = Dataset(server.url + PATTERN)._reader, []
    server.log.clear()
    batches = reader.stream(asked.append(number) or np.array([number]) for number in range(53))
    next(batches)
    # What was never taken from the order cannot be fetched later.
    assert asked == [0, 1]
    eventually(lambda: len(server.shard_requests()) == 2)


def test_a_file_system_that_opens_files_does_not_read_ahead(folder):
    fetched = []

    class File(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(len(data := (folder / self.path).read_bytes()[start:end]))
            return data

    class System(fsspec.AbstractFileSystem):
        protocol = "opening"

        def ls(self, path, detail=True, **options):
            return [
                {"name": each.name, "size": each.stat().st_size, "type": "file", "etag": "1"}
                for each in folder.iterdir()
            ]

        def _open(self, path, mode, **options):
            return File(self, path, mode, **options)

    fsspec.register_implementation("opening", System, clobber=True)
    data = Dataset("opening://shard-000000.tar")
    fetched.clear()
    assert (data[1], fetched) == (ALL[1], [1537])


def test_a_server_that_asks_for_a_pause_gets_one_within_a_limit(server, folder, monkeypatch):
    data, pauses = Dataset(server.url + PATTERN), []
    monkeypatch.setattr("tenacity.nap.time", types.SimpleNamespace(sleep=pauses.append))
    for server.retry_after in ("7", "86400", email.utils.formatdate(time.time() + 3600, usegmt=True), "soon"):
        server.faults.append(429)
        assert data[0] == ALL[0]
    assert pauses == pytest.approx([7, 60, 60, 0], abs=0.1)


def test_the_proxy_variables_are_followed(server, folder, monkeypatch, tmp_path):
    with Server(tmp_path) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert list(Dataset(server.url + PATTERN)) == ALL
        assert (bool(proxy.log), server.log) == (True, [])


def test_a_damaged_value_in_the_cache_is_fetched_again(server, folder, cache, monkeypatch):
    with monkeypatch.context() as patch:
        put = type(cache).put
        patch.setattr(
            type(cache),
            "put",
            lambda self, keys, values: put(self, keys, [bytes(sum(map(len, each))) for each in values]),
        )
        list(Dataset(server.url + PATTERN, cache=cache))
    assert list(Dataset(server.url + PATTERN, cache=cache)) == ALL


def test_a_shard_with_no_index_is_scanned_once_for_each_version(server, tmp_path):
    for text in ("one", "three"):
        (tmp_path / "x.tar").write_bytes(tar_bytes([("a.txt", text.encode())]))
        (tmp_path / "y.tgz").write_bytes(gzip.compress(tar_bytes([("b.txt", text.encode())])))
        assert [each["txt"] for each in Dataset(server.url + "/{x.tar,y.tgz}")] == [text, text]
        server.log.clear()
        Dataset(server.url + "/{x.tar,y.tgz}")
        assert not server.log


def test_a_server_without_ranges_has_its_shards_downloaded_once(server, folder):
    server.has_ranges = False
    assert list(Dataset(server.url + PATTERN)) == ALL
    server.log.clear()
    assert list(Dataset(server.url + PATTERN)) == ALL
    assert not server.log


def test_a_server_without_ranges_has_its_tokens_downloaded_once(server, tmp_path):
    server.has_ranges = False
    np.save(tmp_path / "tokens.npy", np.arange(20_000, dtype=np.uint16))
    assert Sequences(f"{server.url}/tokens.npy", 4)[4999]["input_ids"].tolist() == [19996, 19997, 19998, 19999]


def test_workers_share_one_download_into_a_local_cache(server, folder):
    url = f"simplecache::{server.url}{PATTERN}"
    Dataset(url)
    fsspec.get_filesystem_class("simplecache").clear_instance_cache()
    server.log.clear()
    assert sorted(labels(Loader(Dataset(url), 4, shuffle=True, num_workers=2))) == list(range(53))
    assert len(server.shard_requests()) == 6


def test_passing_faults_are_retried_and_lasting_ones_named(server, folder):
    url = f"{server.url}/data/shard-000001.tar?signature=secret"
    server.faults += [503, 503, 500]
    data = Dataset(url)
    server.faults += [503, "cut", 429]
    assert data[3] == ALL[13]
    server.faults += [503] * 6
    with pytest.raises(ShardError, match=r"Cannot read .*shard-000001.tar at offset 6144: .*503") as caught:
        data[3]
    assert "secret" not in str(caught.value)
    server.faults += [403, 500]
    with pytest.raises(ShardError, match="403"):
        data[3]
    assert server.faults.pop() == 500
    with pytest.raises(ShardError, match=r"Cannot read .*missing.tar: .*404"):
        Dataset(f"{server.url}/missing.tar")


def test_a_cut_remote_shard_is_named_at_once(server, folder):
    path = folder / "shard-000002.tar"
    path.write_bytes(path.read_bytes()[:4096])
    with pytest.raises(ShardError, match=r"shard-000002.tar cannot be read at offset 4096"):
        Dataset(server.url + PATTERN)


def test_a_damaged_remote_sample_is_never_delivered(server, folder):
    flip(folder / "shard-000000.tar", 2048 + 600)
    with pytest.raises(ShardError, match=r"shard-000000.tar differs from its index at offset 2560"):
        list(Dataset(server.url + PATTERN))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_second_epoch_fetches_nothing(server, folder, cache, workers):
    loader = Loader(Dataset(server.url + PATTERN, cache=cache), 4, shuffle=True, num_workers=workers)
    assert sorted(labels(loader)) == list(range(53))
    assert server.shard_requests()
    server.log.clear()
    assert sorted(labels(loader)) == list(range(53))
    assert list(pickle.loads(pickle.dumps(loader.dataset))) == list(Dataset(server.url + PATTERN, cache=cache)) == ALL
    assert not server.log


def test_spawned_workers_share_the_cache(server, folder, node):
    data = Dataset(server.url + PATTERN, cache=node.address)
    assert labels(Loader(data, 20, num_workers=1, multiprocessing_context="spawn")) == list(range(53))
    server.log.clear()
    assert (list(data), server.log) == (ALL, [])


@pytest.mark.parametrize("has_etags", [True, False])
def test_the_cache_tells_urls_and_versions_apart(server, tmp_path, node, has_etags):
    server.has_etags = has_etags
    for split, text in [("train", "a"), ("val", "b"), ("train", "c")]:
        with Writer(tmp_path / split, prefix="s") as out:
            out.write({"__key__": "k", "txt": text})
        assert Dataset(f"{server.url}/{split}/s-000000.tar", cache=node.address)[0]["txt"] == text


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_dead_node_costs_its_share_once_or_with_replicas_nothing(server, folder, start_node, monkeypatch, replicas):
    monkeypatch.setattr("tensorway.shards.storage.remote.MAX_GAP_BYTES", -1 << 20)
    nodes = [start_node() for _ in range(3)]
    data = Dataset(server.url + PATTERN, cache=listed(nodes), replicas=replicas)
    server.log.clear()
    assert list(data) == ALL
    whole = len(server.log)
    nodes[0].kill()
    server.log.clear()
    assert list(data) == ALL
    assert 0 < len(server.log) < whole * 0.7 if replicas == 1 else not server.log
    server.log.clear()
    assert (list(pickle.loads(pickle.dumps(data))), server.log) == (ALL, [])


def test_replicas_are_not_ignored_without_an_address(folder):
    with pytest.raises(tensorway.UsageError, match="replicas needs cache to be an address"):
        Dataset(folder, replicas=2)


def test_a_read_only_token_uses_what_others_have_cached(server, folder, node, monkeypatch):
    with tensorway.connect(node.address, namespace="data") as cache:
        Dataset(server.url + PATTERN, cache=cache)[0]
    monkeypatch.setenv("TENSORWAY_TOKEN", run("token", "create", "data", "--read-only").stdout.strip())
    with tensorway.connect(node.address, namespace="data") as cache:
        data = Dataset(server.url + PATTERN, cache=cache)
        server.log.clear()
        assert (data[0], data[1], len(server.log)) == (ALL[0], ALL[1], 1)


def test_a_dead_cache_costs_only_fetches(server, tmp_path, node):
    pack(tmp_path / "data", 5)
    with tensorway.connect(node.address) as cache:
        data = Dataset(f"{server.url}/data/shard-000000.tar", cache=cache)
        assert list(data) == ALL[:5]
        node.kill()
        assert list(data) == ALL[:5]
