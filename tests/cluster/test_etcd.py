import contextlib
import json
import random
import shutil
import subprocess
import threading

import pytest

import support
import tensorway
from etcd_server import Etcd
from support import KIB, Program, alone, eventually, reserve_port, run
from tensorway import Status
from tensorway.cache.client import connect_lazily
from tensorway.cluster.registry import Registry

pytestmark = pytest.mark.services
KEYS = [f"k{number}" for number in range(600)]


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path / "etcd") as server:
        yield server


@pytest.fixture
def join(etcd, start_node):
    return lambda *flags, grace=60, **options: start_node(
        "--cluster", etcd.address, "--grace", grace, *flags, **{"memory": "8MiB", **options}
    )


@pytest.fixture
def transport():
    """The harder case, since a client then reads without asking the node."""
    return "shm"


def member_list(etcd):
    return json.loads(etcd.control("get", "--print-value-only", "/tensorway/test/roster"))


def members(etcd):
    return sorted(member["address"] for member in member_list(etcd)["members"])


def put_all(cache, text):
    eventually(lambda: cache.put(KEYS, [text] * len(KEYS)).ok)


def get_all(cache):
    return eventually(lambda: cache.get(KEYS))


def held_by(node):
    return support.held_by(node, KEYS)


def restore(etcd, snapshot):
    [peer] = json.loads(etcd.control("member", "list", "-w", "json"))["members"][0]["peerURLs"]
    etcd.kill()
    shutil.rmtree(etcd.folder)
    peers = ["--initial-cluster", f"default={peer}", "--initial-advertise-peer-urls", peer]
    etcd.control("snapshot", "restore", snapshot, "--data-dir", etcd.folder, *peers)
    etcd.start()


def require_login(etcd, monkeypatch):
    for command in (
        "user add root:root",
        "user add cache:secret",
        "role add cache",
        "role grant-permission cache --prefix=true readwrite /tensorway/test/",
        "user grant-role cache cache",
        "auth enable",
    ):
        etcd.control(*command.split())
    monkeypatch.setenv("ETCDCTL_USER", "root:root")


def refusal(etcd, tmp_path, *flags):
    state = ["--state-dir", tmp_path / "refused", "--memory", "8MiB"]
    result = run("serve", "--listen", "127.0.0.1:0", "--cluster", etcd.address, *state, *flags)
    assert result.returncode != 0
    assert not result.stdout
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_join_and_a_leave_each_cost_one_share_and_revive_nothing(etcd, join, connect):
    nodes = [join(), join(), join()]
    cache = connect(etcd.address)
    put_all(cache, b"old")
    assert sum(len(held_by(node)) for node in nodes) == len(KEYS)

    fourth = join()
    found = cache.get(KEYS)
    assert found.count(None) == pytest.approx(150, rel=0.3)
    assert sum(len(held_by(node)) for node in nodes) == found.count(b"old")
    assert cache.put(KEYS[:300], [b"new"] * 300).ok
    cache.delete(KEYS[300:])
    taken = held_by(fourth)

    fourth.stop()
    assert members(etcd) == sorted(node.address for node in nodes)
    assert get_all(cache) == [b"new" if key in KEYS[:300] and key not in taken else None for key in KEYS]


