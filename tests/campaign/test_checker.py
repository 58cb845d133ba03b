"""Quick checks of the campaign itself."""

import pytest
from campaign import builds
from campaign.cache_client import judge, make_value


def test_the_judge_can_fail():
    good = make_value("k", 5)
    assert judge("k", good, 5) is None
    assert "revived" in judge("k", good, 6)
    assert "torn" in judge("k", good[:-1] + bytes([good[-1] ^ 1]), 0)
    assert "torn" in judge("other", good, 0)


@pytest.mark.parametrize("bug", builds.BUGS)
def test_each_planted_bug_still_fits_the_source(bug):
    assert builds.sources_with(bug) != builds.sources_with(None)
