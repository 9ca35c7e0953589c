"""How the work on one block is cut into tiles and tasks."""

import contextlib
from collections.abc import Iterator

import pypto

from tilebook.tiles import L1_KB, ceil_div, chip, cube_depths

# For each query, over some of the keys: the top score, the sum of exp(score - top), and the values mixed by those.
State = tuple[pypto.Tensor, pypto.Tensor, pypto.Tensor]


def new_state(rows: int, width: int) -> State:
    top, total, mixed = [pypto.tensor([rows, columns], pypto.DT_FP32) for columns in (1, 1, width)]
    return top, total, mixed


def set_row_tiles(shape: list[int], elements: int) -> None:
    """Vector tiles of whole rows: as few as can be, and of equal size."""
    rows, width = shape
    pypto.set_vec_tile_shapes(ceil_div(rows, ceil_div(rows, elements // width)), width)


def product(
    a: pypto.Tensor, b: pypto.Tensor, b_trans: bool = False, dtype: pypto.DataType = pypto.DT_FP32
) -> pypto.Tensor:
    """A matmul in fp32, in the largest tiles that fit. Two loads fit L1, so one arrives while the other is used."""
    rows = min(a.shape[0], 128)
    columns = min(b.shape[0 if b_trans else 1], chip.L0_RESULT_BYTES // (4 * rows) // 16 * 16, 512)
    depths = cube_depths(rows, columns, a.shape[1], pypto.bytes_of(a.dtype), L1_KB // 2)
    pypto.set_cube_tile_shapes([rows, rows], depths, [columns, columns])
    result = pypto.matmul(a, b, dtype, b_trans=b_trans)
    # Without a view between them, `one_task` would pull the matmul into the vector task that reads it.
    return pypto.view(result, result.shape, [0, 0], valid_shape=result.valid_shape) if b_trans else result


@contextlib.contextmanager
def one_task() -> Iterator[None]:
    """Keep each tile's operations together. PyPTO would cut so long a chain, and pass the tile through memory."""
    pypto.set_pass_options(sg_set_scope=1)
    yield
    pypto.set_pass_options(sg_set_scope=-1)


def stored_after(total: pypto.Tensor, top: pypto.Tensor) -> pypto.Tensor:
    """`top`, unchanged. PyPTO starts with the results that need least, so it would find all tops first, and spill."""
    return top + total * 0.0