@pytest.mark.parametrize("transport", ["tcp"])
def test_a_killed_node_that_returns_within_its_grace_has_its_keys(etcd, join, connect):
    nodes = [join(), join(), join()]
    cache = connect(etcd.address)
    put_all(cache, b"kept")
    theirs, revision = held_by(nodes[0]), member_list(etcd)["number"]
    nodes[0].kill()
    assert list(cache.exists(KEYS)) == [Status.UNAVAILABLE if key in theirs else Status.OK for key in KEYS]
    assert connect(etcd.address).exists(KEYS) == cache.exists(KEYS)
    nodes[0].start()
    assert get_all(cache) == [b"kept"] * len(KEYS)
    assert member_list(etcd)["number"] == revision + 1  # its start, and no removal

    nodes[0].kill()
    nodes[0].address = nodes[0].new_address()
    nodes[0].start()
    assert get_all(cache) == [b"kept"] * len(KEYS)


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_a_node_that_returns_after_its_grace_starts_empty(etcd, join, connect, fault):
    nodes = [join(grace=1), join(), join()]
    cache, reader = connect(etcd.address, timeout=2), connect(etcd.address, timeout=2)
    put_all(cache, b"old")
    theirs = held_by(nodes[0])
    getattr(nodes[0], fault)()
    put_all(cache, b"new")
    assert len(members(etcd)) == 2
    assert get_all(reader) == [b"new"] * len(KEYS)

    nodes[0].start() if fault == "kill" else nodes[0].resume()
    # The other nodes give up its keys one after the other.
    expected = [None if key in theirs else b"new" for key in KEYS]
    while (found := get_all(reader)) != expected:
        assert b"old" not in found
    assert get_all(cache) == expected


@pytest.mark.parametrize("compacted", [False, True])
def test_a_node_that_was_away_for_other_changes_keeps_only_what_was_its_own_throughout(etcd, join, connect, compacted):
    away, _ = join(), join()
    cache = connect(etcd.address)
    put_all(cache, b"old")
    theirs = held_by(away)
    away.kill()
    visitor = join()
    rewritten = [key for key, status in zip(KEYS, cache.put(KEYS, [b"new"] * len(KEYS)), strict=True) if status]
    assert set(rewritten) & set(theirs)
    visitor.stop()
    if compacted:
        etcd.control("compact", str(json.loads(etcd.control("get", "x", "-w", "json"))["header"]["revision"]))
    away.start()
    assert held_by(away) == ([] if compacted else [key for key in theirs if key not in rewritten])


@pytest.mark.parametrize("detour", ["another state directory", "another port", "an unmounted disk"])
def test_values_that_a_node_has_run_without_do_not_return(etcd, join, tmp_path, detour):
    disk, aside = tmp_path / "disk", tmp_path / "aside"
    node, _ = join("--keep-memory", "--disk", disk, "--disk-size", "8MiB"), join()
    cache = tensorway.connect(etcd.address, timeout=20)
    put_all(cache, b"old")
    theirs = held_by(node)
    node.stop()

    missing = disk if detour == "an unmounted disk" else node.state_dir
    missing.rename(aside)
    if detour == "another state directory":
        shutil.rmtree(disk)
    elif detour == "another port":
        node.address = node.new_address()
    node.start()
    put_all(cache, b"new")
    node.stop()

    for folder in (disk, node.state_dir):
        shutil.rmtree(folder)
    aside.rename(missing)
    node.start()
    assert get_all(cache) == [None if key in theirs else b"new" for key in KEYS]


def test_a_whole_cluster_that_was_down_past_its_grace_gives_its_members_another(etcd, join):
    nodes = [join("--keep-memory", grace=1) for _ in range(3)]
    cache = tensorway.connect(etcd.address, timeout=20)
    put_all(cache, b"kept")
    lost = held_by(nodes[2])
    for node in nodes:
        node.process.kill()
    eventually(lambda: not etcd.control("get", "--prefix", "/tensorway/test/alive/"))
    nodes[0].flags += ["--grace", 10]
    nodes[0].start()
    threading.Event().wait(2)
    nodes[1].flags += ["--grace", 10]
    nodes[1].start()
    assert eventually(lambda: cache.get(KEYS), 60) == [None if key in lost else b"kept" for key in KEYS]


@pytest.mark.parametrize("flags", ["--keep-memory", "--disk"])
def test_a_rolling_restart_loses_no_value(etcd, join, connect, tmp_path, flags):
    nodes = [join(flags, *[tmp_path / f"disk{n}", "--disk-size", "8MiB"] * (flags == "--disk")) for n in range(3)]
    cache = connect(etcd.address)
    put_all(cache, bytes(KIB))
    for node in nodes:
        node.stop()
        node.start()
    assert get_all(cache) == [bytes(KIB)] * len(KEYS)
    assert member_list(etcd)["number"] == 6  # one for each start, and no removal


