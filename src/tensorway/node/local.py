"""A private node for one program."""

import operator

from tensorway.cache.server.sizing import check_limits
from tensorway.net.address import Address
from tensorway.node.child import ChildNode
from tensorway.node.options import NodeOptions
from tensorway.units import parse_size


def local_node(*, memory: int | str | None = None, max_keys: int | None = None) -> "LocalNode":
    """Starts a node on a free loopback port, and returns once it serves.

    It needs no /dev/shm and leaves no file behind, however this process ends. Any process that has the token can
    use its address. `memory` is a size such as "1GiB"; the default fits what the host has free.
    """
    memory_bytes = None if memory is None else parse_size(memory, name="memory")
    max_keys = None if max_keys is None else operator.index(max_keys)
    check_limits(memory_bytes, max_keys)
    return LocalNode(memory_bytes, max_keys)


class LocalNode(ChildNode):
    """Stops when it is closed, or when the process that started it ends. Make one with local_node()."""

    def __init__(self, memory_bytes: int | None, max_keys: int | None, *, ucx: bool = False) -> None:
        listen = Address("127.0.0.1", 0)
        options = NodeOptions(listen=listen, memory_bytes=memory_bytes, max_keys=max_keys, ucx=ucx, private=True)
        super().__init__(options, stop_seconds=10)
