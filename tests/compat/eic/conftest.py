import itertools

import pytest

import eic


@pytest.fixture
def log_dir(tmp_path):
    return tmp_path / "not" / "yet" / "there"


@pytest.fixture
def logged(log_dir):
    return lambda: "".join(path.read_text() for path in log_dir.glob("*.log"))


@pytest.fixture
def init_option(tmp_path, log_dir):
    """Makes an InitOption whose flag file holds the given lines."""
    numbers = itertools.count()

    def make(*flags, **fields):
        option = eic.InitOption(**{"log_dir": str(log_dir), **fields})
        if flags:
            path = tmp_path / f"{next(numbers)}.flags"
            path.write_text("\n".join(flags))
            option.flag_file = str(path)
        return option

    return make


@pytest.fixture
def new_client(node, init_option):
    def make(*flags, instance_id="test", **fields):
        client = eic.Client()
        assert client.init(instance_id, node.address, init_option(*flags, **fields)) == 0
        return client

    return make


@pytest.fixture
def transport_flag(transport):
    return f"--tensorway_transport={transport}"


@pytest.fixture
def client(new_client, transport_flag):
    return new_client(transport_flag)