def test_the_last_membership_stands_while_etcd_is_down(etcd, join, connect):
    nodes = [join(grace=2) for _ in range(3)]
    cache = connect(etcd.address)
    put_all(cache, b"before")
    etcd.kill()
    with pytest.raises(tensorway.UnavailableError, match="Cannot use etcd"):
        connect(etcd.address)
    with alone(nodes[0]) as direct:
        since = direct.stats()["uptime_seconds"]
        while direct.stats()["uptime_seconds"] < since + 4:
            assert cache.put(KEYS, [b"during"] * len(KEYS)).ok
            threading.Event().wait(0.2)
    etcd.start()
    assert cache.get(KEYS) == [b"during"] * len(KEYS)
    join()
    assert get_all(cache).count(b"during") == pytest.approx(450, rel=0.12)


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_a_member_that_fails_while_etcd_is_down_costs_only_its_own_keys(etcd, join, fault):
    nodes = [join(grace=6) for _ in range(3)]
    with tensorway.connect(etcd.address, transport="tcp") as cache, alone(nodes[0]) as direct:
        put_all(cache, b"value")
        theirs = held_by(nodes[2])
        etcd.kill()
        getattr(nodes[2], fault)()
        since = direct.stats()["uptime_seconds"]
        eventually(lambda: direct.stats()["uptime_seconds"] > since + 9)
        eventually(lambda: cache.exists(KEYS) == [Status.UNAVAILABLE if key in theirs else Status.OK for key in KEYS])


def test_an_etcd_without_its_gateway_is_told_from_a_wrong_address(tmp_path):
    with Etcd(tmp_path / "etcd", flags=["--enable-grpc-gateway=false"]) as etcd:
        with pytest.raises(tensorway.ProtocolError, match="enable-grpc-gateway: true"):
            tensorway.connect(etcd.address)
        assert "--config-file" in refusal(etcd, tmp_path)


def test_a_wiped_etcd_gives_an_empty_cluster_of_the_same_nodes(etcd, join, connect):
    nodes = [join(), join()]
    cache = connect(etcd.address)
    put_all(cache, b"old")
    etcd.kill()
    shutil.rmtree(etcd.folder)
    etcd.start()
    eventually(lambda: len(members(etcd)) == 2 and cache.get(KEYS) == [None] * len(KEYS))
    put_all(cache, b"new")
    eventually(lambda: sum(len(held_by(node)) for node in nodes) == len(KEYS))


def test_a_frozen_node_is_not_read_for_keys_that_are_replaced_after_a_wipe(etcd, join, connect, capfd):
    first, frozen = join(), join()
    writer = connect(etcd.address, timeout=2)
    put_all(writer, b"old")
    theirs, buffer, reader = held_by(frozen)[:1], bytearray(3), connect(first)
    frozen.pause()
    etcd.control("del", "--prefix", "/tensorway/test/")
    eventually(lambda: not held_by(first))
    eventually(lambda: writer.put(theirs, [b"new"]).ok)
    assert reader.get_into(theirs, [buffer]) == [Status.UNAVAILABLE] or buffer == b"new"
    assert f"{frozen.address} has not confirmed" in capfd.readouterr().err


def test_a_restored_etcd_stops_no_node_and_revives_nothing(etcd, join, connect, tmp_path):
    away, staying = join(grace=1), join("--keep-memory")
    cache, direct = connect(etcd.address, timeout=2), connect(staying, timeout=2)
    once = connect(staying, write_once=True, replicas=2)
    put_all(cache, b"old")
    put_all(once, b"kept")
    etcd.control("snapshot", "save", tmp_path / "snapshot")
    staying.stop()
    staying.start()
    away.kill()
    put_all(cache, b"new")
    restore(etcd, tmp_path / "snapshot")
    eventually(lambda: not held_by(staying))
    away.start()
    for client in (cache, direct):
        assert get_all(client) == [None] * len(KEYS)
    assert get_all(once) == [b"kept"] * len(KEYS)
    assert staying.process.poll() is None


