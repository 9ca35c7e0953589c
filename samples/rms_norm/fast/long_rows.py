"""The first of two passes over rows that are longer than a tile, and what both of this folder's kernels share."""

import pypto
import torch

from tilebook.tiles import Cut, Grid, Place, to_fp32, unrolled_loop, wait_for

from ..rms_norm import row_scale


def root_mean_square(
    values: pypto.Tensor, axis: int, count: int, eps: float, dtype: pypto.DataType, add_eps: bool = True
) -> pypto.Tensor:
    if dtype == pypto.DT_FP16:
        return pypto.sqrt(pypto.sum(values * values, axis, True) / count + eps * add_eps)
    scale = row_scale(values, eps, axis)
    scaled = values / scale
    return pypto.sqrt(pypto.sum(scaled * scaled, axis, True) / count + eps * add_eps) * scale


def scratch_for(cut: Cut, out: torch.Tensor) -> torch.Tensor:
    """Room for one value from each tile. Rows that fit a tile need none, but a kernel's argument cannot be empty."""
    shape = Grid(cut.tile_by_tile, out.shape).partial_shape if cut.in_pieces else [1] * out.dim()
    return out.new_empty(shape, dtype=torch.float32)


def scan(
    x: pypto.Tensor, cut: Cut, shape: list, width: int, eps: float, partials: list[pypto.Tensor], *factors: pypto.Tensor
) -> None:
    """Gives each tile's share of the rms to `partials[0]`. The shares' squares add up to the row's mean square.

    Given the gradient and the weight as `factors`, `partials[1]` gets each tile's share of mean(x * grad * weight).
    """
    grid = Grid(cut.tile_by_tile, shape)
    for block in unrolled_loop(grid.blocks, grid.cut.unroll, "scan"):
        tile, at = grid.tiles(block)[0], grid.partial(block).at
        values = to_fp32(pypto.view(x, tile.shape, tile.source, valid_shape=tile.valid))
        share = root_mean_square(values, grid.axis, width, eps, x.dtype, add_eps=False)
        if factors:
            upstream = to_fp32(pypto.view(factors[0], tile.shape, tile.at, valid_shape=tile.valid))
            mean = pypto.sum(upstream * weights_of(factors[1], grid, tile) * (values / width), grid.axis, True)
            pypto.assemble(wait_for(share, mean), at, partials[1])
        pypto.assemble(share, at, partials[0])


def combine(
    partials: list[pypto.Tensor], grid: Grid, block: pypto.SymbolicScalar, eps: float, dtype: pypto.DataType
) -> list[pypto.Tensor]:
    """The rms of a block's rows, and mean(x / rms * grad * weight) if `scan` had those factors."""
    place = grid.partials(block, grid.cut.run * grid.cut.chunks)
    shares, *means = [to_fp32(pypto.view(each, place.shape, place.at, valid_shape=place.valid)) for each in partials]
    rms = root_mean_square(shares, grid.axis, 1, eps, dtype)
    return [rms, *[pypto.sum(mean, grid.axis, True) / rms for mean in means]]


def weights_of(weight: pypto.Tensor, grid: Grid, tile: Place) -> pypto.Tensor:
    """A tile's weights in fp32. PyPTO broadcasts along one axis only, so they are widened along all the others."""
    rank, axis = len(tile.shape), grid.axis
    shape, valid = grid.along([1] * rank, tile.shape[axis]), grid.along([1] * rank, tile.valid[axis])
    weights = to_fp32(pypto.view(weight, shape, grid.along([0] * rank, tile.at[axis]), valid_shape=valid))
    for other in [each for each in range(rank) if each != axis and tile.shape[each] > 1][1:]:
        shape[other], valid[other] = tile.shape[other], tile.valid[other]
        weights = pypto.expand_clone(weights, list(shape), valid_shape=list(valid))
    return weights
