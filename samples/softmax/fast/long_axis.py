"""The first of two passes over an axis that is longer than a tile. It finds the maximum and the sum together."""

import pypto
import torch

from tilebook.tiles import Cut, Grid, to_fp32, unrolled_loop, wait_for

# A finite floor for the maximum: a tile that is all -inf must add exp(-inf) = 0 to the sum, not exp(-inf + inf) = NaN.
LOWEST = torch.finfo(torch.float32).min


def scratch_for(cut: Cut, out: torch.Tensor) -> torch.Tensor:
    """Room for a reduction from each block. An axis that fits a block needs none, but an argument cannot be empty."""
    return out.new_empty(Grid(cut, out.shape).partial_shape if cut.in_pieces else [1] * 4, dtype=torch.float32)


def scan(x: pypto.Tensor, grid: Grid, partials: list[pypto.Tensor], grad: pypto.Tensor | None = None) -> None:
    """Gives `partials` each block's maximum, its sum of exp(x - maximum), and the mean of `grad` by those weights."""
    axis = grid.axis
    for block in unrolled_loop(grid.blocks, grid.cut.unroll, "scan"):
        pypto.set_pass_options(sg_set_scope=1)  # one task, so that the running summary stays in its buffer
        largest, running = LOWEST, list[pypto.Tensor]()
        for tile in grid.tiles(block):  # a Python loop, unrolled at compile time
            values = to_fp32(pypto.view(x, tile.shape, tile.source, valid_shape=tile.valid))
            raised = pypto.maximum(pypto.amax(values, axis, True), largest)
            powers = pypto.exp(values - raised)
            # The sum so far was made with the old maximum, so it shrinks to fit the new one.
            kept = running[0] * pypto.exp(largest - raised) if running else raised * 0.0
            largest, updated = raised, [kept + pypto.sum(powers, axis, True)]
            if grad is not None:
                upstream = to_fp32(pypto.view(grad, tile.shape, tile.at, valid_shape=tile.valid))
                weighted = pypto.sum(powers * upstream, axis, True)
                weighted = running[1] * kept + weighted if running else weighted
                updated.append(weighted / pypto.maximum(updated[0], 1.0))  # a sum is under 1 only if all were -inf
            running = updated
        for value, partial in zip([largest, *running], partials, strict=True):
            pypto.assemble(wait_for(running[-1], value), grid.partial(block).at, partial)


def combine(partials: list[pypto.Tensor], grid: Grid, block: pypto.SymbolicScalar) -> list[pypto.Tensor]:
    """The summary of the whole axis, from those of all its blocks at once."""
    axis, place = grid.axis, grid.partials(block, grid.cut.chunks)
    maxima, sums, *means = [to_fp32(pypto.view(p, place.shape, place.at, valid_shape=place.valid)) for p in partials]
    largest = pypto.amax(maxima, axis, True)
    shares = sums * pypto.exp(maxima - largest)
    total = pypto.sum(shares, axis, True)
    # The maximum is used first. If it waits for the sum, PyPTO widens them one after the other, not both at once.
    return [wait_for(total, largest), total, *[pypto.sum(mean * shares, axis, True) / total for mean in means]]