def test_a_client_of_a_member_follows_nodes_that_start_on_a_restored_etcd(etcd, join, connect, tmp_path):
    node = join()
    etcd.control("snapshot", "save", tmp_path / "snapshot")
    node.kill()
    node.start()
    direct = connect(node, timeout=2)
    node.kill()
    restore(etcd, tmp_path / "snapshot")
    node.start()
    put_all(direct, b"new")


def test_a_member_that_moves_to_another_cluster_takes_no_clients_along(etcd, join, connect):
    staying, moving = join(), join("--keep-memory")
    eventually(lambda: len(connect(staying).stats()["members"]) == 2)
    direct = connect(staying, timeout=2)
    put_all(direct, b"old")
    key = held_by(staying)[0]
    moving.stop()
    moving.flags += ["--cluster", etcd.address + "-other"]
    moving.start()
    with alone(moving) as other:
        since = other.stats()["uptime_seconds"]
        eventually(lambda: other.stats()["uptime_seconds"] > since + 1.5)  # The client asks it meanwhile.
    assert eventually(lambda: direct.put([key], [b"new"]).ok)
    assert connect(staying).get([key]) == [b"new"]
    with pytest.raises(tensorway.UnavailableError, match="different clusters"):
        connect(support.listed([staying, moving]))


def test_no_client_reads_a_replaced_value_while_nodes_come_and_go(etcd, join):
    nodes = [join(grace=1) for _ in range(3)]
    # For each key, the lowest count that a read may give.
    floor, stale, checked, done = dict.fromkeys(KEYS[:60], 0), [], [], threading.Event()

    def write():
        with tensorway.connect(etcd.address) as cache:
            chance, count = random.Random(0), 0
            while not done.wait(0.005):
                count, keys = count + 1, chance.sample(list(floor), 3)
                results = cache.put(keys, [b"%d" % count] * 3) if count % 4 else cache.delete(keys)
                floor.update({key: count for key, got in zip(keys, results, strict=True) if got != Status.UNAVAILABLE})

    def read(transport):
        with tensorway.connect(etcd.address, transport=transport) as cache:
            while not done.wait(0.002):
                for key, least in list(floor.items()):
                    with contextlib.suppress(tensorway.UnavailableError):
                        if found := cache.get([key])[0]:
                            (checked if int(found) >= least else stale).append(key)

    threads = [threading.Thread(target=write), *(threading.Thread(target=read, args=(t,)) for t in ("auto", "tcp"))]
    for thread in threads:
        thread.start()
    try:
        join().stop()
        nodes[0].pause()
        eventually(lambda: len(members(etcd)) == 2)
        nodes[1].kill()
        nodes[0].resume()
        nodes[1].start()
        nodes[2].stop()
        nodes[2].start()
        eventually(lambda: len(members(etcd)) == 3)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not stale
    assert len(checked) > 100


def test_a_members_own_address_stands_for_its_cluster(etcd, join, connect, monkeypatch):
    nodes = [join(), join(), join()]
    cache = connect(etcd.address)
    put_all(cache, b"old")
    # It needs nothing of etcd.
    monkeypatch.setenv("TENSORWAY_ETCD_CA", "/absent")
    direct = connect(nodes[0])
    monkeypatch.delenv("TENSORWAY_ETCD_CA")
    assert direct.put(KEYS, [b"new"] * len(KEYS)).ok
    assert cache.get(KEYS) == [b"new"] * len(KEYS)

    nodes.append(join())
    nodes.pop(0).stop()
    put_all(direct, b"newer")
    assert cache.get(KEYS) == [b"newer"] * len(KEYS)
    assert run("cache", "clear", "--all", "--address", nodes[0].address).stdout == f"removed {len(KEYS)} keys\n"


