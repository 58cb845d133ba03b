import mmap
import os
import random
import resource
import shutil
import struct
import subprocess
import threading

import pytest

import tensorway
from faults import flip_bit, hanging_disk, memory_regions
from support import KIB, MIB, Program, eventually, fill, present, run, value
from tensorway import Status, _native

SIZE = 64 * KIB


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def start(start_node, disk):
    """Memory for 16 values, and a disk for about 250."""
    return lambda *flags, size="16MiB", memory="1MiB": start_node(
        "--disk", disk, "--disk-size", size, *flags, memory=memory
    )


def settled(cache):
    """The disk's figures, once nothing waits for it."""
    return eventually(lambda: (disk := cache.stats()["disk"])["pending_bytes"] == 0 and disk)


def spill(cache, prefix="k", count=100, size=SIZE):
    keys = fill(cache, prefix, count, size)
    settled(cache)
    return keys


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_evicted_values_come_back_from_disk(start, connect, transport):
    cache = connect(start())
    keys = spill(cache)
    assert (cache.stats()["disk"]["keys"], cache.stats()["keys"]) == (84, 100)
    assert cache.match_prefix(keys) == 100
    assert cache.exists(keys).sizes == [SIZE] * 100

    buffers = [bytearray(SIZE) for _ in keys]
    assert cache.get_into(keys, buffers).ok
    assert buffers == [value(key, SIZE) for key in keys]
    traffic = cache.stats()["transports"][transport]
    assert traffic["hits"] == 100
    assert traffic["disk_hits"] >= 84
    assert cache.get(keys[::-1]) == buffers[::-1]


def test_a_value_that_was_read_is_in_memory_again_and_is_not_written_twice(start, connect):
    cache = connect(start())
    keys = spill(cache)
    cache.get([keys[20]])
    cache.get([keys[20]])
    assert cache.stats()["disk_hits"] == 1

    cache.get(keys)
    written = settled(cache)["written_bytes"]
    cache.get(keys)
    assert settled(cache)["written_bytes"] == written == 100 * SIZE


def test_a_buffer_of_the_wrong_size_is_told_so(start, connect):
    cache = connect(start())
    keys = spill(cache)
    results = cache.get_into(keys[:2], [bytearray(5), [bytearray(7), bytearray(SIZE - 7)]])
    assert (list(results), results.sizes) == ([Status.SIZE_MISMATCH, Status.OK], [SIZE, SIZE])


def test_delete_overwrite_clear_and_ttl_hold_on_disk_and_across_a_restart(start, connect):
    node = start()
    cache, other = connect(node), connect(node, namespace="other")
    assert cache.put(["brief"], [value(0, SIZE)], ttl=1.5).ok
    theirs = spill(other, count=10)
    keys = spill(cache)
    assert cache.delete([keys[0]]).ok
    assert cache.put([keys[1]], [b"new"]).ok
    assert other.clear() == 10
    eventually(lambda: not cache.exists(["brief"]).ok)
    for end in (None, node.kill, node.stop):
        if end:
            end()
            node.start()
        assert eventually(lambda: cache.get([*keys[:3], "brief"])) == [None, b"new", value(keys[2], SIZE), None]
        assert eventually(lambda: other.get(theirs)) == [None] * 10


def test_a_ttl_runs_on_after_a_clean_stop(start):
    node = start()
    with tensorway.connect(node.address) as cache:
        cache.put(["k"], [b"v"], ttl=1000)
    node.stop()
    node.start()
    assert '"ttl": 9' in run("cache", "ls", "--json", "--address", node.address).stdout


@pytest.mark.parametrize("ending", ["kill", "stop", "keep", "keep, then reboot"])
def test_both_tiers_outlast_the_node(start, ending):
    node = start(*["--keep-memory"] * ending.startswith("keep"))
    with tensorway.connect(node.address) as cache:
        keys = fill(cache, "k", 100, SIZE)
        assert cache.put(["empty"], [b""]).ok
    node.kill() if ending == "kill" else node.stop()
    if ending == "keep, then reboot":
        shutil.rmtree(node.state_dir)
    node.start()
    with tensorway.connect(node.address) as cache:
        assert cache.get([*keys, "empty"]) == [*(value(key, SIZE) for key in keys), b""]


