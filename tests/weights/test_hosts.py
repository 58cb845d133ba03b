"""What crosses between hosts, each a network namespace with a node of its own. Host 0 publishes."""

import contextlib
import json
import subprocess

import pytest

from hosts import Hosts
from support import MIB, Node, Program

pytestmark = pytest.mark.services

COUNT, MODEL_BYTES = 4, 96 * MIB
END = """
    import json, threading
    from weights.models import blank, digest_of, model, step
    from tensorway.weights import Publisher, Subscriber
    state = model(mib=96)
    if sys.argv[2] == "0":
        with Publisher("policy", sys.argv[1]) as out:
            for seed, _ in enumerate(sys.stdin):
                version = out.publish(step(state, seed))
                print(json.dumps([version.digest, version.delta_bytes]))
    # Engines that take new tensors each time, as vLLM does, and others that keep theirs.
    sources, replicas = [Subscriber("policy", sys.argv[1]) for _ in range(3)], [blank(state) for _ in range(3)]

    def load(source, replica):
        replica.update(source.tensors()) if sys.argv[2] == "1" else source.load_into(replica)

    for _ in sys.stdin:
        engines = [threading.Thread(target=load, args=pair) for pair in zip(sources, replicas)]
        [engine.start() for engine in engines], [engine.join() for engine in engines]
        print(*set(map(digest_of, replicas)))
"""


def test_a_host_fetches_one_copy_and_then_only_deltas_and_the_publisher_sends_each_once(tmp_path):
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(Hosts(COUNT))
        address, folders = (
            ",".join(f"{ip}:7411" for ip in hosts.ips),
            [tmp_path / f"state{host}" for host in range(COUNT)],
        )
        for host, ip in enumerate(hosts.ips):
            node = Node(folders[host], "320MiB", prefix=hosts.on(host), address=f"{ip}:7411")
            node.start()
            stack.callback(node.kill)

        def start(host):
            # The hosts share a file system, so each is shown only its own node's socket.
            hide = "".join(f"mount -t tmpfs none {folder} && " for folder in folders if folder != folders[host])
            prefix = [*hosts.on(host), "sh", "-c", hide + 'exec "$@"', "sh"]
            return stack.enter_context(Program(END, address, host, prefix=prefix))

        def traffic():
            files = [f"/sys/class/net/eth0/statistics/{way}_bytes" for way in ("tx", "rx")]
            return [
                list(map(int, subprocess.check_output([*hosts.on(host), "cat", *files]).split()))
                for host in range(COUNT)
            ]

        publisher, *subscribers = map(start, range(COUNT))
        for number in (1, 2, 3):
            before = traffic()
            publisher.tell()
            digest, delta_bytes = json.loads(publisher.read())
            for each in subscribers:
                each.tell()
            assert [each.read() for each in subscribers] == [digest] * len(subscribers)
            (sent, _), *others = (
                [now - then for now, then in zip(*pair, strict=True)] for pair in zip(traffic(), before, strict=True)
            )
            assert number == 1 or delta_bytes < 0.003 * MODEL_BYTES
            # Requests and heartbeats come on top.
            most = 1.2 * MODEL_BYTES if number == 1 else 2 * delta_bytes + 0.003 * MODEL_BYTES
            assert max(sent, *(received for _, received in others)) < most
