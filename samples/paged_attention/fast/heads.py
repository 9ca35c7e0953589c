"""Several heads of k and v in one matmul.

The cube unit multiplies 16 rows at once, and a head of k often has only 4 queries. So four heads' queries are stacked,
each in its own head's columns with zeros elsewhere. That takes the cube no longer, and each load is 4 times as wide.
"""

import pypto

from tilebook.tiles import ceil_div, chip, round_up

TILE_ELEMENTS = 8192  # the two fp32 tiles of a task fit the buffer with their temporaries


def spread_queries(q: pypto.Tensor, row: pypto.SymbolicScalar, heads: int, group: int) -> pypto.Tensor:
    """The queries from `row` on as a block-diagonal matrix, [heads * group, heads * dim]."""
    dim = q.shape[1]
    spread = pypto.tensor([heads * group, round_up(heads * dim, 16)], q.dtype)
    set_row_tiles(heads * group, dim)
    for head in range(heads):
        first, column = head * group, head * dim
        pypto.assemble(pypto.view(q, [group, dim], [row + first, 0]), [first, column], spread)
        for start, stop in (0, first), (first + group, heads * group):
            if start < stop:
                pypto.assemble(pypto.full([stop - start, dim], 0.0, q.dtype), [start, column], spread)
    return pypto.view(spread, spread.shape, [0, 0], valid_shape=[heads * group, heads * dim])


def own_columns(wide: pypto.Tensor, group: int, dim: int) -> pypto.Tensor:
    """Each query has mixed the values of all the block's heads. This keeps its own head's."""
    rows = wide.shape[0]
    own = pypto.tensor([rows, dim], wide.dtype)
    set_row_tiles(rows, dim)
    for first in range(0, rows, group):
        pypto.assemble(pypto.view(wide, [group, dim], [first, first // group * dim]), [first, 0], own)
    return own


def times_pieces(a: pypto.Tensor, block: pypto.Tensor, piece: int, transposed: bool) -> pypto.Tensor:
    """a @ block or a @ block.T, in fp32. Each load of `block` is one whole piece."""
    rows, (keys, width) = min(round_up(a.shape[0], 16), 32), block.shape
    piece = round_up(piece, 16)
    if transposed:
        depths, columns = [16, width, width], piece
    else:
        depths, columns = [16, round_up(keys, piece), piece], width
    largest = chip.L0_OPERAND_BYTES // 2 // (max(rows, columns) * pypto.bytes_of(a.dtype))
    depths[0] = max([16] + [n for n in range(16, largest + 1, 16) if depths[2] % n == 0])
    pypto.set_cube_tile_shapes([rows, rows], depths, [columns, columns])
    result = pypto.matmul(a, block, pypto.DT_FP32, b_trans=transposed)
    # Without a view between them, a scope that reads the result pulls the matmul into its vector task.
    return pypto.view(result, result.shape, [0, 0], valid_shape=result.valid_shape)


def set_row_tiles(rows: int, width: int) -> None:
    width = round_up(width, 16)
    pypto.set_vec_tile_shapes(ceil_div(rows, ceil_div(rows, min(TILE_ELEMENTS // width, chip.REDUCE_TILE_ROWS))), width)
