"""Where a head's blocks are in memory, and how they are tiled. Heads are counted through the whole batch."""

import pypto
import torch

from tilebook.tiles import L1_KB, UnsupportedError, ceil_div, chip, cube_depths

CUBE_ROWS = 128

Index = int | pypto.SymbolicScalar
# For each query, over some of the keys: the top score, the sum of exp(score - top), and the values mixed by those.
State = list[pypto.Tensor]


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """[batch, seq, heads, dim] as the matrix that it is in memory: the heads side by side, or one below another."""
    heads_first = x.transpose(1, 2)  # as in the cache of Hugging Face's transformers
    matrix = heads_first.flatten(0, 2) if heads_first.is_contiguous() else x.contiguous().flatten(2).flatten(0, 1)
    if matrix.numel() > chip.MAX_ELEMENTS or matrix.shape[1] > chip.MATMUL_LAST_AXIS:
        raise UnsupportedError(
            f"attention: the chip takes up to {chip.MAX_ELEMENTS:,} elements, and {chip.MATMUL_LAST_AXIS:,} for each "
            f"token, got shape {list(x.shape)}. Split the batch or the heads."
        )
    return matrix


def length_of(matrix: pypto.Tensor, heads: Index, dim: int) -> Index:
    """The rows that each head has."""
    return matrix.shape[0] * (matrix.shape[1] // dim) // heads


def corner(matrix: pypto.Tensor, length: Index, dim: int, head: Index, row: Index) -> list[Index]:
    across = matrix.shape[1] // dim
    return [head // across * length + row, head % across * dim]


def new_state(rows: int, width: int) -> State:
    return [pypto.tensor([rows, columns], pypto.DT_FP32) for columns in (1, 1, width)]


def read_state(carried: State, row: int, like: pypto.Tensor) -> State:
    """The rows from `row` on that go with the mixed values `like`. What a loop carries has lost its valid shape."""
    rows, valid_rows = like.shape[0], like.valid_shape[0]
    each_row = [pypto.view(x, [rows, 1], [row, 0], valid_shape=[valid_rows, 1]) for x in carried[:2]]
    return [*each_row, pypto.view(carried[2], like.shape, [row, 0], valid_shape=like.valid_shape)]


def set_row_tiles(rows: int, width: int, elements: int = 8192) -> None:
    """Vector tiles of whole rows, as few and as equal as can be. By default five of them fit the buffer in fp32."""
    most = min(elements // width, chip.REDUCE_TILE_ROWS)
    if rows > CUBE_ROWS:  # a cube tile is stored once more for each vector tile that lies across its edge
        most = 1 << (most.bit_length() - 1)
    pypto.set_vec_tile_shapes(ceil_div(rows, ceil_div(rows, most)), width)


def product(
    a: pypto.Tensor, b: pypto.Tensor, b_trans: bool = False, dtype: pypto.DataType = pypto.DT_FP32
) -> pypto.Tensor:
    """A matmul in the largest tiles that fit. Its loads take half of L1, so the next can arrive meanwhile."""
    rows = min(a.shape[0], CUBE_ROWS)
    columns = min(b.shape[0 if b_trans else 1], chip.L0_RESULT_BYTES // (4 * rows) // 16 * 16, 512)
    depths = cube_depths(rows, columns, a.shape[1], pypto.bytes_of(a.dtype), L1_KB // 2)
    pypto.set_cube_tile_shapes([rows, rows], depths, [columns, columns])
    return pypto.matmul(a, b, dtype, b_trans=b_trans)


def scores_of(q: pypto.Tensor, k: pypto.Tensor) -> pypto.Tensor:
    """q @ k.T behind a view. Without one, a scope that reads the scores pulls the matmul into its vector task."""
    scores = product(q, k, b_trans=True)
    rows, columns = scores.valid_shape  # past the last query there may be neither, but amax wants a column
    return pypto.view(scores, scores.shape, [0, 0], valid_shape=[rows, pypto.max(columns, 1)])
