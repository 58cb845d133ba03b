"""What a shuffle with a window costs on S3, and how well it shuffles, beside the default of Mosaic's Streaming.

The cost is counted by a moto server on loopback, for one epoch as rank 0 of 16. The orders are those of 16 ranks on
two nodes, over 32 GiB of 4 KiB samples in shards of 64 MiB; they are computed, and no data is read. Nothing is timed.
"""

import argparse
import contextlib
import importlib
import importlib.util
import logging
import os
import sys
import tempfile
import threading
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
from moto.server import DomainDispatcherApplication, create_backend_app  # type: ignore[attr-defined]
from werkzeug.serving import make_server

from tensorway.cli.common import print_table
from tensorway.shards import Dataset, Loader, Writer
from tensorway.shards.loading.shuffle import Order, Window
from tensorway.units import GIB, KIB, MIB, format_size

SAMPLE_BYTES = 4 * KIB
NODES, RANKS, BATCH_SIZE = 2, 16, 32
STEP_SIZE = RANKS * BATCH_SIZE
COUNT, SHARD_SAMPLES = 32 * GIB // SAMPLE_BYTES, 64 * MIB // SAMPLE_BYTES
STEPS = COUNT // STEP_SIZE
NEAR = 100


@contextlib.contextmanager
def s3(sent: list[int]) -> Iterator[dict[str, Any]]:
    """Yields storage options, and notes the size of each answer."""
    moto = DomainDispatcherApplication(create_backend_app)

    def counting(environment: Any, respond: Any) -> list[bytes]:
        sent.append(len(body := b"".join(moto(environment, respond))))
        return [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    server = make_server("127.0.0.1", 0, counting, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield {"endpoint_url": f"http://127.0.0.1:{server.port}", "key": "test", "secret": "test"}
    finally:
        server.shutdown()


def costs(count: int) -> Iterator[list[str]]:
    sent: list[int] = []
    with s3(sent) as options, tempfile.TemporaryDirectory(prefix="tensorway-bench-") as scratch:
        with Writer(f"{scratch}/tars", max_bytes="16MiB") as out:
            for number in range(count):
                out.write({"__key__": f"{number:09d}", "bin": os.urandom(SAMPLE_BYTES)})
        client = importlib.import_module("s3fs").S3FileSystem(**options)
        client.mkdir("bucket")
        client.put(f"{scratch}/tars", "bucket/tars", recursive=True)
        data = Dataset("s3://bucket/tars", storage_options=options, index_dir=scratch)
        for window in (None, "16MiB", "64MiB"):
            sent.clear()
            loader = Loader(data, BATCH_SIZE, shuffle=True, window=window, rank=0, world_size=RANKS)
            samples = sum(len(batch["bin"]) for batch in loader)
            yield [window or "none", f"{len(sent) / samples:.3f}", f"{sum(sent) / samples / SAMPLE_BYTES:.2f}"]


def our_order(window_bytes: int | None) -> Any:
    if window_bytes is None:
        return Order("0").samples(np.arange(COUNT), COUNT, SAMPLE_BYTES)
    window = Window.of(window_bytes, STEP_SIZE, SAMPLE_BYTES)
    spans = sorted({window.around(step * STEP_SIZE, COUNT) for step in range(STEPS)}, key=lambda span: span.start)
    positions = (np.arange(span.start, span.stop) for span in spans)
    return np.concatenate([window.order(each, 0, 0).samples(each, COUNT, SAMPLE_BYTES) for each in positions])


def streaming_order() -> Any:
    """As StreamingDataset(shuffle=True) makes it. Its packages' own imports, of every cloud's client, are left out."""
    spec = importlib.util.find_spec("streaming")
    assert spec
    assert spec.submodule_search_locations
    for name, folder in [("streaming", ""), ("streaming.base", "/base")]:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [spec.submodule_search_locations[0] + folder]
    get_partitions = importlib.import_module("streaming.base.partition").get_partitions
    get_shuffle = importlib.import_module("streaming.base.shuffle").get_shuffle
    places = get_partitions("relaxed", COUNT, NODES, NODES, RANKS // NODES, 1, BATCH_SIZE, 0)
    order = get_shuffle("py1e", np.full(COUNT // SHARD_SAMPLES, SHARD_SAMPLES), NODES, 9176, 0, 4_000_000 // NODES)
    return order[places.reshape(RANKS, STEPS, BATCH_SIZE).swapaxes(0, 1)].ravel()


def quality(order: Any) -> list[str]:
    if not np.array_equal(np.sort(order), np.arange(COUNT)):
        raise RuntimeError("An order does not hold each sample once.")
    steps = np.sort(order.reshape(STEPS, STEP_SIZE), axis=1)
    shards = (np.diff(steps // SHARD_SAMPLES) > 0).sum(axis=1).mean() + 1
    # If the data were sorted by topic, in 20 of them: how much of 100 steps would have to change to be in proportion.
    topics = order[: STEPS // 100 * 100 * STEP_SIZE].reshape(-1, 100 * STEP_SIZE) * 20 // COUNT
    skew = np.mean([abs(np.bincount(each, minlength=20) / len(each) - 1 / 20).sum() / 2 for each in topics])
    return [f"{shards:.0f}", f"{(np.diff(steps) <= NEAR).mean():.1%}", f"{skew:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=32_768, help="on moto")
    logging.getLogger("tensorway.shards").setLevel(logging.ERROR)
    print_table([["window", "requests a sample", "bytes over the samples'"], *costs(parser.parse_args().samples)])
    print()
    rows = [["order", f"shards in a step of {STEP_SIZE}", f"within {NEAR} of another in the step", "skew of topics"]]
    for size in (None, 8 * GIB, GIB, 128 * MIB):
        rows.append([f"window of {format_size(size)}" if size else "no window", *quality(our_order(size))])
    rows.append(["Streaming's default", *quality(streaming_order())])
    print_table(rows)


if __name__ == "__main__":
    main()
