"""The root mean square of rows that are out of the ordinary: huge in value, or longer than a tile."""

import pypto

from tilebook.tiles import Cut, Grid, Place, not_before, to_fp32


def despite_overflow(
    rms: pypto.Tensor, values: pypto.Tensor, axis: int, count: int, dtype: pypto.DataType
) -> pypto.Tensor:
    """Squares overflow fp32 from about 1e19. Where `rms` comes near that, this takes it from scaled-down values.

    An fp32 kernel waits for memory, so it has time for this. bf16 would be a third slower, and fp16 has no such values.
    """
    if dtype != pypto.DT_FP32:
        return rms
    small = values * 2.0**-80
    scaled = pypto.sqrt(pypto.sum(small * small, axis, True) / count) * 2.0**80
    return pypto.where(pypto.gt(rms, 2.0**50), scaled, rms)


def root_mean_square(values: pypto.Tensor, axis: int, count: int, eps: float, dtype: pypto.DataType) -> pypto.Tensor:
    rms = pypto.sqrt(pypto.sum(values * values, axis, True) / count + eps)
    return despite_overflow(rms, values, axis, count, dtype)


def scan(x: pypto.Tensor, cut: Cut, shape: list, width: int, *factors: pypto.Tensor) -> list[pypto.Tensor]:
    """The first of two passes. The squares of the tiles' shares add up to the row's mean square.

    Given the gradient and the weight as `factors`, it also gives each tile's share of mean(x * grad * weight).
    """
    grid = Grid(cut.tile_by_tile, shape)
    partials = [pypto.tensor(grid.partial_shape, pypto.DT_FP32) for _ in range(2 if factors else 1)]
    for block in pypto.loop(grid.blocks, name="scan", idx_name="scanned", unroll_list=[grid.cut.unroll]):
        tile, at = grid.tiles(block)[0], grid.partial(block).at
        values = to_fp32(pypto.view(x, tile.shape, tile.source, valid_shape=tile.valid))
        share = root_mean_square(values, grid.axis, width, 0.0, x.dtype)
        if factors:
            upstream = to_fp32(pypto.view(factors[0], tile.shape, tile.at, valid_shape=tile.valid))
            mean = pypto.sum(upstream * weights_of(factors[1], grid, tile) * (values / width), grid.axis, True)
            pypto.assemble(mean, at, partials[1])
            share = not_before(mean, share)
        pypto.assemble(share, at, partials[0])
    return partials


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
