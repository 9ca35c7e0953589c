"""Every layout of PReLU's input, as a matrix with a weight for each row or for each column."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from tilebook.tiles import UnsupportedError, as_matrices, as_rows, split_rows


class Part(NamedTuple):
    weights: torch.Tensor  # [1, columns] if by_column, else [rows, 1]
    by_column: bool
    matrices: list[torch.Tensor]
    starts: tuple[int, ...]  # the column at which each matrix's rows start, if they have gaps between them


def weighted_matrices(weight: torch.Tensor, out: torch.Tensor, *inputs: torch.Tensor) -> Iterator[Part]:
    """`out` and `inputs` as matrices. There is one Part, unless they are past the chip's limit on elements."""
    if out.element_size() == 1:
        raise UnsupportedError(
            f"prelu: Ascend A2 and A3 have no {out.dtype} arithmetic. Cast to bf16, or use a CUDA GPU."
        )
    weight, channels = weight.contiguous().view(-1), weight.numel()
    if channels == 1:
        for matrices, starts in as_matrices(out, *inputs):
            yield Part(weight.expand(len(matrices[0])).contiguous()[:, None], False, matrices, starts)
        return
    # How many elements in a run of memory share one weight: H*W for NCHW, and 1 for channels_last.
    run = out.stride(min(1, out.dim() - 1))
    order = sorted(range(out.dim()), key=out.stride().__getitem__, reverse=True)
    width, group = (channels, 1) if run == 1 else (run, channels)  # a group of rows has each channel once
    whole, starts = zip(*(as_rows(tensor.permute(order), width) for tensor in (out, *inputs)), strict=True)
    for pieces in split_rows(*(matrix.view(len(matrix) // group, -1) for matrix in whole)):
        weights = weight[None] if run == 1 else weight.repeat(len(pieces[0]))[:, None]
        yield Part(weights, run == 1, [piece.view(len(piece) * group, -1) for piece in pieces], starts)
