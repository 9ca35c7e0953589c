"""PReLU: y = x where x > 0, else weight * x. Every layout becomes a matrix with a weight for each row or column."""

import pypto
import torch

import tilebook
from tilebook.tiles import (
    Space,
    Tiling,
    UnsupportedError,
    chip,
    from_fp32,
    in_memory_order,
    split_rows,
    spread_flat,
    spread_rows,
    to_fp32,
    tunable,
)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def prelu_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    weight: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),  # [1, columns] if by_column, else [rows, 1]
    out: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    by_column: bool,
    tiling: Tiling,
):
    rows, columns = x.shape
    pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
    pypto.set_pass_options(vec_nbuffer_setting={-2: 1, -1: tiling.merge})

    for row in pypto.loop(0, rows, tiling.rows, idx_name="row"):
        for column in pypto.loop(0, columns, tiling.columns, idx_name="column"):
            valid = [pypto.min(rows - row, tiling.rows), pypto.min(columns - column, tiling.columns)]
            pypto.set_pass_options(sg_set_scope=1)  # tiles that share a load of weights stay in one task
            # PyPTO broadcasts along one axis only, which is all that either layout needs.
            if by_column:
                slope = to_fp32(pypto.view(weight, [1, tiling.columns], [0, column], valid_shape=[1, valid[1]]))
            else:
                # A load has a large fixed cost, so one fetches the weights of many tiles.
                pypto.set_vec_tile_shapes(max(128 // tiling.tile_rows, 1) * tiling.tile_rows, 16)
                slope = to_fp32(pypto.view(weight, [tiling.rows, 1], [row, 0], valid_shape=[valid[0], 1]))
                pypto.set_vec_tile_shapes(tiling.tile_rows, tiling.tile_columns)
            block = to_fp32(pypto.view(x, [tiling.rows, tiling.columns], [row, column], valid_shape=valid))
            # EDIT: the formula. A select is exact and keeps NaN and -0; max(x, 0) + w * min(x, 0) would not.
            y = pypto.where(pypto.gt(block, 0.0), block, block * slope)
            pypto.assemble(from_fp32(y, out.dtype), [row, column], out)


@tunable
def choose_tiling(size: int, width: int, by_column: bool, dtype: torch.dtype) -> Space[Tiling]:
    """`width` is 0 for a tensor that is one flat row."""
    # For each element: x, the product and the result in fp32, a byte of mask and scratch, and the next load.
    live_bytes = 3 * 4 + 1 + dtype.itemsize
    if by_column and not 0 < width <= 2048:  # a long row of weights is a tile in itself
        live_bytes += 4 + dtype.itemsize
    elements = chip.UB_SAFE_BYTES // live_bytes
    if 0 < width <= elements:
        return spread_rows(size // width, width, elements)
    return spread_flat(size, elements, width or None)


def launch(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
    if x.element_size() == 1:
        raise UnsupportedError(
            f"prelu: Ascend A2 and A3 have no {x.dtype} arithmetic. Cast to bf16, or use a CUDA GPU."
        )
    # How many elements in a run of memory share one weight: H*W for NCHW, and 1 for channels_last.
    run = out.stride(min(1, out.dim() - 1)) if weight.numel() > 1 else 0
    out, x = in_memory_order(out, x)
    weight = weight.contiguous()
    if run == 0 or (run == 1 and x.numel() == len(weight)):  # one weight, or one for each element
        each = [weight.view(-1, 1)] if run else []
        for x_part, out_part, *own in split_rows(x.view(-1, 1), out.view(-1, 1), *each):
            flat = (tensor.view(1, -1) for tensor in (x_part, *(own or [weight]), out_part))
            prelu_kernel(*flat, bool(own), choose_tiling(len(x_part), 0, bool(own), x.dtype))
    elif run == 1:
        for x_rows, out_rows in split_rows(x.view(-1, len(weight)), out.view(-1, len(weight))):
            tiling = choose_tiling(x_rows.numel(), len(weight), True, x.dtype)
            prelu_kernel(x_rows, weight[None], out_rows, True, tiling)
    else:
        by_row = weight.repeat(x.numel() // (run * len(weight)))[:, None]  # one value for each plane
        for x_rows, weights, out_rows in split_rows(x.view(-1, run), by_row, out.view(-1, run)):
            prelu_kernel(x_rows, weights, out_rows, False, choose_tiling(x_rows.numel(), run, False, x.dtype))


if __name__ == "__main__":
    tilebook.main(__file__)