def test_write_once_values_survive_a_join_a_leave_and_an_expiry(etcd, join, connect):
    nodes = [join(grace=1), join()]
    cache = connect(etcd.address, write_once=True, replicas=2)
    assert cache.put(KEYS, [b"kept"] * len(KEYS)).ok
    nodes += [join(), join()]
    nodes[1].stop()
    assert cache.get(KEYS) == [b"kept"] * len(KEYS)
    nodes[0].kill()
    eventually(lambda: len(members(etcd)) == 2)
    assert cache.get(KEYS) == [b"kept"] * len(KEYS)


def test_a_client_of_a_standalone_node_follows_it_into_a_cluster(etcd, join, node, connect):
    direct = connect(node)
    join()
    node.stop()
    node.flags += ["--cluster", etcd.address]
    node.start()
    put_all(direct, b"seen")
    assert connect(etcd.address).get(KEYS) == [b"seen"] * len(KEYS)


def test_a_lazy_client_starts_without_etcd_or_members(etcd, join):
    etcd.kill()
    with connect_lazily(etcd.address) as cache:
        assert cache.exists(["k"]) == [Status.UNAVAILABLE]
        etcd.start()
        join()
        put_all(cache, b"value")


def test_a_forked_child_follows_the_membership(etcd, join):
    leaver, _ = join(grace=1), join()
    source = """
        from support import eventually
        cache = tensorway.connect(sys.argv[1])
        if not os.fork():
            print("forked"), input()
            print(eventually(lambda: cache.put([str(number) for number in range(50)], [b""] * 50).ok))
            os._exit(0)
        os.wait()
    """
    with Program(source, etcd.address) as client:
        client.read()
        leaver.kill()
        client.tell()
        assert client.read() == "True"


def test_a_node_that_cannot_join_says_why_and_changes_nothing(etcd, join, tmp_path, monkeypatch):
    with pytest.raises(tensorway.UnavailableError, match="has no members"):
        tensorway.connect(etcd.address)
    node = join()
    before = member_list(etcd)
    with pytest.raises(tensorway.UnavailableError, match="does not speak HTTP"):
        tensorway.connect(f"etcd://{node.address}/test", timeout=20)
    assert "--advertise" in refusal(etcd, tmp_path, "--advertise", "0.0.0.0:7411")
    assert "duplicate" in refusal(etcd, tmp_path, "--advertise", node.address)
    (tmp_path / "refused").mkdir()
    shutil.copy(node.memory_file, tmp_path / "refused")
    assert "duplicate" in refusal(etcd, tmp_path)
    shutil.rmtree(tmp_path / "refused")
    with monkeypatch.context() as patch:
        patch.setenv("TENSORWAY_TOKEN", "another token")
        assert "has another token" in refusal(etcd, tmp_path)
        with pytest.raises(tensorway.AuthenticationError):
            tensorway.connect(etcd.address)
    assert member_list(etcd) == before

    etcd.control("put", "/tensorway/test/roster", json.dumps({**before, "version": 2}))
    assert "member list of version 2" in refusal(etcd, tmp_path)
    etcd.kill()
    assert "Connection refused" in refusal(etcd, tmp_path)


def test_a_node_whose_id_was_taken_while_it_hung_stops(etcd, join, tmp_path, capfd):
    hung = join()
    hung.pause()
    (tmp_path / "copy").mkdir()
    shutil.copy(hung.memory_file, tmp_path / "copy")
    heir = join(state_dir=tmp_path / "copy")
    hung.resume()
    assert hung.process.wait(60) == 1
    assert "has taken it over" in capfd.readouterr().err
    assert members(etcd) == [heir.address]


