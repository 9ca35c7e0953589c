"""Puts the pairs of a token and one of its experts in order of their experts, by counting and with no sort.

A pair's place is the number of pairs that go to earlier experts, plus the earlier pairs that go to its own.
The skipped pairs come last, as one more group.
"""

from typing import NamedTuple

import pypto
import torch

from tilebook.tiles import ceil_div, in_flight, to_fp32

from .tile_sizes import even_columns

BLOCK = 128  # pairs in one iteration, and rows in a tile
SCATTERED = 32 * 256  # pairs in one iteration of the last loop
MOST_EXPERTS = 512
MOST_PAIRS = 256 * BLOCK

ROWS = [pypto.DYNAMIC, pypto.STATIC]


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(128)})
def route_kernel(
    ids: pypto.Tensor(ROWS),  # these three are columns, with a row for each pair
    tokens: pypto.Tensor(ROWS),
    weights: pypto.Tensor(ROWS),
    counts: pypto.Tensor(ROWS),  # these two are scratch, with a row for each block and a column for each expert
    before: pypto.Tensor(ROWS),
    ends: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    places: pypto.Tensor(ROWS),
    ordered_tokens: pypto.Tensor(ROWS),
    ordered_weights: pypto.Tensor(ROWS),
):
    pairs, (blocks, experts) = ids.shape[0], counts.shape
    pypto.experimental.set_operation_options(combine_axis=False)

    # 1. How many pairs of each block go to each expert.
    for block in pypto.loop(blocks, name="count", idx_name="counted"):
        pypto.assemble(pypto.sum(one_hot(ids, block, experts), 0, True), [block, 0], counts)

    # 2. How many pairs come before a block's first for each expert: all of earlier experts, and its earlier blocks'.
    for _ in pypto.loop(1, name="scan", idx_name="once", submit_before_loop=True):
        pypto.set_vec_tile_shapes(MOST_PAIRS // BLOCK, 32)
        each = to_fp32(pypto.view(counts, [MOST_PAIRS // BLOCK, experts], [0, 0], valid_shape=[blocks, experts]))
        earlier = running_sum(each, 0) - each
        pypto.set_vec_tile_shapes(128, 32)
        sizes = pypto.sum(each, 0, True)
        pypto.set_vec_tile_shapes(1, 2 * MOST_EXPERTS)
        running = running_sum(sizes, 1)
        starts = running - sizes
        pypto.assemble(pypto.cast(running, pypto.DT_INT32, pypto.CastMode.CAST_RINT), [0, 0], ends)
        pypto.set_vec_tile_shapes(MOST_PAIRS // BLOCK, 32)
        pypto.assemble(earlier + starts, [0, 0], before)

    # 3. Each pair's place: count on from there, down the block, and keep the column of the pair's own expert.
    for block in pypto.loop(blocks, name="place", idx_name="placed", submit_before_loop=True):
        chosen = one_hot(ids, block, experts)
        counted = running_sum(chosen, 0) + pypto.view(before, [1, experts], [block, 0])
        place = pypto.sum(counted * chosen, 1, True) - 1.0
        pypto.assemble(pypto.cast(place, pypto.DT_INT32, pypto.CastMode.CAST_RINT), [block * BLOCK, 0], places)

    # 4. Each pair's token and weight go to its place.
    for pair in pypto.loop(0, pairs, SCATTERED, name="order", idx_name="pair", submit_before_loop=True):
        pypto.set_vec_tile_shapes(256, 1)
        rows = column_of(places, pair, SCATTERED)
        ordered_tokens.move(pypto.scatter_update(ordered_tokens, -2, rows, column_of(tokens, pair, SCATTERED)))
        ordered_weights.move(pypto.scatter_update(ordered_weights, -2, rows, column_of(weights, pair, SCATTERED)))


def running_sum(tile: pypto.Tensor, axis: int) -> pypto.Tensor:
    return pypto.cumsum(tile * 1.0, axis)  # PyPTO 9.1's cumsum overwrites its operand, so it gets a copy


def column_of(column: pypto.Tensor, first: int | pypto.SymbolicScalar, rows: int) -> pypto.Tensor:
    return pypto.view(column, [rows, 1], [first, 0], valid_shape=[pypto.min(column.shape[0] - first, rows), 1])


def one_hot(ids: pypto.Tensor, block: pypto.SymbolicScalar, experts: int) -> pypto.Tensor:
    """A row for each pair of the block, with 1 in its expert's column. An id that no expert has gives only zeros."""
    pypto.set_vec_tile_shapes(even_columns(experts, 80))
    numbers = pypto.arange(0.0, float(experts), 1.0)
    pypto.set_vec_tile_shapes(BLOCK, even_columns(experts, 80))
    own = pypto.cast(column_of(ids, block * BLOCK, BLOCK), pypto.DT_FP32)
    own = pypto.minimum(pypto.maximum(own, own * -float(experts)), experts - 1.0)
    own = pypto.expand_clone(own, [BLOCK, experts], valid_shape=[own.valid_shape[0], experts])
    return pypto.maximum(pypto.abs(own - pypto.reshape(numbers, [1, experts])) * -1.0 + 1.0, 0.0)


class Routes(NamedTuple):
    ends: torch.Tensor  # [experts]: where each expert's pairs end, in the new order
    tokens: torch.Tensor  # [pairs], in that order
    weights: torch.Tensor  # [pairs, 1], in that order
    places: torch.Tensor  # [tokens, k]


def route(ids: torch.Tensor, weights: torch.Tensor, experts: int) -> Routes:
    """`ids` and `weights` are [tokens, k]."""
    tokens = torch.arange(len(ids), dtype=torch.int32, device=ids.device)[:, None].expand(ids.shape)
    columns = [each.contiguous().view(-1, 1) for each in (ids, tokens, weights.float())]
    places, ordered_tokens, ordered_weights = (torch.empty_like(column) for column in columns)
    counts, before = (ids.new_empty(ceil_div(ids.numel(), BLOCK), experts + 1, dtype=torch.float32) for _ in range(2))
    ends = ids.new_empty(1, experts + 1)
    route_kernel(*columns, counts, before, ends, places, ordered_tokens, ordered_weights)
    return Routes(ends[0, :experts], ordered_tokens[:, 0], ordered_weights, places.view(ids.shape))
