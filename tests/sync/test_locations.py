from pathlib import Path

import pytest

from tensorway import UsageError
from tensorway.sync.locations import parse_location


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("ckpt", ("local", "", b"ckpt")),
        ("./12:00", ("local", "", b"./12:00")),
        (Path("a:b"), ("local", "", b"a:b")),
        ("tw://[::1]:7411/a b/%20?#", ("node", "[::1]:7411", b"/a b/%20?#")),
        ("gpu-1:ckpt", ("ssh", "gpu-1", b"ckpt")),
        ("me@corp.example@gpu:/a:b@c", ("ssh", "me@corp.example@gpu", b"/a:b@c")),
        ("me@[::1]:/a", ("ssh", "me@::1", b"/a")),
    ],
)
def test_locations_are_read_as_people_type_them(text, parsed):
    assert parse_location(text)[1:] == parsed


@pytest.mark.parametrize(
    "text",
    ["", "a\0b", "x" * 5000, "s3://bucket/a", "tw://host/a", "tw://host:1", "host:", ":a", "-oProxy=x:a", "a b:c"],
)
def test_what_is_no_location_is_refused(text):
    with pytest.raises(UsageError):
        parse_location(text)


@pytest.mark.parametrize("path", ["/data", "~/data", ""])
def test_a_port_is_not_taken_for_a_folder(path):
    with pytest.raises(UsageError, match="--ssh 'ssh -p 2222'"):
        parse_location(f"me@gpu-2:2222:{path}")
    assert parse_location(f"gpu-2:./2222:{path}").kind == parse_location("gpu-2:12:00/data").kind == "ssh"


def test_a_nodes_address_without_its_scheme_is_not_taken_for_ssh():
    with pytest.raises(UsageError, match="put tw:// before it"):
        parse_location("gpu-2:7411/data")
    assert parse_location("gpu-2:./7411/data").kind == parse_location("gpu-2:2025/data").kind == "ssh"
