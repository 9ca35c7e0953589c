"""Views of strided tensors, and the tiles that they are cut into."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilebook.tiling import chip
from tilebook.tiling.boxes import AS_STORED, ORDERS, Box
from tilebook.tiling.cut import Budget, cut_box, spread_box
from tilebook.tiling.space import ceil_div, spread_elements, spread_rows, waves
from tilebook.tiling.strides import enclosing


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 30)), min_size=1, max_size=3),
    st.integers(0, 40),
    st.integers(0, 9),
)
def test_a_tensor_with_any_strides_is_a_slice_of_what_encloses_it(axes, offset, spare):
    sizes, strides = zip(*axes, strict=True)
    reach = offset + sum((size - 1) * stride for size, stride in axes) + 1
    x = torch.arange(reach + spare).as_strided(sizes, strides, offset)
    whole, start = enclosing(x)
    assert whole.is_contiguous()
    assert torch.equal(whole[tuple(slice(at, at + size) for at, size in zip(start, sizes, strict=True))], x)


def test_both_halves_lie_in_the_packed_tensor():
    packed = torch.zeros(6, 10)
    found = [enclosing(half) for half in packed.chunk(2, -1)]
    assert [(whole.data_ptr(), start) for whole, start in found] == [(packed.data_ptr(), (0, at)) for at in (0, 5)]


sizes = st.integers(1, 9) | st.integers(1, 3000) | st.integers(1, 10**6)


@given(st.tuples(sizes, sizes, sizes, sizes), st.integers(0, 3), st.sampled_from(ORDERS), st.integers(4000, 20_000))
def test_every_cut_fits_the_chip_and_leaves_no_tile_empty(sizes, axis, order, elements):
    space = spread_box(sizes, axis, order, Budget(elements, piece_rows=32))
    for budget in space.rule, space.small:
        cut = cut_box(Box(sizes, axis, order, (0,) * 4), budget)
        pieces, unit = cut.run * cut.chunks, 16 if axis == 3 else 1
        assert space.fits(budget)
        assert math.prod(cut.tile) <= min(budget.tile_elements, chip.REDUCE_TILE_BYTES // 4)
        assert cut.tile[2] <= chip.REDUCE_TILE_ROWS and cut.tile[3] % 16 == 0
        assert 1 <= cut.run * cut.merge <= budget.tiles
        assert pieces <= ceil_div(sizes[axis], unit) and pieces * cut.tile[axis] >= sizes[axis]


def test_a_row_is_read_once_if_it_fits_a_tile():
    assert not cut_box(Box((1, 1, 500, 8000), 3, AS_STORED, (0,) * 4), Budget(8000)).in_pieces
    assert cut_box(Box((1, 1, 500, 8001), 3, AS_STORED, (0,) * 4), Budget(8000)).in_pieces


@pytest.mark.parametrize("name", ["910B1", "910B3"])
@pytest.mark.parametrize("width", [64, 1000, 4096, 14336])
def test_16_tilings_share_any_row_count_evenly_among_the_cores(name, width):
    counts = {int(1.07**power) for power in range(164)}
    with chip.using(chip.named(name)):
        for spread in lambda n: spread_rows(n, width, 13_000), lambda n: spread_elements(n * width, width, 13_000):
            rules = {rows: spread(rows).rule for rows in counts}
            assert len(set(rules.values())) <= 16
            longest = max(rules.values(), key=lambda rule: rule.rows)
            for rows, rule in rules.items():
                # In rows: waves of tasks, each with a fixed cost of about three tiles.
                steps = rule.rows, *range(1, longest.rows + 1, ceil_div(longest.rows, 100))
                ours, *all_others = (waves(ceil_div(rows, step)) * (step + 3 * longest.tile_rows) for step in steps)
                assert ours <= 1.2 * min(all_others), rows
