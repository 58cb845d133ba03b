import pytest

from tensorway import chain_keys
from tensorway.cache.chains import tagged


def tag(key):
    return key[1 : key.index("}")]


def test_a_key_covers_the_salt_its_block_and_all_before_it():
    keys = chain_keys(["a", b"b", "c"], salt="model")
    assert chain_keys(iter([b"a", bytearray(b"b")]), salt=b"model") == keys[:2]
    others = [
        chain_keys(["a", "b", "c"], salt="other")[2],
        chain_keys(["x", "b", "c"], salt="model")[2],
        chain_keys(["a", "bc"], salt="model")[1],
        chain_keys(["ab", "", "c"], salt="model")[2],
        chain_keys(["b", "c"], salt="modela")[1],
    ]
    assert len({*keys, *others}) == 8
    assert chain_keys([]) == []


def test_a_chain_changes_its_place_only_at_its_anchors():
    tags = [tag(key) for key in chain_keys(map(str, range(5000)))]
    assert [depth for depth in range(1, 5000) if tags[depth] != tags[depth - 1]] == [1, 8, 64, 512, 4096]


def test_a_chain_can_be_continued():
    digests = [f"{number:08x}" for number in range(100)]
    whole = tagged(digests)
    assert tagged(digests[30:], start=30, anchor=tag(whole[29])) == whole[30:]


@pytest.mark.parametrize("blocks", ["one block", b"one block", [[1, 2, 3]], [None]])
def test_what_is_not_a_list_of_blocks_is_refused(blocks):
    with pytest.raises(TypeError, match=r"[Bb]lock"):
        chain_keys(blocks)
