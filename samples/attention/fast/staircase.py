"""Causal attention, which neither computes nor moves most of the scores that the mask hides.

A block of queries sees all the keys before its own, and takes them as `attention_kernel` does. Then comes the diagonal,
where query i sees the block's own keys 0 to i. That is cut into strips of queries, and each stops at its last key, like
the steps of a staircase. Eight strips compute 36 of the diagonal block's 64 squares, and only 8 read a mask.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import pypto
import torch

from tilebook.tiles import Space, ceil_div, from_fp32, in_flight, merge_tiles, tunable, wait_for

from ..attention import (
    LOWEST,
    Index,
    State,
    corner,
    join,
    length_of,
    new_state,
    product,
    read_state,
    scores_of,
    set_row_tiles,
    view_head,
)

SCORES_IN_FLIGHT = 12 * 1024 * 1024  # enough to keep the cores busy. Each takes about 14 bytes of workspace.


@dataclass(frozen=True)
class CausalTiling:
    queries: int  # in a block
    keys: int  # in a block before the diagonal
    strip: int  # queries
    tile_elements: int  # in a vector tile of scores
    merge: int
    reuse: int


@functools.cache
def staircase(iterations: int) -> Callable[..., None]:
    """PyPTO takes runtime options only from the decorator, so there is a kernel for each number in flight."""

    @pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(iterations)})
    def causal_kernel(  # noqa: ANN202 (PyPTO refuses a return annotation)
        q: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
        k: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
        v: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
        out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
        all_heads: pypto.Tensor([pypto.DYNAMIC]),
        log_total: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
        triangle: pypto.Tensor([pypto.STATIC, pypto.STATIC]),  # the mask of one square: 0, and -inf above its diagonal
        dim: int,
        group: int,
        scale: float,
        keeps: bool,  # whether to write log_total
        one_block: bool,  # whether the diagonal's block is all there is. The workspace then has no room for others.
        tiling: CausalTiling,
    ):
        heads = all_heads.shape[0]
        queries, keys = length_of(q, heads, dim), length_of(k, heads // group, dim)
        pypto.set_pass_options(cube_l1_reuse_setting={-1: tiling.reuse})
        pypto.experimental.set_operation_options(combine_axis=True)
        merge_tiles(tiling.merge)

        for head in pypto.loop(heads):
            for row in pypto.loop(0, queries, tiling.queries):
                rows, earlier = pypto.min(queries - row, tiling.queries), row + keys - queries
                carried = new_state(tiling.queries, dim)
                for step in pypto.loop((earlier + tiling.keys - 1) // tiling.keys + 1):
                    # The body is compiled once for each pair of answers.
                    is_first = one_block or bool(pypto.cond(pypto.is_loop_begin(step)))
                    is_last = one_block or bool(pypto.cond(pypto.is_loop_end(step)))
                    q_block = view_head(q, queries, dim, head, row, tiling.queries, rows)
                    if is_last:
                        k_block = view_head(k, keys, dim, head // group, earlier, tiling.queries, rows)
                        v_block = view_head(v, keys, dim, head // group, earlier, tiling.queries, rows)
                        for first in strips_of(rows, tiling):
                            scores = strip_scores(q_block, k_block, first, tiling.strip)
                            state = attend(
                                scores, triangle, v_block[0 : first + tiling.strip, :], scale, tiling, is_first
                            )
                            result = state[2]
                            if not is_first:
                                state = join(state, read_state(carried, first, result))
                                result = from_fp32(state[2] / state[1], out.dtype)
                            pypto.assemble(result, corner(out, queries, dim, head, row + first), out)
                            if keeps:
                                at = [head * queries + row + first, 0]
                                pypto.assemble(state[0] + pypto.log(state[1]), at, log_total)
                    else:
                        merge_tiles(min(tiling.merge, 8))  # each join waits for the last, so it is shared among cores
                        columns = pypto.min(earlier - step * tiling.keys, tiling.keys)
                        k_block = view_head(k, keys, dim, head // group, step * tiling.keys, tiling.keys, columns)
                        v_block = view_head(v, keys, dim, head // group, step * tiling.keys, tiling.keys, columns)
                        state = attend([scores_of(q_block, k_block)], None, v_block, scale, tiling, False)
                        if not is_first:
                            state = join(state, read_state(carried, 0, state[2]))
                        carried[0][:], carried[1][:], carried[2][:] = state

    return causal_kernel


def strips_of(rows: Index, tiling: CausalTiling) -> range:
    """Where each strip starts. A block of two strips may skip its second, which saves short prompts a compile."""
    if tiling.queries == 2 * tiling.strip and pypto.cond(rows <= tiling.strip):
        return range(1)
    return range(0, tiling.queries, tiling.strip)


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

    pypto.set_pass_options(sg_set_scope=1)  # PyPTO would cut so long a chain, and pass the tiles through memory
    parts = [scores * scale for scores in parts]  # EDIT: the scores.
    if mask is not None:
        parts[-1] = parts[-1] + mask
    top = functools.reduce(pypto.maximum, [pypto.amax(scores, -1, True) for scores in parts] + [LOWEST])
    parts = [pypto.exp(scores - top) for scores in parts]
    total = functools.reduce(pypto.add, [pypto.sum(weights, -1, True) for weights in parts])
    top = wait_for(total, top)
    weights = side_by_side([from_fp32(part / total if alone else part, v.dtype) for part in parts])
    pypto.set_pass_options(sg_set_scope=-1)

    weights = pypto.view(weights, weights.shape, [0, 0], valid_shape=[top.valid_shape[0], v.valid_shape[0]])
    set_row_tiles(rows, v.shape[1])
    return [top, total, product(weights, v, dtype=v.dtype if alone else pypto.DT_FP32)]


def side_by_side(parts: list[pypto.Tensor]) -> pypto.Tensor:
    """pypto.concat would copy the parts, and lose their valid shapes."""
    if len(parts) == 1:
        return parts[0]
    left, right = parts
    joined = pypto.tensor([left.shape[0], left.shape[1] + right.shape[1]], left.dtype)
    pypto.assemble(left, [0, 0], joined)
    pypto.assemble(right, [0, left.shape[1]], joined)
    return joined


@tunable
def choose_causal_tiling(queries: int, dim: int, dtype: torch.dtype) -> Space[CausalTiling]:
    """A block is as many queries as can be, up to 1,024: each further block of keys moves the state twice more."""
    even = ceil_div(queries, ceil_div(queries, 1024))
    block = min(size for size in (16, 256, 512, 768, 1024) if size >= even)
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
    rule = CausalTiling(
        queries=block, keys=max(block, 512), strip=min(block, 128), tile_elements=most, merge=16, reuse=32
    )
    small = CausalTiling(queries=32, keys=48, strip=16, tile_elements=512, merge=2, reuse=2)
    return Space(rule, vary=vary, fits=fits, small=small)


def attend_causally(
    tensors: tuple[torch.Tensor, ...], log_total: torch.Tensor | None, queries: int, dim: int, group: int, scale: float
) -> None:
    """There are at least as many keys as queries, so each query sees one."""
    q = tensors[0]
    tiling = choose_causal_tiling(queries, dim, q.dtype)
    triangle = q.new_full((tiling.strip, tiling.strip), -torch.inf, dtype=torch.float32).triu_(1)
    one_block = queries <= tiling.queries and tensors[1].numel() * group == q.numel()  # as many keys as queries
    # Blocks that wait for each other need more in flight, and the diagonal's alone takes a quarter of the room.
    scores = SCORES_IN_FLIGHT * (4 if queries > tiling.queries or one_block else 1)
    iterations = min(max(scores // (tiling.queries * max(tiling.queries, tiling.keys)), 2), 128)
    column = triangle.new_empty(1, 1) if log_total is None else log_total.view(-1, 1)
    staircase(iterations)(*tensors, column, triangle, dim, group, scale, log_total is not None, one_block, tiling)