def test_without_the_index_or_a_manifest_the_disk_starts_empty(start, disk):
    node = start()
    with tensorway.connect(node.address) as cache:
        keys = spill(cache)
        node.stop()
        node.start()
        assert eventually(lambda: cache.put([keys[0]], [b"new"]).ok)
        node.kill()
        shutil.rmtree(node.state_dir)
        node.start()
        assert eventually(lambda: cache.get(keys)) == [None] * 100
    assert folder_bytes(disk) < SIZE


@pytest.mark.parametrize("step", ["open_store", "_write_id"])
def test_a_node_killed_as_it_starts_from_a_manifest_keeps_its_values(start, step):
    node = start()
    with tensorway.connect(node.address, timeout=20) as cache:
        keys = spill(cache, count=30)
    node.stop()
    source = """
        import signal, tensorway.cli, tensorway.cache.server.disk as disk
        setattr(disk.DiskTier, sys.argv.pop(1), lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        tensorway.cli.main()
    """
    with Program(source, step, "serve", "--listen", "127.0.0.1:0", *node.flags) as killed:
        assert killed.process.wait() == -9
    node.start()
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.get(keys) == [value(key, SIZE) for key in keys]


def test_a_value_that_a_flipped_bit_hid_from_a_delete_does_not_return_by_way_of_the_disk(start):
    node = start()
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.put(["hidden"], [b"old"]).ok
        with node.memory_file.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
            [word] = [at for at in range(*memory_regions(node.memory_file)["buckets"], 8) if memory[at]]
            memory[word + 5] ^= 1
        assert cache.delete(["hidden"]) == [Status.MISS]
        spill(cache, count=30)
        assert cache.get(["hidden"]) == [None]


def test_an_index_does_not_trust_a_disk_that_another_node_has_used(start):
    first = start()
    with tensorway.connect(first.address) as cache:
        keys = spill(cache)
    first.kill()
    second = start()
    with tensorway.connect(second.address) as cache:
        spill(cache, "other")
    second.stop()
    first.start()
    with tensorway.connect(first.address) as cache:
        assert len(present(cache, keys)) == 16


def test_the_size_holds_through_churn_restarts_and_a_lower_limit(start, disk):
    for round_, mebibytes in enumerate((4, 4, 2)):
        node = start(size=f"{mebibytes}MiB")
        with tensorway.connect(node.address) as cache:
            assert folder_bytes(disk) <= mebibytes * MIB
            assert bool(cache.stats()["keys"]) == (round_ > 0)
            keys = spill(cache, f"{round_}-", 200)
            kept = present(cache, keys)
            assert 16 + mebibytes * 14 <= len(kept) <= 16 + mebibytes * 16
            assert kept[-20:] == keys[-20:]
        node.stop()
        assert folder_bytes(disk) <= mebibytes * MIB


def test_the_disk_evicts_in_order_of_use_and_spares_leases(start):
    with tensorway.connect(start(size="4MiB").address) as cache:
        used, leased, idle = spill(cache, "used", 5), spill(cache, "leased", 5), spill(cache, "idle", 5)
        spill(cache, "a", 32)
        assert cache.match_prefix(leased, lease=600) == 5
        for number in range(10):
            assert cache.match_prefix(used) == 5
            spill(cache, f"b{number}-", 16)
        assert present(cache, used + leased + idle) == used + leased


def test_small_values_spill_in_large_writes(start):
    with tensorway.connect(start(size="64MiB").address) as cache:
        spill(cache, count=5000, size=4 * KIB)
        disk = settled(cache)
    assert disk["spills"] == 5000 - 256
    assert disk["written_bytes"] / disk["writes"] >= 128 * KIB


def test_puts_do_not_wait_for_a_disk_that_falls_behind(start):
    with tensorway.connect(start(size="512MiB", memory="32MiB").address, timeout=20) as cache:
        keys = [f"k{number}" for number in range(400)]
        # In one call the evictions outrun any disk, since each spill has a system call to make.
        while not cache.stats()["disk"]["spills_dropped"]:
            assert cache.put(keys, [value(0, MIB)] * 400).ok
        disk, stats = settled(cache), cache.stats()
        assert stats["evictions"] == disk["spills_dropped"]
        assert set(cache.get(keys)) <= {None, value(0, MIB)}


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_disk_costs_only_hits_and_is_reported(start, connect, disk, damage, capfd):
    cache = connect(start())
    keys = spill(cache)
    with (disk / "tensorway.values").open("r+b") as file:
        if damage == "cut":
            file.truncate(4 * KIB + 83 * SIZE + 1)
        else:
            file.seek(10 * SIZE)
            file.write(bytes([os.pread(file.fileno(), 1, 10 * SIZE)[0] ^ 1]))
    lost = [key for key in keys[::-1] if cache.get([key]) != [value(key, SIZE)]]
    assert len(lost) == 1
    assert cache.get(lost) == [None]
    assert cache.stats()["disk"]["errors"] == 1
    eventually(lambda: "has a fault" in capfd.readouterr().err)


