import random

import pytest

from tensorway.runs.analysis.changes import find_changes


def made(seed, points=100):
    chance = random.Random(seed)
    return chance, [chance.gauss(100, 1) for _ in range(points)]


def test_a_step_of_five_per_cent_is_found_within_two_points():
    found = 0
    for seed in range(40):
        chance, values = made(seed)
        at, factor = chance.randrange(10, 91), chance.choice([0.95, 1.05])
        changes = find_changes(values[:at] + [value * factor for value in values[at:]])
        found += len(changes) == 1 and abs(changes[0].index - at) <= 2 and abs(changes[0].size + 1 - factor) < 0.015
    assert found >= 38


@pytest.mark.parametrize("kind", ["flat", "spikes", "adjacent spikes", "two modes", "wandering", "rounded"])
def test_a_series_that_keeps_its_level_raises_few_alarms(kind):
    alarms = 0
    for seed in range(40):
        chance, values = made(seed)
        if kind.endswith("spikes"):
            start = chance.randrange(98)
            for index in chance.sample(range(100), 3) if kind == "spikes" else range(start, start + 3):
                values[index] *= chance.choice([0.8, 1.05, 1.2, 3])
        elif kind == "two modes":
            values = [value * chance.choice([1, 40]) for value in values]
        elif kind == "wandering":
            for index in range(1, 100):
                values[index] += 0.5 * (values[index - 1] - 100)
        elif kind == "rounded":
            values = [round(value / 3) for value in values]
        alarms += len(find_changes(values))
    # Where each point pulls the next along, some stretches really do lie at another level.
    assert alarms <= (6 if kind == "wandering" else 2)


def test_each_change_has_the_levels_just_before_and_after_it():
    values = [10.0] * 30 + [12.0] * 8 + [9.0] * 5
    assert [(each.index, each.before, each.after) for each in find_changes(values)] == [(30, 10, 12), (38, 12, 9)]


def test_a_change_under_the_smallest_size_is_not_reported():
    values = [100.0] * 20 + [100.5] * 20
    assert [len(find_changes(values)), len(find_changes(values, min_change=0.001))] == [0, 1]


@pytest.mark.parametrize("values", [[], [1.0], [0.0] * 50, [1.0] * 5 + [2.0] * 4, [1e308, -1e308] * 20])
def test_a_short_or_odd_series_has_no_change(values):
    assert find_changes(values) == []


def test_a_level_may_be_zero_or_negative():
    assert [each.size for each in find_changes([0.0] * 10 + [-4.0] * 10 + [-2.0] * 10)] == [-1, 0.5]
