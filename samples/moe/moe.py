"""A mixture of experts: each token goes through the few gated MLPs that a router chose for it.

You will learn how loop counts and addresses come from the routing, while the host never looks at it.
"""

import pypto
import torch

import tilebook
from tilebook.tiles import UnsupportedError, from_fp32, in_flight, merge_tiles, split_sum, to_fp32

from .grouped_linear import multiply, multiply_groups, project, rows_of, zero_rows
from .routing import MOST_EXPERTS, MOST_PAIRS, route
from .stacks import Stack, groups_in_a_launch, stacked
from .tile_sizes import Tiling, choose_tiling, gather_tile

ROWS, MATRIX = [pypto.DYNAMIC, pypto.STATIC], [pypto.STATIC, pypto.STATIC]


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(128)})
def experts_kernel(  # tilebook: ignore[unwritten]
    x: pypto.Tensor(ROWS),
    ends: pypto.Tensor([pypto.STATIC]),  # these four come from routing.py
    tokens: pypto.Tensor([pypto.DYNAMIC]),
    weights: pypto.Tensor(ROWS),
    places: pypto.Tensor(ROWS),
    gate: pypto.Tensor(MATRIX),
    up: pypto.Tensor(MATRIX),
    down: pypto.Tensor(MATRIX),
    xs: pypto.Tensor(ROWS),  # these three are scratch, with a row for each pair
    hs: pypto.Tensor(ROWS),
    ys: pypto.Tensor(ROWS),
    hs_again: pypto.Tensor(ROWS),  # each loop has its own name for them. If two loops shared one, PyPTO 9.1 would
    ys_rest: pypto.Tensor(ROWS),  # make each expert wait for the one before it.
    ys_again: pypto.Tensor(ROWS),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC, pypto.STATIC]),
    gate_stack: Stack,
    up_stack: Stack,
    down_stack: Stack,
    tiling: Tiling,
):
    """Each step reads what the one before it wrote, so each loop starts with a barrier."""
    (pairs, inner), hidden, experts, k = hs.shape, x.shape[1], ends.shape[0], places.shape[1]
    wide, narrow = tiling.gate_and_up, tiling.down
    pypto.experimental.set_operation_options(combine_axis=False)
    pypto.set_pass_options(cube_nbuffer_setting={-1: tiling.merge}, cube_l1_reuse_setting={-1: 1})
    merge_tiles(tiling.vector_merge)

    # 1. Vector cores: copy each pair's token, so that an expert's rows lie together.
    used = rows_of(ends, experts - 1, pairs)[1]
    tile = gather_tile(1, hidden)
    step = tile[0] * tiling.vector_merge
    for row in pypto.loop(0, used, step, name="dispatch", idx_name="pair"):
        pypto.set_vec_tile_shapes(tile[0], tile[2])
        chosen = pypto.view(tokens, [step], [row], valid_shape=[pypto.min(used - row, step)])
        pypto.assemble(gather(x, chosen), [row, 0], xs)

    # 2. Cube cores: gate and up, in fp32. Vector cores: the activation, times the pair's weight.
    for expert in pypto.loop(experts, name="experts", idx_name="expert", submit_before_loop=True):
        start, end = rows_of(ends, expert, pairs)
        for column in pypto.loop(0, inner, wide.columns, name="inner", idx_name="inner_column"):
            for row in pypto.loop(start, end, wide.rows, name="gate_and_up", idx_name="inner_row"):
                at, valid = [row, column], [pypto.min(end - row, wide.rows), pypto.min(inner - column, wide.columns)]
                g = project(xs, gate, gate_stack, expert, at, valid, pypto.DT_FP32, wide)
                u = project(xs, up, up_stack, expert, at, valid, pypto.DT_FP32, wide)
                pypto.set_vec_tile_shapes(min(wide.rows, 32), wide.tile_columns)
                weight = pypto.view(weights, [wide.rows, 1], [row, 0], valid_shape=[valid[0], 1])
                g = to_fp32(g)
                h = g / (pypto.exp(g * -1.0) + 1.0) * u  # EDIT: the activation.
                pypto.assemble(from_fp32(h * weight, hs.dtype), at, hs)  # tilebook: ignore[unwritten]

    # 3. Cube cores: down, which is grouped_linear.
    multiply_groups(hs_again, down, ends, ys, range(experts), down_stack, narrow)
    zero_rows(ys_rest, used)

    # 4. Vector cores: add up each token's k rows.
    tile = gather_tile(k, hidden)
    step = tile[0] * tiling.vector_merge
    for token in pypto.loop(0, x.shape[0], step, name="combine", idx_name="token", submit_before_loop=True):
        pypto.set_pass_options(sg_set_scope=1)  # in one task, or the gathered rows would pass through memory
        pypto.set_vec_tile_shapes(*tile)
        own = pypto.view(places, [step, k], [token, 0], valid_shape=[pypto.min(x.shape[0] - token, step), k])
        total = pypto.sum(to_fp32(gather(ys_again, own)), 1, True)
        pypto.assemble(from_fp32(total, out.dtype), [token, 0, 0], out)


def gather(matrix: pypto.Tensor, rows: pypto.Tensor) -> pypto.Tensor:
    """matrix[rows]. With a DYNAMIC axis PyPTO 0.2.0 reads the wrong memory, so it gets a view of the largest size."""
    whole = pypto.view(matrix, [MOST_PAIRS, matrix.shape[1]], [0, 0], valid_shape=matrix.shape)
    return pypto.index_select(whole, 0, rows)


def launch_moe(
    out: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *expert_weights: torch.Tensor
) -> None:
    """Two launches: the scheduler reads `ends` from memory, so an earlier launch must have written it."""
    (experts, inner, hidden), k = expert_weights[0].shape, ids.shape[-1]
    if 0 in (experts, inner, k):  # kernels take no empty tensors
        out.zero_()
        return
    if k > MOST_PAIRS:
        raise UnsupportedError(f"moe takes up to {MOST_PAIRS:,} experts for each token, got {k:,}.")
    most = min(MOST_EXPERTS, *map(groups_in_a_launch, expert_weights))
    by_token = x.reshape(-1, hidden), ids.reshape(-1, k), weights.reshape(-1, k), out.view(-1, hidden)
    # Nearly always, each of these loops runs once.
    for x_rows, id_rows, weight_rows, out_rows in zip(*(t.split(MOST_PAIRS // k) for t in by_token), strict=True):
        for some, total in split_sum(out_rows, experts, most):
            own_ids = id_rows - some.start if some.start else id_rows  # the others fall outside, and are skipped
            run_experts(total, x_rows, own_ids, weight_rows, *(weight[some] for weight in expert_weights))


def run_experts(
    out: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *expert_weights: torch.Tensor
) -> None:
    (experts, inner, hidden), pairs = expert_weights[0].shape, ids.numel()
    matrices, stacks = zip(*map(stacked, expert_weights), strict=True)
    xs, hs, ys = (x.new_empty(pairs, width) for width in (hidden, inner, hidden))
    tiling = choose_tiling(pairs, experts, hidden, inner, x.dtype)
    routing = route(ids, weights, experts)
    experts_kernel(x.contiguous(), *routing, *matrices, xs, hs, ys, hs, ys, ys, out[:, None], *stacks, tiling)


def launch_grouped_linear(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor) -> None:
    multiply(out, x, weight, ends)


if __name__ == "__main__":
    tilebook.main(__file__)
