"""A weight for each group, as the one matrix that a kernel takes. The usual layouts need no copy."""

from dataclasses import dataclass

import torch

from tilebook.tiles import UnsupportedError, chip


@dataclass(frozen=True)
class Stack:
    """How the weights lie in that matrix, one below another."""

    pitch: int  # rows from one weight to the next. Where gate and up are halves of one tensor, that is both heights.
    transposed: bool


def stacked(weight: torch.Tensor) -> tuple[torch.Tensor, Stack]:
    transposed = not weight[0].is_contiguous() and weight[0].t().is_contiguous()
    stored = weight.mT if transposed else weight
    groups, height, length = stored.shape
    if not stored[0].is_contiguous() or stored.stride(0) % length:
        stored = stored.contiguous()
    pitch = stored.stride(0) // length if groups > 1 else height
    return stored.as_strided(((groups - 1) * pitch + height, length), (length, 1)), Stack(pitch, transposed)


def groups_in_a_launch(weight: torch.Tensor) -> int:
    """How many weights fit in one of the chip's tensors. Nearly always that is all of them."""
    _, outputs, inputs = weight.shape
    if max(outputs, inputs) > chip.MATMUL_DEPTH or outputs * inputs > chip.MAX_ELEMENTS:
        raise UnsupportedError(
            f"The cube unit takes sizes up to {chip.MATMUL_DEPTH:,} and weights up to {chip.MAX_ELEMENTS:,} elements, "
            f"got {outputs:,} x {inputs:,} for each group. Split the layer."
        )
    return max(chip.MAX_ELEMENTS // max(weight.stride(0), outputs * inputs), 1)
