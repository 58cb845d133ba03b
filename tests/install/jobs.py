"""One real use of the base install, and of each extra. Usage: python jobs.py NAME [ADDRESS]

It imports nothing of the checkout or of the development environment.
"""

import contextlib
import functools
import http.server
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

import tensorway


def command(*arguments):
    return subprocess.run(["tensorway", *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


@contextlib.contextmanager
def serving(*flags):
    serve = ["tensorway", "serve", "--listen", "127.0.0.1:0", "--memory", "8MiB", "--state-dir", "state", *flags]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as node:
        try:
            yield node.stdout.readline().split()[-1]
        finally:
            node.terminate()
    assert node.returncode == 0


def put_and_get(address, transport="auto"):
    value = os.urandom(1 << 20)
    with tensorway.connect(address, transport=transport, timeout=60) as cache:
        assert cache.put(["key"], [value]).ok
        assert cache.get(["key", "other"]) == [value, None]


def pack(**members):
    with tensorway.shards.Writer("data", max_samples=4) as out:
        for number in range(8):
            out.write({"__key__": str(number), "cls": number, **members})
    return "data"


def record_a_run():
    ids = ["--model", "m", "--hardware", "h", "--software", "s"]
    command("runs", "register", "model", "m", "--billions", "8")
    command("runs", "register", "hardware", "h", "--chip", "H100")
    command("runs", "register", "software", "s")
    command("runs", "record", *ids, "--chips", "8", "--step-time", "5")
    assert len(json.loads(command("runs", "list", "--json"))) == 1


def base():
    import eic

    with tensorway.local_node(memory="8MiB") as node:
        put_and_get(node.address)
    with serving("--allow-path", ".", "--metrics-listen", "127.0.0.1:0") as address:
        put_and_get(address, "shm")
        put_and_get(address, "tcp")
        assert json.loads(command("status", "--address", address, "--json"))["hits"] == 2
        command("doctor", "--address", address)
        assert eic.Client().init("instance", address, eic.InitOption()) == 0
        command("sync", pack(npy=np.arange(3)), f"tw://{address}{Path.cwd()}/copy")
    assert tensorway.shards.Dataset("copy")["5"]["npy"].tolist() == [0, 1, 2]
    record_a_run()
    command("runs", "report", "--output", "runs.html")
    assert "uPlot" in Path("runs.html").read_text()
    assert "bench" in command("--help")


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(tensorway.shards.Loader(tensorway.shards.Dataset(pack()), 4))
    assert [accelerator.gather_for_metrics(batch["cls"]).tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def bigquery(endpoint):
    os.environ.update(TENSORWAY_BIGQUERY="team.bench", TENSORWAY_BIGQUERY_ENDPOINT=endpoint)
    record_a_run()


def etcd(address):
    with serving("--cluster", address):
        put_and_get(address)


def lightning():
    from lightning.pytorch import LightningModule, Trainer

    class Model(LightningModule):
        def predict_step(self, batch):
            return batch["cls"].tolist()

    module = tensorway.shards.DataModule(predict=pack(), batch_size=4)
    assert Trainer(accelerator="cpu", logger=False).predict(Model(), module) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def parquet():
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b"]}), "rows.parquet")
    assert tensorway.shards.Dataset("rows.parquet")[1]["text"] == "b"


def postgres(url):
    os.environ["TENSORWAY_RUNS"] = url
    record_a_run()


def ray():
    import ray

    from tensorway.compat.file_transfer import sync_dir_between_nodes

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
    with tensorway.ray_nodes(memory="8MiB") as nodes:
        put_and_get(nodes.address)
    ip = ray.util.get_node_ip_address()
    sync_dir_between_nodes(ip, Path(pack()).resolve(), ip, Path("copy").resolve())
    assert len(tensorway.shards.Dataset("copy")) == 8


def s3(endpoint):
    import s3fs

    options = {"endpoint_url": endpoint, "key": "none", "secret": "none"}
    store = s3fs.S3FileSystem(**options)
    store.mkdir("bucket")
    store.put(pack(), "bucket/data", recursive=True)
    assert tensorway.shards.Dataset("s3://bucket/data", storage_options=options)["5"]["cls"] == 5


def shards():
    folder = pack(png=np.full((2, 2, 3), 7, np.uint8), cbor={"a": 1})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        sample = tensorway.shards.Dataset(f"http://127.0.0.1:{server.server_port}/shard-000001.tar", decode="rgb8")[0]
        server.shutdown()
    assert (sample["cls"], sample["cbor"], sample["png"].sum()) == (4, {"a": 1}, 84)


def torch():
    import torch

    page, out = torch.arange(64, dtype=torch.bfloat16), torch.zeros(64, dtype=torch.bfloat16)
    with tensorway.local_node(memory="8MiB") as node, tensorway.connect(node.address, timeout=60) as cache:
        assert cache.put(["page"], [page]).ok
        assert cache.get_into(["page"], [out]).ok
    [batch] = tensorway.shards.Loader(tensorway.shards.Dataset(pack(pth=out)), 8)
    assert torch.equal(batch["pth"][7], page)


def ucx():
    os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo")
    with serving("--ucx") as address:
        put_and_get(address, "ucx")


def weights():
    import safetensors.torch
    import torch

    Path("model").mkdir()
    safetensors.torch.save_file({"weight": torch.arange(64.0)}, "model/model.safetensors")
    with tensorway.local_node(memory="8MiB") as node, tensorway.weights.Subscriber("model", node.address) as source:
        command("weights", "publish", "model", "model", "--address", node.address)
        assert torch.equal(dict(source.tensors())["weight"], torch.arange(64.0))


def webdataset():
    from tensorway.compat.webdatamodule import Split, WebDataModule

    module = WebDataModule("cls", {Split.test: pack()}, "shard", kwargs_wds={Split.test: {"shardshuffle": False}})
    module.setup("test")
    assert sorted(int(number) for [number] in module.test_dataloader()) == list(range(8))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["TENSORWAY_HOME"] = f"{scratch}/home"
        globals()[sys.argv[1]](*sys.argv[2:])
