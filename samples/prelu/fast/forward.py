"""PReLU with no copy of a slice whose rows have even gaps between them, such as x[..., :n]."""

import pypto
from torch import Tensor

from tilebook.tiles import Tiling, as_matrices, as_rows, chip, from_fp32, merge_tiles, to_fp32

from .. import prelu as plain


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def sliced_prelu_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # the wider matrix that the slice lies in
    weight: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    start: int,  # the slice's first column
    by_column: bool,
    tiling: Tiling,
):
    rows, columns = out.shape
    shape = [tiling.rows, tiling.columns]
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    merge_tiles(tiling.merge)
    pypto.experimental.set_operation_options(combine_axis=False)

    for row in pypto.loop(0, rows, tiling.rows, idx_name="row"):
        for column in pypto.loop(0, columns, tiling.columns, idx_name="column"):
            pypto.set_pass_options(sg_set_scope=1)
            valid = [pypto.min(rows - row, tiling.rows), pypto.min(columns - column, tiling.columns)]
            block = pypto.view(x, shape, [row, start + column], valid_shape=valid)
            if by_column:
                slope = pypto.view(weight, [1, tiling.columns], [0, column], valid_shape=[1, valid[1]])
            else:
                slope = pypto.view(weight, [tiling.rows, 1], [row, 0], valid_shape=[valid[0], 1])
            y = plain.formula(to_fp32(block), to_fp32(slope))
            pypto.assemble(from_fp32(y, out.dtype), [row, column], out)


def launch(out: Tensor, x: Tensor, weight: Tensor) -> None:
    order = sorted(range(out.dim()), key=out.stride().__getitem__, reverse=True)
    span = max(x.untyped_storage().nbytes() // x.element_size(), x.numel())
    if x.permute(order).is_contiguous() or 2 * span > chip.MAX_ELEMENTS:  # no gaps, or it may take several launches
        return plain.launch(out, x, weight)

    ((weights, by_column, (out_matrix,)),) = plain.with_weights(weight, out)
    if weight.numel() == 1:  # any rows will do, so they end where the gaps are
        (((out_matrix, x_matrix), (_, start)),) = as_matrices(out, x)
        weights = weights.expand(len(out_matrix), 1).contiguous()
    else:
        x_matrix, start = as_rows(x.permute(order), out_matrix.shape[1])
    rows, width = out_matrix.shape
    tiling = plain.choose_tiling(rows * width, width if rows > 1 else 0, by_column, x.dtype)
    sliced_prelu_kernel(x_matrix, weights, out_matrix, start, by_column, tiling)
