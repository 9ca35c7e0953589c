"""The search, on made-up costs."""

import dataclasses
import itertools
import math
import os
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

from tilebook.tiling import choice
from tilebook.tiling.space import Space
from tilebook.tune import search

SIZES = (1, 2, 4, 8, 16, 32)


@dataclasses.dataclass(frozen=True)
class Point:
    a: int
    b: int
    c: int = 1
    kind: str = "rows"


def search_of(space, cost):
    declared = choice.tunable(lambda size: space)
    return search.Search(choice.Request(declared, (1,), space.rule, "rule"), lambda point, memory: cost(point))


def tried(space, cost):
    """The tilings in the order of the search, with no workers."""
    found = search_of(space, cost)
    while (point := found.next_tiling()) is not None:
        found.costs[point] = cost(point)
    return list(found.costs)


def apart(*sizes):
    return math.log2(max(sizes) / min(sizes))


COUPLED = {
    "two must grow together": (lambda p: 10 * apart(p.a, p.b) - math.log2(p.a) + p.c, Point(32, 32, 1)),
    "all must grow together": (lambda p: 10 * apart(p.a, p.b, p.c) - math.log2(p.a), Point(32, 32, 32)),
    "one grows as another shrinks": (lambda p: 10 * apart(p.a * p.b, 16) - math.log2(p.a) + p.c, Point(16, 1, 1)),
}


@pytest.mark.parametrize("name", COUPLED)
def test_fields_that_pay_only_together_are_changed_together(name):
    cost, best = COUPLED[name]
    start = Point(4, 4, 4)
    assert all(cost(dataclasses.replace(start, **{field: size})) >= cost(start) for field in "ab" for size in SIZES)
    order = tried(Space(start, vary=dict.fromkeys("abc", SIZES)), cost)
    assert min(order, key=cost) == best and order.index(best) < 40  # of 216


def test_a_tile_that_fits_only_when_narrower_is_reached():
    space = Space(Point(2, 32), vary={"a": SIZES, "b": SIZES}, fits=lambda p: p.a * p.b <= 64)
    assert Point(32, 2) in tried(space, lambda p: 1000 / (p.a * p.b) + 1 / p.a)[:15]


def test_a_far_move_leaves_a_local_minimum():
    def cost(p):
        return 1 / (p.a * p.b) if min(p.a, p.b) >= 8 and p.kind == "columns" else p.a + p.b

    space = Space(Point(1, 1), vary={"a": SIZES, "b": SIZES, "kind": ("rows", "columns")})
    assert min(tried(space, cost), key=cost) == Point(32, 32, kind="columns")


@settings(max_examples=12)
@given(st.randoms(use_true_random=True), st.sampled_from(SIZES[1:]))
def test_the_search_keeps_to_what_fits_and_ends_where_no_two_steps_gain(draw, most):
    costs = {Point(*sizes): draw.random() for sizes in itertools.product(SIZES, repeat=3)}
    space = Space(Point(1, 1), vary=dict.fromkeys("abc", SIZES), fits=lambda p: p.a * p.b <= most)
    order = tried(space, costs.get)
    best = min(order, key=costs.get)
    assert all(map(space.fits, order))
    for point in filter(space.fits, costs):
        steps = sorted(apart(getattr(point, field), getattr(best, field)) for field in "abc")
        assert steps[0] > 0 or steps[2] > 1 or costs[point] >= costs[best]


def test_a_candidate_that_crashes_is_passed_over():
    space = Space(Point(1, 1), vary={"a": SIZES[:4]}, fits=lambda p: p.a < 8)
    found = search_of(space, lambda point: os.abort() if point.a == 2 else -point.a)
    found.run(60, 2, lambda point: None)
    assert found.ranking() == [Point(4, 1), Point(1, 1)] and found.dropped == {Point(8, 1)}
    assert "crashed" in found.failures[Point(2, 1)]


def test_the_budget_ends_the_search_and_keeps_what_was_found():
    found = search_of(Space(Point(1, 1), [Point(2, 1)]), lambda point: point.a == 1 or time.sleep(600))
    found.run(4, 2, lambda point: None)
    assert found.ranking() == [Point(1, 1)]


def test_a_count_of_trials_ends_the_search_too():
    found = search_of(Space(Point(1, 1), vary={"a": SIZES}), lambda point: -point.a)
    found.run(600, 1, lambda point: None, trials=3)
    assert [point.a for point in found.ranking()] == [4, 2, 1]