def test_a_pin_that_the_disk_damaged_is_a_miss_and_gives_its_room_back(start, disk):
    node, pinned = start(), value("pinned", SIZE)
    with tensorway.connect(node.address) as cache:
        assert cache.put(["pinned"], [pinned], pin=True).ok
    node.stop()
    flip_bit(disk / "tensorway.values", pinned[:64])
    node.start()
    with tensorway.connect(node.address) as cache:
        assert cache.stats()["pinned_bytes"] == SIZE
        assert cache.get(["pinned"]) == [None]
        assert cache.stats()["pinned_bytes"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--memory", "1MiB"], "too small for 1 of the pinned values"),
        (["--max-keys", "100"], "of the pinned values"),
        (["--ucx"], "TENSORWAY_UCX_DIR"),
    ],
)
def test_a_start_that_is_refused_costs_no_pin(start, disk, monkeypatch, flags, cause):
    node, keys = start(memory="8MiB"), [f"k{number}" for number in range(300)]
    values = [value(0, 2 * MIB), *(value(key, 8) for key in keys[1:])]
    with tensorway.connect(node.address) as cache:
        assert cache.put(keys, values, pin=True).ok
    node.stop()
    monkeypatch.setenv("TENSORWAY_UCX_DIR", str(disk))
    usual = node.flags[:4] if flags == ["--ucx"] else node.flags
    refused = run("serve", "--listen", node.address, *usual, *flags)
    assert (refused.returncode > 0, cause in refused.stderr) == (True, True)
    node.start()
    with tensorway.connect(node.address) as cache:
        assert cache.get(keys) == values


def test_a_full_disk_goes_on_with_the_room_that_it_has(start, capfd):
    node = start()
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (2 * MIB, 2 * MIB))
    with tensorway.connect(node.address) as cache:
        spill(cache, "early")
        assert cache.stats()["disk"]["errors"] > 0
        eventually(lambda: "File too large" in capfd.readouterr().err)
        keys = spill(cache, "late", 32)
        assert cache.get(keys[::-1]) == [value(key, SIZE) for key in keys[::-1]]


@pytest.mark.parametrize("place", [0, 20, 500, -1])
def test_a_damaged_manifest_costs_only_hits(start, disk, place, capfd):
    node = start()
    with tensorway.connect(node.address) as cache:
        keys = spill(cache)
    node.stop()
    manifest = bytearray((disk / "tensorway.manifest").read_bytes())
    manifest[place] ^= 4
    (disk / "tensorway.manifest").write_bytes(manifest)
    node.start()
    assert "is damaged" in capfd.readouterr().err
    with tensorway.connect(node.address) as cache:
        kept = present(cache, keys)
        assert len(kept) < 100
        assert cache.get(kept) == [value(key, SIZE) for key in kept]


def test_a_folder_in_use_or_of_a_newer_version_is_refused_and_left_alone(start, disk, tmp_path):
    node = start()
    command = ["serve", "--listen", "127.0.0.1:0", "--state-dir", tmp_path / "s", "--disk", disk, "--disk-size", "1MiB"]
    refused = run(*command)
    assert (refused.returncode, "is in use by another node" in refused.stderr) == (1, True)
    node.stop()

    header = struct.pack("<8sIQ", b"TWAYDISK", 2, 1)
    (disk / "tensorway.values").write_bytes(header + struct.pack("<I", _native.crc32c(header)))
    before = {path: path.read_bytes() for path in disk.iterdir()}
    refused = run(*command)
    assert (refused.returncode, "disk tier of version 2" in refused.stderr) == (1, True)
    assert {path: path.read_bytes() for path in disk.iterdir()} == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--disk", "d"], "go together"),
        (["--disk-size", "1GiB"], "go together"),
        (["--disk", "", "--disk-size", "1GiB"], "--disk is empty"),
        (["--disk", "d", "--disk-size", "500"], "with its unit"),
        (["--disk", "/dev/null/d", "--disk-size", "1GiB"], "as the disk folder"),
    ],
)
def test_bad_flags_are_named(flags, cause, tmp_path):
    result = run("serve", "--listen", "127.0.0.1:0", *flags, cwd=tmp_path)
    assert result.returncode in (1, 2)
    assert cause in result.stderr


