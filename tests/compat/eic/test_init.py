import gc
import subprocess
import sys
import threading

import psutil
import pytest
from compat.eic.calls import FAILED, MISSING, SUCCESS, mexist, mget_allocating, mset

import eic
from support import eventually, listed, run
from tensorway.compat.eic.flags import Flags
from tensorway.compat.eic.names import node_address


@pytest.mark.parametrize("form", ["{0}", "eic://{0}", "eic://{0}/", " {0}/ ", "EIC://{0}/, eic://{0},"])
def test_every_form_of_an_endpoint_reaches_the_node(node, new_client, form):
    mset(new_client(), {"k": b"v"})
    client = eic.Client()
    assert client.init("test", form.format(node.address), eic.InitOption()) == 0
    assert mget_allocating(client, ["k"])[2] == [b"v"]


def test_lists_and_ipv6_endpoints_keep_their_addresses():
    assert node_address("eic://[::1]:7411/ , eic://node-2:7411/") == "[::1]:7411,node-2:7411"


@pytest.mark.parametrize("endpoint", [None, "", "eic://"])
def test_an_empty_endpoint_means_the_usual_setting(node, new_client, monkeypatch, endpoint):
    mset(new_client(), {"k": b"v"})
    monkeypatch.setenv("TENSORWAY_ADDRESS", node.address)
    client = eic.Client()
    assert client.init("test", endpoint, eic.InitOption()) == 0
    assert mexist(client, ["k"]) == (SUCCESS, [SUCCESS])


def test_a_malformed_endpoint_is_a_code_and_is_named(init_option, logged):
    assert eic.Client().init("test", "eic://127.0.0.1:port", init_option()) != 0
    assert "127.0.0.1:port" in logged()


@pytest.mark.parametrize("number", range(4))
def test_every_transport_type_uses_shared_memory_on_one_host(new_client, logged, number):
    client = new_client(transport_type=eic.TransportType(number), multi_net_local_interface_names="eth1")
    assert mset(client, {"k": b"v"})[0] == SUCCESS
    assert "over shm" in logged()


def test_a_longer_timeout_in_the_flag_file_outlasts_a_stall(node, new_client, logged):
    client = new_client("--tensorway_transport=tcp", "--eic_client_kv_req_timeout_in_ms=60000")
    assert "over tcp" in logged()
    node.pause()
    threading.Timer(Flags().timeout_seconds + 0.5, node.resume).start()
    assert mexist(client, ["k"]) == (SUCCESS, [MISSING])


