"""The time and memory that opening millions of samples and taking the first shuffled batch need, beyond torch's."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def pack(folder: Path, samples: int, shard_count: int) -> None:
    from tensorway.shards import Writer

    with Writer(folder, max_bytes="1TiB", max_samples=-(-samples // shard_count)) as out:
        for number in range(samples):
            out.write({"__key__": f"sample-{number:012d}", "cls": number % 1000, "txt": b"caption %d" % number})


def memory_mib(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def first_batch(folder: Path) -> None:
    import torch  # noqa: F401

    before, started = memory_mib("VmRSS"), time.perf_counter()
    from tensorway import shards

    data = shards.Dataset(folder)
    next(iter(shards.Loader(data, 256, shuffle=True)))
    print(f"{data}: {time.perf_counter() - started:.2f} s, {memory_mib('VmHWM') - before:.0f} MiB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5_000_000, help="each takes 2 KiB of temporary disk")
    parser.add_argument("--shards", type=int, default=500)
    parser.add_argument("--open", type=Path, metavar="DIR", help="time these shards instead of packing some")
    options = parser.parse_args()
    if options.open:
        first_batch(options.open)
        return
    with tempfile.TemporaryDirectory() as folder:
        pack(Path(folder), options.samples, options.shards)
        for _ in range(3):
            subprocess.run([sys.executable, __file__, "--open", folder], check=True)


if __name__ == "__main__":
    main()
