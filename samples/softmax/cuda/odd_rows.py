"""Rows that start between 16-byte boundaries, as with a width of 50,257. Triton would move them an element at a time.

So a row is taken in two parts. Its body runs from its first boundary to its last, and its fringe is the few elements
on either side.
"""

from tilebook.cuda.arithmetic import exp, read, reciprocal
from tilebook.cuda.toolchain import tl, triton

from .rows import MASKED, Rows, tile_rows

FRINGED_FROM = 65  # the least width at which a body and a fringe beat single elements
SMALL = 2**18  # and the least size, for short rows


def alignment(rows: Rows) -> int:
    """The elements between two boundaries, or 1 for rows that are taken whole."""
    dense, width = rows.along_memory and rows.x_strides == rows.out_strides, rows.shape[2]
    is_small = width <= 1024 and rows.size < SMALL
    return 16 // rows.itemsize if dense and width % 16 and FRINGED_FROM <= width < 2**30 and not is_small else 1


@triton.jit
def locate(
    out: tl.tensor, x: tl.tensor, shape: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple, tile: tl.tensor,
    ROWS: tl.constexpr, ALIGN: tl.constexpr, INDEX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Pointers to each row's body in `out` and `x`, its length, and the offsets and mask of its fringe."""
    rows, width = shape[1], shape[2]
    batch, row = tile_rows(shape, tile, ROWS, INDEX)
    start = batch * x_strides[0] + row * x_strides[1]
    if ALIGN == 1:
        out += batch * out_strides[0] + row * out_strides[1]
        return out[:, None], (x + start)[:, None], tl.where(row < rows, width, 0)[:, None], 0, False
    else:
        first, last = (start + ALIGN - 1) // ALIGN * ALIGN, (start + width) // ALIGN * ALIGN
        length = tl.where(row < rows, last - first, 0).to(tl.int32)
        # Its rows lie along axis 1, or Triton would lay it out like the body, with a copy in every thread.
        side = tl.arange(0, 2 * ALIGN)[:, None] - ALIGN
        fringe = tl.where(side < 0, first[None, :], last[None, :]) + side
        inside = (row < rows)[None, :] & (fringe >= start[None, :]) & (fringe < start[None, :] + width)
        return (out + first)[:, None], (x + first)[:, None], length[:, None], fringe, inside


@triton.jit
def odd_rows_kernel(
    out: tl.tensor, x: tl.tensor, shape: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """Each program holds ROWS whole rows in registers."""
    tile = tl.program_id(0)
    out_rows, x_rows, length, fringe, inside = locate(out, x, shape, out_strides, x_strides, tile, ROWS, ALIGN, INDEX)
    column = tl.arange(0, BLOCK)[None, :]
    body = read(x_rows + column, column < length, MASKED)
    rest = tl.load(x + fringe, inside, MASKED).to(tl.float32)
    peak = tl.maximum(tl.max(body, 1), tl.max(rest, 0))
    body, rest = exp(body - peak[:, None]), exp(rest - peak[None, :])
    scale = reciprocal(tl.sum(body, 1) + tl.sum(rest, 0))
    tl.store(out + fringe, rest * scale[None, :], inside)
    tl.store(out_rows + column, body * scale[:, None], column < length)


@triton.jit
def odd_rows_backward_kernel(
    grad_x: tl.tensor, grad_out: tl.tensor, x: tl.tensor, shape: tl.tuple, out_strides: tl.tuple, x_strides: tl.tuple,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """The same for the gradient. The three tensors have one layout."""
    tile = tl.program_id(0)
    out_rows, x_rows, length, fringe, inside = locate(grad_x, x, shape, x_strides, x_strides, tile, ROWS, ALIGN, INDEX)
    grad_rows = locate(grad_out, x, shape, x_strides, x_strides, tile, ROWS, ALIGN, INDEX)[0]
    column = tl.arange(0, BLOCK)[None, :]
    body, body_grad = read(x_rows + column, column < length, MASKED), read(grad_rows + column, column < length)
    rest, rest_grad = read(x + fringe, inside, MASKED), read(grad_out + fringe, inside)
    peak = tl.maximum(tl.max(body, 1), tl.max(rest, 0))
    body, rest = exp(body - peak[:, None]), exp(rest - peak[None, :])
    scale = reciprocal(tl.sum(body, 1) + tl.sum(rest, 0))
    along = (tl.sum(body * body_grad, 1) + tl.sum(rest * rest_grad, 0)) * scale
    tl.store(grad_x + fringe, rest * scale[None, :] * (rest_grad - along[None, :]), inside)
    tl.store(out_rows + column, body * scale[:, None] * (body_grad - along[:, None]), column < length)
