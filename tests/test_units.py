import numpy as np
import pytest

from tensorway import UsageError
from tensorway.units import check_seconds, format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (65536, 65536),
        ("65536", 65536),
        ("100B", 100),
        ("1GiB", 1 << 30),
        (" 1.5 gib ", 3 << 29),
        ("4Gi", 4 << 30),
        ("4g", 4 << 30),
        (".5M", 1 << 19),
        ("2GB", 2_000_000_000),
        ("72\u00a0KiB", 72 << 10),
    ],
)
def test_sizes_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GiB", "-1GiB", "1,5GiB", "1.5", "1e9", "1 XB", "9" * 5000, -1, 1.5, True, None])
def test_anything_else_is_refused(text):
    with pytest.raises(UsageError, match="not a size"):
        parse_size(text)


def test_sizes_print_in_binary_units():
    assert [format_size(size) for size in (0, 1023, 72 << 10, 3 << 29, 1 << 52)] == [
        "0 B",
        "1023 B",
        "72 KiB",
        "1.5 GiB",
        "4096 TiB",
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [np.float16, np.float32, np.int8])
def test_seconds_may_be_a_small_number_of_numpys(kind):
    assert check_seconds(kind(2), name="ttl") == 2
