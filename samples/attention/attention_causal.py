"""Causal attention, which neither computes nor moves most of the scores that the mask hides.

A block of queries sees all the keys before its own, and takes them as `attention_kernel` does. Then comes the diagonal,
where query i sees the block's own keys 0 to i. That is cut into strips of queries, and each stops at its last key, like
the steps of a staircase. Eight strips compute 36 of the diagonal block's 64 squares, and only 8 read a mask.
"""

import functools
from dataclasses import dataclass

import pypto
import torch

from tilebook.tiles import Space, ceil_div, from_fp32, merge_tiles, not_before, round_up, tunable

from .attention_blocks import Index, State, corner, length_of, new_state, product, read_state, scores_of, set_row_tiles


@dataclass(frozen=True)
class CausalTiling:
    queries: int  # in a block
    keys: int  # in a block before the diagonal
    strip: int  # queries
    tile_elements: int  # in a vector tile of scores
    merge: int
    reuse: int


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, "stitch_function_max_num": 128})
def causal_kernel(
    q: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    k: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    v: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    all_heads: pypto.Tensor([pypto.DYNAMIC]),
    triangle: pypto.Tensor([pypto.STATIC, pypto.STATIC]),  # the mask of one square: 0, and -inf above its diagonal
    dim: int,
    group: int,
    scale: float,
    tiling: CausalTiling,
):
    heads, padded = all_heads.shape[0], round_up(dim, 16)
    queries, keys = length_of(q, heads, dim), length_of(k, heads // group, dim)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: tiling.reuse})
    pypto.experimental.set_operation_options(combine_axis=True)
    merge_tiles(tiling.merge)

    for head in pypto.loop(heads):
        for row in pypto.loop(0, queries, tiling.queries):
            rows, earlier = pypto.min(queries - row, tiling.queries), row + keys - queries
            carried = new_state(tiling.queries, padded)
            for step in pypto.loop((earlier + tiling.keys - 1) // tiling.keys + 1):
                is_first = bool(pypto.cond(pypto.is_loop_begin(step)))  # the body is compiled once for each answer
                q_block = view_head(q, queries, dim, head, row, tiling.queries, rows)
                if pypto.is_loop_end(step):
                    k_block = view_head(k, keys, dim, head // group, earlier, tiling.queries, rows)
                    v_block = view_head(v, keys, dim, head // group, earlier, tiling.queries, rows)
                    for first in range(0, tiling.queries, tiling.strip):
                        scores = strip_scores(q_block, k_block, first, tiling.strip)
                        state = attend(scores, triangle, v_block[0 : first + tiling.strip, :], scale, tiling, is_first)
                        result = state[2]
                        if not is_first:
                            state = combine(state, read_state(carried, first, result))
                            result = from_fp32(state[2] / state[1], out.dtype)
                        pypto.assemble(result, corner(out, queries, dim, head, row + first), out)
                else:
                    columns = pypto.min(earlier - step * tiling.keys, tiling.keys)
                    k_block = view_head(k, keys, dim, head // group, step * tiling.keys, tiling.keys, columns)
                    v_block = view_head(v, keys, dim, head // group, step * tiling.keys, tiling.keys, columns)
                    state = attend([scores_of(q_block, k_block)], None, v_block, scale, tiling, False)
                    if not is_first:
                        state = combine(state, read_state(carried, 0, state[2]))
                    carried[0][:], carried[1][:], carried[2][:] = state


def view_head(
    matrix: pypto.Tensor, length: Index, dim: int, head: Index, row: Index, rows: int, valid_rows: Index
) -> pypto.Tensor:
    at = corner(matrix, length, dim, head, row)
    return pypto.view(matrix, [rows, round_up(dim, 16)], at, valid_shape=[valid_rows, dim])


def strip_scores(q: pypto.Tensor, k: pypto.Tensor, first: int, strip: int) -> list[pypto.Tensor]:
    """The scores left of the strip's square on the diagonal, if there are any, and then that square."""
    q, spans = q[first : first + strip, :], [(0, first), (first, first + strip)]
    return [scores_of(q, k[start:stop, :]) for start, stop in spans if start < stop]


def attend(
    parts: list[pypto.Tensor],
    mask: pypto.Tensor | None,
    v: pypto.Tensor,
    scale: float,
    tiling: CausalTiling,
    alone: bool,
) -> State:
    """The state for scores that come in parts, side by side. `mask` is added to the last part.

    If no other keys count, the weights are divided at once. The cube unit then writes the result itself, which saves
    a pass through memory.
    """
    rows, columns = parts[0].shape[0], v.shape[0]
    set_row_tiles(rows, columns, tiling.tile_elements)
    if mask is not None:
        mask = pypto.view(mask, mask.shape, [0, 0], valid_shape=parts[-1].valid_shape)
    joined = pypto.tensor([rows, columns], v.dtype)  # pypto.concat would copy the parts, and lose their valid shapes

    pypto.set_pass_options(sg_set_scope=1)  # PyPTO would cut so long a chain, and pass the tiles through memory
    parts = [scores * scale for scores in parts]  # EDIT: the scores.
    if mask is not None:
        parts[-1] = parts[-1] + mask
    top = functools.reduce(pypto.maximum, [pypto.amax(scores, -1, True) for scores in parts])
    parts = [pypto.exp(scores - top) for scores in parts]
    total = functools.reduce(pypto.add, [pypto.sum(weights, -1, True) for weights in parts])
    top = not_before(total, top)
    for weights, column in zip(parts, (0, parts[0].shape[1]), strict=False):
        pypto.assemble(from_fp32(weights / total if alone else weights, v.dtype), [0, column], joined)
    pypto.set_pass_options(sg_set_scope=-1)

    joined = pypto.view(joined, joined.shape, [0, 0], valid_shape=[top.valid_shape[0], v.valid_shape[0]])
    set_row_tiles(rows, v.shape[1])
    return [top, total, product(joined, v, dtype=v.dtype if alone else pypto.DT_FP32)]


def combine(new: State, old: State) -> State:
    top = pypto.maximum(new[0], old[0])
    new_share, old_share = pypto.exp(new[0] - top), pypto.exp(old[0] - top)
    return [top, new[1] * new_share + old[1] * old_share, new[2] * new_share + old[2] * old_share]


@tunable
def choose_causal_tiling(queries: int, dim: int, dtype: torch.dtype) -> Space[CausalTiling]:
    """A block is as many queries as can be, up to 1,024: each further block of keys moves the state twice more."""
    even = ceil_div(queries, ceil_div(queries, 1024))
    block = min(size for size in (16, 128, 256, 512, 768, 1024) if size >= even)
    most = 12_288  # four such fp32 tiles fill the buffer

    def fits(t: CausalTiling) -> bool:
        aligned = t.keys % 16 == t.strip % 16 == t.queries % t.strip == 0
        return (
            aligned
            and t.strip <= 128
            and t.queries <= 16 * t.strip
            and max(t.queries, t.keys) <= t.tile_elements <= most
        )

    vary = {
        "merge": (4, 8, 16),
        "reuse": (2, 4, 8, 32),
        "queries": (16, 128, 256, 384, 512, 768, 1024),
        "keys": (256, 512, 768, 1024, 2048),
        "tile_elements": (8192, most),
        "strip": (16, 64, 128),
    }
    rule = CausalTiling(block, max(block, 512), min(block, 128), most, merge=16, reuse=32)
    return Space(rule, vary=vary, fits=fits, small=CausalTiling(32, 48, 16, 512, merge=2, reuse=2))


def attend_causally(tensors: tuple[torch.Tensor, ...], queries: int, dim: int, group: int, scale: float) -> None:
    """There are at least as many keys as queries, so each query sees one."""
    q = tensors[0]
    tiling = choose_causal_tiling(queries, dim, q.dtype)
    triangle = q.new_full((tiling.strip, tiling.strip), -torch.inf, dtype=torch.float32).triu_(1)
    causal_kernel(*tensors, triangle, dim, group, scale, tiling)