@pytest.mark.parametrize("flags", [[], ["--max-keys", "60"]])
def test_no_old_value_returns_while_values_of_every_size_move_between_the_tiers(start, connect, flags):
    node = start(*flags, size="3MiB", memory="512KiB")
    failures = []

    def work(seed):
        cache, chance, model = connect(node, namespace=str(seed)), random.Random(seed), {}
        try:
            for step in range(500):
                keys = [f"{'long' * 40 * (number % 2)}{number}" for number in chance.sample(range(40), 4)]
                match chance.choices(["put", "get", "delete", "clear"], [40, 50, 9, 1])[0]:
                    case "put":
                        values = [
                            value((seed, step, key), chance.choice([0, 70, 5000, 30_000, 90_000])) for key in keys
                        ]
                        assert cache.put(keys, values).ok
                        model.update(zip(keys, values, strict=True))
                    case "get":
                        assert all(
                            got in (None, model.get(key)) for key, got in zip(keys, cache.get(keys), strict=True)
                        )
                    case "delete":
                        cache.delete(keys)
                        model = {key: held for key, held in model.items() if key not in keys}
                    case "clear":
                        cache.clear()
                        model = {}
            cache.clear()
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    stats = connect(node).stats()
    assert stats["disk"]["spills"] > 0
    assert (stats["keys"], stats["used_bytes"], stats["disk"]["used_bytes"], stats["checksum_failures"]) == (0, 0, 0, 0)


def test_a_kept_memory_file_that_is_too_small_for_a_new_disk_is_pointed_out(start_node, disk, capfd):
    node = start_node("--keep-memory", "--disk", disk, "--disk-size", "8MiB", memory="1MiB")
    for size, warns in (("8MiB", False), ("1GiB", True)):
        node.stop()
        node.flags[-1] = size
        node.start()
        assert ("made for a smaller disk" in capfd.readouterr().err) == warns


def test_a_disk_that_hangs_is_reported_and_costs_no_value_in_memory(start, tmp_path, capfd):
    node = start(size="256MiB", memory="16MiB")
    node.kill()
    node.prefix = hanging_disk(tmp_path)
    node.start()
    with tensorway.connect(node.address, timeout=20) as cache:
        on_disk, in_memory = spill(cache, "large", 10, 4 * MIB), spill(cache, "small", 16, MIB)
        (tmp_path / "reads").touch()
        for number, key in enumerate(on_disk):
            terms = {"transport": ("shm", "tcp")[number % 2], "timeout": 0.4}
            with eventually(lambda: tensorway.connect(node.address, **terms)) as hasty:  # noqa: B023
                assert hasty.get_into([key], [bytearray(4 * MIB)]) == [Status.UNAVAILABLE]
        stats = eventually(lambda: (stats := cache.stats())["disk"]["stalled"] and stats)
        assert (stats["disk"]["stalls"], stats["used_bytes"], stats["reserved_bytes"] < 17 * MIB) == (1, 16 * MIB, True)
        assert cache.get(in_memory) == [value(key, MIB) for key in in_memory]
        eventually(lambda: "has stalled" in capfd.readouterr().err)
        for command in ("status", "doctor"):
            result = run(command, "--address", node.address)
            assert (result.returncode, "has stalled" in result.stdout + result.stderr) == (1, True)

        (tmp_path / "reads").unlink()
        assert cache.get(on_disk) == [value(key, 4 * MIB) for key in on_disk]
        assert not cache.stats()["disk"]["stalled"]


