import dataclasses
import hashlib
import subprocess
import sys

import pytest

from tensorway.engines.keys import KeyScheme

SCHEME = KeyScheme(model="model", layout="layout", block_size=4)
TOKENS = list(range(100, 114))


def test_only_whole_blocks_have_keys():
    assert [len(SCHEME.keys(TOKENS[:length])) for length in (0, 3, 4, 7, 8, 14)] == [0, 0, 1, 1, 2, 3]


@pytest.mark.parametrize("position", range(12))
def test_a_token_changes_its_own_key_and_all_later_ones(position):
    changed = [*TOKENS[:position], 7, *TOKENS[position + 1 :]]
    same = [old == new for old, new in zip(SCHEME.keys(TOKENS), SCHEME.keys(changed), strict=True)]
    assert same == [block < position // 4 for block in range(3)]


def test_equal_blocks_at_different_positions_have_different_keys():
    assert len(set(SCHEME.keys([5] * 12))) == 3


@pytest.mark.parametrize(
    "change",
    [
        {"model": "m"},
        {"layout": "l"},
        {"block_size": 2},
        {"salt": "s"},
        {"model": "mode", "layout": "llayout"},
    ],
)
def test_different_schemes_share_no_key(change):
    assert not set(SCHEME.keys(TOKENS)) & set(dataclasses.replace(SCHEME, **change).keys(TOKENS))


def test_the_key_format_is_fixed():
    root = hashlib.sha256(b'{"block_size": 4, "layout": "layout", "model": "model", "salt": ""}').digest()
    block = b"".join(token.to_bytes(8, "little") for token in TOKENS[:4])
    digest = hashlib.sha256(root + block).hexdigest()
    assert SCHEME.keys(TOKENS)[0] == f"kv1/{{{digest[:8]}}}{digest}"


def test_a_long_prompt_has_few_places_however_its_keys_were_made():
    tokens, grown = list(range(400)), []
    for start in range(0, 400, 4):
        grown += SCHEME.keys(tokens[start : start + 4], after=grown)
    assert grown == SCHEME.keys(tokens)
    assert len({key.partition("}")[0] for key in grown}) == 4


def test_keys_need_no_torch():
    code = "import sys, tensorway.engines.keys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("cut", [4, 8])
def test_a_chain_can_be_continued(cut):
    extras = [b"", b"image", b""]
    head = SCHEME.keys(TOKENS[:cut], extras=extras)
    assert head + SCHEME.keys(TOKENS[cut:], after=head, extras=extras[cut // 4 :]) == SCHEME.keys(TOKENS, extras=extras)


def test_an_extra_changes_its_own_key_and_all_later_ones():
    chains = [SCHEME.keys(TOKENS, extras=[b"", extra, b""]) for extra in (b"", b"cat", b"dog")]
    assert [len(set(keys)) for keys in zip(*chains, strict=True)] == [1, 3, 3]


def test_an_engines_own_names_are_bound_to_the_scheme_and_meet_no_chain():
    block = b"".join(token.to_bytes(8, "little") for token in TOKENS[:4])
    other = dataclasses.replace(SCHEME, model="other")
    assert len({*SCHEME.adopt([block, b"b"]), *other.adopt([block, b"b"]), SCHEME.keys(TOKENS)[0]}) == 5
