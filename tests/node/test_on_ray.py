from pathlib import Path

import pytest

import tensorway
from offline import run_ray_tests
from support import Program


@pytest.mark.services
@pytest.mark.timeout(600)
def test_one_call_starts_a_node_on_each_host_of_a_real_ray_cluster(tmp_path):
    run_ray_tests(Path(__file__).with_name("ray_hosts.py"), tmp_path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"memory": "lots"}, "memory"),
        ({"disk": "/nvme"}, "go together"),
        ({"disk_size": "1GiB"}, "go together"),
        ({"cluster": "127.0.0.1:2379"}, "etcd://HOST:PORT/NAME"),
        ({"port": 70000}, "port is 70000"),
        ({"timeout": -1}, "timeout"),
        ({}, r"ray\.init"),
    ],
)
def test_misuse_is_refused_and_starts_no_ray(options, complaint):
    with pytest.raises(tensorway.UsageError, match=complaint):
        tensorway.ray_nodes(**options)


def test_without_ray_the_error_names_the_extra():
    source = """
        sys.modules["ray"] = None
        try:
            tensorway.ray_nodes()
        except tensorway.MissingExtraError as error:
            print(error)
    """
    with Program(source) as program:
        assert "needs the 'ray' extra" in program.read()
