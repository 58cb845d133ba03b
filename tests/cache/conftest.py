import pytest


@pytest.fixture
def small(start_node, connect):
    """Has room for exactly 64 values of 64 KiB."""
    return connect(start_node(memory="4MiB"))
