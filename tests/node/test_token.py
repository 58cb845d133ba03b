import concurrent.futures
import socket
import threading
import time

import msgspec
import pytest

import tensorway
from faults import Proxy
from support import eventually
from tensorway import AuthenticationError, Status
from tensorway.cache.messages import Greeting
from tensorway.net import handshake
from tensorway.net.dial import Endpoint, dial
from tensorway.net.token import ensure_token, read_token


def test_a_wrong_or_missing_token_is_refused_on_loopback(node, transport, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWAY_TOKEN", "wrong")
    with pytest.raises(AuthenticationError, match="refused the token from TENSORWAY_TOKEN"):
        tensorway.connect(node.address, transport=transport)
    monkeypatch.delenv("TENSORWAY_TOKEN")
    monkeypatch.setenv("TENSORWAY_HOME", str(tmp_path / "stranger"))
    with pytest.raises(AuthenticationError, match=r"Cannot read the token in .*stranger.*Copy the node's"):
        tensorway.connect(node.address, transport=transport)


def test_a_local_node_needs_the_token_too(monkeypatch):
    with tensorway.local_node(memory="1MiB") as node:
        monkeypatch.setenv("TENSORWAY_TOKEN", "wrong")
        with pytest.raises(AuthenticationError):
            tensorway.connect(node.address)


def test_the_unix_socket_hands_over_the_memory_only_for_the_token(node):
    def knock(token):
        endpoint = Endpoint(socket.AF_UNIX, bytes(node.state_dir / "node.sock"))
        greeting = msgspec.msgpack.encode(Greeting(b"me", 1))
        return dial(endpoint, peer="node", token=token, greeting=greeting, deadline=time.monotonic() + 20)

    assert len(knock(None).files) == 2
    with pytest.raises(AuthenticationError):
        knock("wrong")


def test_the_token_never_crosses_the_wire_and_a_recording_gets_nobody_in(node, home):
    sent, received = [], []
    with Proxy(node) as proxy:
        proxy.edit_requests = lambda chunk: sent.append(chunk) or chunk
        proxy.edit_replies = lambda chunk: received.append(chunk) or chunk
        with tensorway.connect(proxy.address, transport="tcp") as cache:
            assert cache.put(["k"], [b"v"]).ok
            recording = b"".join(sent)
            assert cache.delete(["k"]).ok
    token = read_token(home / "token")
    assert not any(form in b"".join(sent + received) for form in (token.encode(), bytes.fromhex(token)))

    with socket.create_connection(node.endpoint, 20) as replay:
        replay.sendall(recording)
        inbox = handshake.Inbox("node")
        inbox.feed(replay.makefile("rb").read())
    assert inbox.take(handshake.Challenge)
    assert inbox.take(handshake.Welcome).proof is None
    assert tensorway.connect(node.address).get(["k"]) == [None]


def test_a_client_refuses_a_server_that_does_not_hold_the_token(monkeypatch):
    def pretend():
        with server.accept()[0] as client:
            messages = handshake.Challenge(bytes(32)), handshake.Welcome(bytes(32))
            client.sendall(handshake.PREAMBLE + b"".join(map(handshake.encode, messages)))
            client.makefile("rb").read()

    monkeypatch.setenv("TENSORWAY_TOKEN", "secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=pretend, daemon=True).start()
        with pytest.raises(AuthenticationError, match="could not prove"):
            tensorway.connect(f"127.0.0.1:{server.getsockname()[1]}")


def test_a_client_follows_a_new_token_file_after_a_restart(node, cache, home):
    node.kill()
    (home / "token").unlink()
    assert cache.exists(["k"]) == [Status.UNAVAILABLE]
    node.start()
    assert eventually(lambda: cache.put(["k"], [b"v"]).ok)


def test_racing_first_uses_make_one_private_token(home):
    with concurrent.futures.ProcessPoolExecutor(8) as pool:
        [token] = {future.result() for future in [pool.submit(ensure_token) for _ in range(8)]}
    assert len(token) == 64
    assert [(path.name, path.stat().st_mode & 0o777) for path in home.iterdir()] == [("token", 0o600)]

    (home / "token").chmod(0o644)
    assert (ensure_token(), (home / "token").stat().st_mode & 0o777) == (token, 0o600)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["sécret", "sécret\n", " sécret \r\n\r\n"])
def test_a_token_file_reads_the_same_however_it_was_saved(tmp_path, encoding, text):
    (tmp_path / "token").write_bytes(text.encode(encoding))
    assert read_token(tmp_path / "token") == "sécret"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\n", "is empty"), (b"x" * 5000, "too long"), ("secret".encode("utf-16"), "Save it again as UTF-8")],
)
def test_a_file_that_holds_no_token_is_named(tmp_path, content, cause):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(AuthenticationError, match=cause):
        read_token(tmp_path / "token")