@pytest.mark.parametrize("ending", ["delete", "clear", "replace", "expire", "kill"])
def test_a_value_that_is_gone_cannot_be_read_in_the_disks_file(start, disk, ending):
    node, secret = start(), b"a secret" * 125
    keys = [f"s{number}" for number in range(50)]
    with tensorway.connect(node.address, namespace="secret", timeout=20) as cache:
        with tensorway.connect(node.address, timeout=20) as other:
            kept = []
            for key in keys:
                assert cache.put([key], [secret], ttl=4 if ending == "expire" else None).ok
                kept += fill(other, key, 1, 1000)
            spill(other, count=20)
        assert ending == "expire" or secret in (disk / "tensorway.values").read_bytes()
        if ending == "delete":
            assert cache.delete(keys).ok
        elif ending == "clear":
            assert cache.clear() == 50
        elif ending != "expire":
            assert cache.put(keys, [b""] * 50).ok
        if ending == "kill":
            node.kill()
            node.start()
        eventually(lambda: cache.stats() and b"a secret" not in (disk / "tensorway.values").read_bytes())
    with tensorway.connect(node.address, timeout=20) as other:
        assert other.get(kept) == [value(key, 1000) for key in kept]


def test_what_a_deleted_value_left_in_memory_does_not_reach_the_disk_with_others(start, disk):
    node = start()
    with tensorway.connect(node.address, transport="tcp", timeout=20) as cache:
        assert cache.put(["secret"], [b"a secret" * 10_000]).ok
        assert cache.delete(["secret"]).ok
        keys = fill(cache, "k", 500, 70)
    node.stop()
    assert b"a secret" not in (disk / "tensorway.values").read_bytes()
    node.start()
    with tensorway.connect(node.address, timeout=20) as cache:
        assert cache.get(keys) == [value(key, 70) for key in keys]


def test_writes_that_hang_are_reported_and_a_value_deleted_meanwhile_is_erased(start, disk, tmp_path):
    node = start(size="1GiB")
    node.kill()
    node.prefix = hanging_disk(tmp_path)
    node.start()
    with tensorway.connect(node.address, timeout=20) as cache:
        (tmp_path / "writes").touch()
        # With a value behind it on disk, no later spill fits its room.
        assert cache.put(["behind", "secret"], [b"v", b"a secret" * 8]).ok
        keys = fill(cache, "k", 16, SIZE)
        eventually(lambda: cache.stats()["disk"]["stalled"])
        assert run("status", "--address", node.address).returncode == 1
        assert cache.delete(["secret"]).ok
        (tmp_path / "writes").unlink()
        settled(cache)

        def is_erased_though_spills_go_on():
            keys.extend(fill(cache, f"{len(keys)}-", 1, SIZE))
            with (disk / "tensorway.values").open("rb") as file:
                return cache.stats()["disk"]["spills"] and b"a secret" not in file.read(MIB)

        eventually(is_erased_though_spills_go_on)
        assert cache.get(keys) == [value(key, SIZE) for key in keys]


@pytest.mark.services
@pytest.mark.parametrize("filled_by", ["the node", "someone else"])
def test_a_full_file_system_gives_up_a_few_values_for_the_manifest(start, disk, filled_by):
    disk.mkdir()
    with Program("print(flush=True); input()", prefix=["unshare", "--map-root-user", "--mount"]) as mounts:
        mounts.read()
        inside = ["nsenter", "--preserve-credentials", "--user", "--mount", f"--target={mounts.process.pid}"]
        subprocess.run([*inside, "mount", "-t", "tmpfs", "-o", "size=4m", "none", disk], check=True)
        node = start()
        node.stop()
        node.prefix = inside
        node.start()
        with tensorway.connect(node.address, timeout=20) as cache:
            assert cache.put(["pinned"], [value(0, SIZE)], pin=True).ok
            keys = spill(cache, count=2000 if filled_by == "the node" else 700, size=4 * KIB)
            held = len(present(cache, keys))
        subprocess.run(
            [*inside, "cp", "--sparse=never", "/dev/zero", disk / "filler"], capture_output=True, check=False
        )
        on_disk = held - 240
        node.stop()
        assert not node.memory_file.exists()
        node.start()
        with tensorway.connect(node.address, timeout=20) as cache:
            kept = present(cache, keys)
            assert len(kept) > 0.8 * on_disk > 300
            assert kept[-100:] == keys[-100:]
            assert cache.get([*kept, "pinned"]) == [*(value(key, 4 * KIB) for key in kept), value(0, SIZE)]