def test_the_flag_file_names_the_token(start_node, init_option, logged, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWAY_TOKEN", "the-right-secret-0123456789abcdef")
    node = start_node()
    monkeypatch.setenv("TENSORWAY_TOKEN", "the-wrong-secret-0123456789abcdef")
    assert eic.Client().init("test", node.address, init_option()) != 0
    assert "token" in logged().partition("init failed: ")[2]

    path = tmp_path / "secret"
    path.touch(mode=0o600)
    path.write_text("the-right-secret-0123456789abcdef\n")
    assert eic.Client().init("test", node.address, init_option(f"--tensorway_token_file={path}")) == 0
    assert "secret-0123" not in logged()


def test_a_bad_flag_fails_init_and_is_named(node, init_option, logged):
    option = init_option("# timeouts", "--eic_client_rpc_timeout_in_ms=5s")
    assert eic.Client().init("test", node.address, option) != 0
    assert f"{option.flag_file}, line 2: --eic_client_rpc_timeout_in_ms is '5s'" in logged()


def test_a_log_level_may_be_unset_and_a_bad_one_is_a_code(node, new_client, init_option, logged, caplog):
    new_client(log_level=None)
    assert "INFO" in logged()
    assert eic.Client().init("test", node.address, init_option(log_level=6)) == FAILED
    assert "init failed: log_level is 6" in caplog.text


def test_a_name_that_no_call_could_use_fails_init(node, init_option, logged):
    assert eic.Client().init("i" * 1019, node.address, init_option()) == SUCCESS
    assert eic.Client().init("i" * 1019, node.address, init_option("--tensorway_namespace=n")) == FAILED
    assert "init failed: The namespace has 1025 bytes" in logged()


def test_a_scoped_token_that_no_call_could_use_fails_init(node, init_option, logged, monkeypatch):
    monkeypatch.setenv("TENSORWAY_TOKEN", run("token", "create", "eic/prod", "eic/test/team").stdout.strip())
    client = eic.Client()
    assert client.init("prod", node.address, init_option()) == FAILED
    assert "does not allow the namespace 'eic/prod/'" in logged().partition("init failed: ")[2]
    assert client.init("test", node.address, init_option()) == SUCCESS
    assert mset(client, {"k": b"v"}, ns="team")[0] == SUCCESS


def test_a_misspelt_flag_of_ours_is_ignored_with_a_warning(new_client, logged):
    new_client("--tensorway_namespce=team")
    assert "line 1: --tensorway_namespce is unknown" in logged()


def test_a_failed_init_says_why_on_stderr_as_well_as_in_the_log(node, log_dir, logged):
    node.stop()
    program = "import eic, sys; print(eic.Client().init('', sys.argv[1], eic.InitOption(log_dir=sys.argv[2])))"
    command = [sys.executable, "-c", program, node.address, log_dir]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "StatusCode.FAILED\n"
    assert node.address in done.stderr.partition("init failed: ")[2]
    assert node.address in logged().partition("init failed: ")[2]


def test_calls_before_init_fail_with_codes(caplog):
    assert mexist(eic.Client(), ["a", "b"]) == (FAILED, [FAILED] * 2)
    assert "Call init first" in caplog.text


def test_a_second_init_replaces_the_first_even_when_it_fails(node, new_client, init_option):
    client = new_client(instance_id="one")
    mset(client, {"k": b"v"})
    assert client.init("two", node.address, init_option()) == 0
    assert mexist(client, ["k"]) == (SUCCESS, [MISSING])
    assert client.init("one", node.address, init_option("--tensorway_transport=none")) != 0
    assert mexist(client, ["k"]) == (FAILED, [FAILED])


def test_the_client_recovers_when_a_killed_node_returns(node, client):
    mset(client, {"k": b"kept"})
    node.kill()
    assert mexist(client, ["k"])[0] == FAILED
    node.start()
    eventually(lambda: mget_allocating(client, ["k"]) == (SUCCESS, [SUCCESS], [b"kept"]))


def test_dropped_clients_give_back_their_descriptors(new_client, transport_flag):
    mset(new_client(transport_flag), {"k": b"v"})
    gc.collect()
    before = psutil.Process().num_fds()
    for _ in range(10):
        mset(new_client(transport_flag), {"k": b"v"})
    gc.collect()
    eventually(lambda: psutil.Process().num_fds() <= before)


def test_the_collector_may_drop_a_client_from_the_clients_own_thread(start_node, init_option):
    """Connectors lie in cycles, and a collection runs on whichever thread allocates, with that thread's locks held."""
    program = """
import gc, sys, threading, eic
from tensorway.cache.client.reports import Reports

dropped, collected = threading.Event(), threading.Event()
Reports._tell_any_node = lambda *_: (dropped.wait(), gc.collect(), collected.set())
gc.disable()
client = eic.Client()
client.cycle = client
assert client.init("test", sys.argv[1], eic.InitOption(flag_file=sys.argv[2])) == 0
client.mget(["missing"])
del client
dropped.set()
assert collected.wait(60)
"""
    flags = init_option("--tensorway_write_once", "--eic_client_rpc_timeout_in_ms=20000").flag_file
    command = [sys.executable, "-c", program, listed([start_node(), start_node()]), flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        (0, ["INFO", "WARNING", "ERROR"]),
        (1, ["INFO", "WARNING", "ERROR"]),
        (2, ["INFO", "WARNING", "ERROR"]),
        (3, ["WARNING", "ERROR"]),
        (4, ["ERROR"]),
        (5, []),
    ],
)
def test_the_log_keeps_what_reaches_its_level(new_client, logged, level, expected):
    client = new_client(log_level=eic.LogLevel(level))
    mset(client, {"k": b"v"}, ns="team")
    mexist(client, ["k"])
    mset(client, {"k": b"v"}, ttl_second=-5)
    assert [line.split()[2] for line in logged().splitlines()] == expected


def test_the_log_says_once_why_the_node_was_lost(node, new_client, logged):
    first, second = new_client(), new_client()
    node.kill()
    mexist(first, ["k"])
    lost = [line for line in logged().splitlines() if "WARNING" in line and node.address in line]
    assert len(lost) == 1
    assert mexist(second, ["k"])[0] == FAILED


def test_a_log_dir_that_cannot_be_made_costs_only_the_log(new_client, tmp_path, caplog):
    (tmp_path / "file").touch()
    client = new_client(log_dir=tmp_path / "file" / "logs")
    assert mset(client, {"k": b"v"})[0] == SUCCESS
    assert "file/logs cannot be written" in caplog.text


@pytest.mark.parametrize("field", ["log_dir", "flag_file"])
def test_a_path_whose_backslash_became_a_nul_fails_init_with_a_code(node, caplog, field):
    option = eic.InitOption()
    setattr(option, field, "logs\0a")
    assert eic.Client().init("test", node.address, option) == FAILED
    assert "holds a NUL" in caplog.text


def test_write_once_keys_with_replicas_outlast_a_node(start_node, init_option):
    nodes, client = [start_node(), start_node()], eic.Client()
    option = init_option("--tensorway_write_once", "--tensorway_replicas=2", "--eic_client_rpc_timeout_in_ms=20000")
    assert client.init("test", ",".join(node.address for node in nodes), option) == 0
    values = {f"key{number}": b"value" for number in range(32)}
    assert mset(client, values)[0] == SUCCESS
    nodes[0].kill()
    assert mexist(client, list(values)) == (SUCCESS, [SUCCESS] * 32)
