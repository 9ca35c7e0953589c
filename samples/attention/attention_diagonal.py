"""The block on the diagonal of a causal mask, where query i sees the block's keys 0 to i.

It is cut into strips of queries, and each stops at its own last key, like the steps of a staircase. Eight strips
compute 36 of the block's 64 squares, and only the 8 on the diagonal read a mask.
"""

import functools

import pypto
import torch

from tilebook.tiles import from_fp32

from .attention_blocks import State, one_task, product, set_row_tiles, stored_after


def causal_triangle(size: int, causal: bool, like: torch.Tensor) -> torch.Tensor:
    """What is added to the scores in a square on the diagonal. With no mask, a stand-in that is never read."""
    triangle = like.new_empty(size, size, dtype=torch.float32)
    return triangle.fill_(-torch.inf).triu_(1) if causal else triangle


def attend_diagonal(
    q: pypto.Tensor,
    k: pypto.Tensor,
    v: pypto.Tensor,
    triangle: pypto.Tensor,
    scale: float,
    tile_elements: int,
    alone: bool,
) -> dict[int, State]:
    """Each strip's state, under its first query."""
    strip = triangle.shape[0]
    return {
        end - strip: attend_strip(q[end - strip : end, :], k, v[0:end, :], triangle, scale, tile_elements, alone)
        for end in range(strip, q.shape[0] + 1, strip)
    }


def attend_strip(
    q: pypto.Tensor,
    k: pypto.Tensor,
    v: pypto.Tensor,
    triangle: pypto.Tensor,
    scale: float,
    tile_elements: int,
    alone: bool,
) -> State:
    """As `attend`, with the scores in two parts: the square from column `edge` on, and what is left of it."""
    strip, end = q.shape[0], v.shape[0]
    edge, rows = end - strip, q.valid_shape[0]
    set_row_tiles([strip, end], tile_elements)
    square = [rows, pypto.max(rows, 1)]  # a strip past the last query has no rows, but amax still wants a column
    mask = pypto.view(triangle, triangle.shape, [0, 0], valid_shape=square)
    parts = {edge: pypto.view(product(q, k[edge:end, :], b_trans=True), triangle.shape, [0, 0], valid_shape=square)}
    if edge:
        parts[0] = product(q, k[0:edge, :], b_trans=True)
    joined = pypto.tensor([strip, end], v.dtype)  # pypto.concat would copy the parts, and lose their valid shapes
    with one_task():
        parts = {column: scores * scale for column, scores in parts.items()}
        parts[edge] = parts[edge] + mask
        top = functools.reduce(pypto.maximum, [pypto.amax(scores, -1, True) for scores in parts.values()])
        parts = {column: pypto.exp(scores - top) for column, scores in parts.items()}
        total = functools.reduce(pypto.add, [pypto.sum(weights, -1, True) for weights in parts.values()])
        top = stored_after(total, top)
        for column, weights in parts.items():
            pypto.assemble(from_fp32(weights / total if alone else weights, v.dtype), [0, column], joined)
    joined = pypto.view(joined, joined.shape, [0, 0], valid_shape=[rows, v.valid_shape[0]])
    return top, total, product(joined, v, dtype=v.dtype if alone else pypto.DT_FP32)
