"""The space for matrix products: legal tiles for any sizes, few of them, and work for every core."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilebook.tiling import chip
from tilebook.tiling.matmul import L1_KB, cube_depths, cube_tilings, depth_block, split_sum, spread_matmul, view_depth
from tilebook.tiling.space import ceil_div, round_up

itemsizes = st.sampled_from([1, 2, 4])


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 65_535), itemsizes, st.sampled_from([128, 256, L1_KB]))
def test_depths_fit_both_buffers_and_nest(height, width, depth, itemsize, l1_kb):
    rows, columns = 32 * height, 32 * width
    step, left, right = cube_depths(rows, columns, depth, itemsize, l1_kb)
    assert step % 16 == step * itemsize % 32 == left % step == right % step == 0
    assert 2 * max(rows, columns) * step * itemsize <= chip.L0_OPERAND_BYTES
    assert (rows * left + columns * right) * itemsize <= l1_kb * chip.KB
    assert max(left, right) >= depth or max(left, right) % min(left, right) == 0


@given(st.integers(1, 10**6), st.sampled_from([1, 576, 4096]), st.sampled_from([1, 1000, 151_936]), itemsizes)
def test_the_rule_and_the_small_tiling_fit(rows, depth, width, itemsize):
    space = spread_matmul(rows, depth, width, itemsize)
    assert all(map(space.fits, [space.rule, space.small, *space.others]))
    assert round_up(width, space.rule.columns) - width < space.rule.tile_columns * space.rule.merge  # no empty task


def test_any_row_count_takes_one_of_a_few_tilings():
    assert len({spread_matmul(rows, 4096, 11_008, 2).rule for rows in range(1, 65_537, 13)}) <= 8


@pytest.mark.parametrize("name", ["910B1", "910B3"])
@pytest.mark.parametrize(("depth", "width"), [(896, 896), (896, 128), (128, 896)])
def test_a_small_layer_has_at_most_two_tilings_for_short_inputs(name, depth, width):
    with chip.using(chip.named(name)):
        assert len({spread_matmul(rows, depth, width, 2).rule for rows in range(1, 301)}) <= 2


def test_a_large_layer_keeps_flat_tiles_for_decoding():
    assert spread_matmul(1, 4096, 4096, 2).rule.tile_rows == 16


@pytest.mark.parametrize(("results", "depths"), [(896 * 896, {384}), (896 * 4864, {128, 384})])
def test_short_sums_share_a_depth(results, depths):
    assert {view_depth(tokens, results) for tokens in range(1, 385)} == depths
    assert all(tokens <= view_depth(tokens, results) for tokens in range(1, 8193))


@given(st.integers(1, 200_000), st.sampled_from([None, 8192]))
def test_the_pieces_of_a_sum_cover_it_once(depth, most):
    terms, out = torch.arange(depth) % 7, torch.empty(1)
    for piece, total in split_sum(out, depth, most):
        assert 0 < len(terms[piece]) <= (most or chip.MATMUL_DEPTH)
        total.fill_(terms[piece].sum())
    assert out == terms.sum()


def test_depth_blocks_are_few_and_hold_their_depth():
    assert len({depth_block(depth) for depth in range(1, 65_537)}) == 11
    assert all(depth <= depth_block(depth) < max(2 * depth, 129) for depth in range(1, 8193))


@pytest.mark.parametrize("name", ["910B1", "910B3"])
@pytest.mark.parametrize(
    ("rows", "depth", "width"), [(1, 4096, 4096), (300, 2048, 8192), (1024, 4096, 4096), (5000, 1024, 3000)]
)
def test_the_cores_end_together(name, rows, depth, width):
    with chip.using(chip.named(name)):
        (tiling,), cores = cube_tilings(rows, [(depth, width, 1)], 2, rows_vary=False), chip.current().cube_cores
    tasks = ceil_div(rows, tiling.rows) * ceil_div(width, tiling.tile_columns * tiling.merge)
    assert tasks / round_up(tasks, cores) >= 0.8


@pytest.mark.parametrize(("rows", "columns", "depth"), [(176, 176, 2048), (176, 176, 2560), (128, 240, 2560)])
def test_the_generated_code_loads_nothing_twice(rows, columns, depth):
    """Loads that merely fit L1 can leave it in pieces."""
    pytest.importorskip("pypto")
    from tilebook.ascend import devicecode
    from tilebook.ascend.compiler import compiled
    from tilebook.contract import catalog
    from tilebook.runtime.sim import kernel_calls
    from tilebook.tiling import choice
    from tilebook.tiling.matmul import CubeTiling

    linear = catalog.shipped("linear", "linear")
    x, weight = (torch.empty(size, depth, dtype=torch.bfloat16) for size in (rows, 2 * columns))
    with choice.forced(lambda *_: CubeTiling(rows, columns, merge=2, tasks=1)):
        (call,) = kernel_calls(linear, linear.bind(x, weight))
    with compiled(call) as result:
        loads = sum(instruction.name == "TLoad" for instruction in devicecode.read(result.folder).instructions)
    _, left, right = cube_depths(rows, columns, depth, 2, L1_KB)
    assert 0 < loads <= 2 * (ceil_div(depth, left) + ceil_div(depth, right))