def test_a_client_connects_though_the_first_members_are_down(etcd, node):
    addresses = [*(f"127.0.0.1:{reserve_port()}" for _ in range(20)), node.address]
    listed = [{"id": number, "address": address, "weight": 1} for number, address in enumerate(addresses)]
    etcd.control("put", "/tensorway/test/roster", json.dumps({"version": 1, "members": listed}))
    with tensorway.connect(etcd.address) as cache:
        assert cache.stats()["clients"] == 1


def test_a_second_endpoint_is_tried(etcd, join):
    join()
    with tensorway.connect(f"etcd://127.0.0.1:{reserve_port()},{etcd.endpoint}/test") as cache:
        assert cache.put(["k"], [b"v"]).ok


def test_a_password_is_used_and_outlasts_etcds_restart(etcd, join, monkeypatch):
    require_login(etcd, monkeypatch)
    with pytest.raises(tensorway.AuthenticationError, match="TENSORWAY_ETCD_USER"):
        tensorway.connect(etcd.address)
    monkeypatch.setenv("TENSORWAY_ETCD_USER", "cache")
    monkeypatch.setenv("TENSORWAY_ETCD_PASSWORD", "wrong")
    with pytest.raises(tensorway.AuthenticationError, match="authentication failed"):
        tensorway.connect(etcd.address)
    monkeypatch.setenv("TENSORWAY_ETCD_PASSWORD", "secret")
    first = join()
    with tensorway.connect(etcd.address) as cache:
        etcd.kill()
        etcd.start()
        join()
        first.stop()
        put_all(cache, b"v")


def test_a_node_whose_login_is_refused_serves_no_plain_key_after_its_grace(etcd, join, connect, monkeypatch):
    require_login(etcd, monkeypatch)
    monkeypatch.setenv("TENSORWAY_ETCD_USER", "cache")
    monkeypatch.setenv("TENSORWAY_ETCD_PASSWORD", "secret")
    direct = connect(join(grace=1), timeout=2)
    put_all(direct, b"kept")
    # It would not hear of a node that joins with another login.
    etcd.control("user", "revoke-role", "cache", "cache")
    etcd.control("put", "/tensorway/test/ends-the-watch", "")
    eventually(lambda: set(direct.exists(KEYS)) == {Status.UNAVAILABLE})
    etcd.control("user", "grant-role", "cache", "cache")
    assert get_all(direct) == [b"kept"] * len(KEYS)


def test_tls_with_a_client_certificate(start_node, tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /O=test -addext"
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key], check=True)
    flags = ["--cert-file", cert, "--key-file", key, "--trusted-ca-file", cert, "--client-cert-auth"]
    control_flags = ["--cacert", cert, "--cert", cert, "--key", key]
    with Etcd(tmp_path / "etcd", scheme="https", flags=flags, control_flags=control_flags) as etcd:
        for settings in ({}, {"CA": cert}):
            for name, path in settings.items():
                monkeypatch.setenv(f"TENSORWAY_ETCD_{name}", str(path))
            with pytest.raises(tensorway.UnavailableError, match="TENSORWAY_ETCD_CERT"):
                tensorway.connect(etcd.address)
        monkeypatch.setenv("TENSORWAY_ETCD_CERT", str(cert))
        monkeypatch.setenv("TENSORWAY_ETCD_KEY", str(key))
        start_node("--cluster", etcd.address)
        with tensorway.connect(etcd.address) as cache:
            assert cache.put(["k"], [b"v"]).ok


def test_closing_a_client_ends_its_watch_without_waiting_for_it(etcd, join, monkeypatch):
    def watchers():
        return {thread for thread in threading.enumerate() if thread.name == "tensorway-watch"}

    join()
    monkeypatch.setattr(Registry.await_change, "__defaults__", (3600,))
    others = watchers()
    with tensorway.connect(etcd.address, timeout=20) as cache:
        put_all(cache, b"value")
        [watcher] = watchers() - others
    assert eventually(lambda: not watcher.is_alive())
