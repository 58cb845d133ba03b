import os
import types

import pytest
from shards.helpers import Server, pack


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def folder(tmp_path):
    """53 numbered samples in 6 shards."""
    return pack(tmp_path / "data", 53, max_samples=10)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorway.shards.storage.filesystem.FIRST_DELAY_SECONDS", 0.001)
    with Server(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def moto_url():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(moto_url, monkeypatch):
    """A new bucket on moto, to which the environment leads s3fs, and a client that caches nothing."""
    import s3fs

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
    for name, value in {**settings, "DEFAULT_REGION": "us-east-1", "ENDPOINT_URL": moto_url}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    client, bucket = s3fs.S3FileSystem(use_listings_cache=False), f"bucket-{os.urandom(4).hex()}"
    client.mkdir(bucket)
    return types.SimpleNamespace(client=client, bucket=bucket)
