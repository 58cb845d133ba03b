"""Quick checks of the campaign itself."""

import types

import pytest
from campaign import builds, weights_client
from campaign.cache_client import judge, make_value
from weights.models import digest_of


def test_the_judge_can_fail():
    good = make_value("k", 5)
    assert judge("k", good, 5) is None
    assert "revived" in judge("k", good, 6)
    assert "torn" in judge("k", good[:-1] + bytes([good[-1] ^ 1]), 0)
    assert "torn" in judge("other", good, 0)


def test_the_judge_of_weights_can_fail():
    good, other = weights_client.state_of(5), weights_client.state_of(6)
    version = types.SimpleNamespace(number=2, digest=digest_of(good))
    assert weights_client.judge(version, good, 2) is None
    assert "lost" in weights_client.judge(version, good, 3)
    assert "wrong" in weights_client.judge(version, other, 2)
    version.digest = digest_of(mixed := good | {"embed": other["embed"]})
    assert "wrong" in weights_client.judge(version, mixed, 2)


@pytest.mark.parametrize("bug", builds.BUGS)
def test_each_planted_bug_still_fits_the_source(bug):
    assert builds.sources_with(bug) != builds.sources_with(None)
