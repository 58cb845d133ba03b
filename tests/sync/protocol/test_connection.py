import os
import struct

import pytest

from tensorway.sync import SyncError
from tensorway.sync.protocol import connection
from tensorway.sync.protocol import messages as m


def test_another_version_of_the_protocol_is_refused_clearly():
    read_fd, write_fd = os.pipe()
    os.write(write_fd, b"a login script's banner\n" + connection.MAGIC + struct.pack("<I", m.VERSION + 1))
    with connection.Connection(read_fd, write_fd, peer="gpu-7", timeout=20) as line:  # noqa: SIM117
        with pytest.raises(SyncError, match=r"gpu-7 sent version 2 of the sync protocol.*same release"):
            line.receive()
