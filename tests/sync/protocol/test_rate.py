"""--bwlimit. A slow machine only makes a sync slower, so these bound the time from below."""

import random

import pytest
from sync.trees import make, noise, snapshot

from support import KIB, MIB
from tensorway import UsageError
from tensorway.sync import sync_dir
from tensorway.sync.options import make_options
from tensorway.sync.protocol import rate


@pytest.mark.parametrize("size", [MIB, 16 * KIB], ids=["large", "small"])
def test_a_sync_sends_no_faster_than_its_limit(sync, source, target, size):
    make(source, {str(number): noise(number, size) for number in range(MIB // size)})
    assert sync(bwlimit="2MiB")["seconds"] > 0.45
    assert snapshot(target) == snapshot(source)


def test_the_limit_covers_all_streams_and_a_source_that_sends_for_the_caller(file_node, source, target):
    make(source, {"large": noise(1, MIB) * 24})
    assert (
        sync_dir(file_node.at(source), file_node.at(target), bwlimit="24MiB", streams=4, fsync=False)["seconds"] > 0.95
    )
    assert snapshot(target) == snapshot(source)


def test_a_piece_that_takes_longer_than_the_timeout_is_no_stall(source, target):
    make(source, {"large": noise(1, 300 * KIB)})
    assert sync_dir(source, target, bwlimit="100KiB", timeout=2, fsync=False)["seconds"] > 2.9


def test_the_rate_is_reached_though_sleeps_overshoot_and_a_pause_earns_no_burst(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds + chance.random() * 0.005

    chance = random.Random(1)
    monkeypatch.setattr(rate, "time", clock := Clock())
    limit = rate.RateLimit(MIB)
    clock.now, sent = 100.0, 0
    while clock.now < 110:
        limit.spend(count := chance.randint(1, limit.wait()))
        sent += count
    assert sent == pytest.approx(10 * MIB, rel=0.01)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("100MiB", 100 * MIB),
        (" 1.5 MB/s", 1_500_000),
        ("10m", 10 * MIB),
        ("2000000", 2_000_000),
        (5000, 5000),
        ("0", None),
    ],
)
def test_a_rate_is_read_as_people_type_it(given, meant):
    assert make_options(bwlimit=given).bytes_per_second == meant


@pytest.mark.parametrize("given", ["5000", "1Gb/s", "100Mbit", "fast", "", -1, 10, "10B", 1.5, True])
def test_a_rate_that_is_unclear_or_too_low_is_refused(given):
    with pytest.raises(UsageError, match="--bwlimit"):
        make_options(bwlimit=given)
