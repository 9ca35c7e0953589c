"""The gradients of y = x @ weight.T + bias. Each is one more product, of tensors that are read where they lie."""

import torch

import tilebook
from tilebook.tiles import depth_block

from .linear_general import multiply


def launch_linear(
    grad_x: torch.Tensor | None,
    grad_weight: torch.Tensor | None,
    grad_bias: torch.Tensor | None,
    grad_out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> None:
    width, depth = weight.shape
    tokens = x.shape[:-1].numel()
    grad_y = grad_out.reshape(tokens, width)
    if not grad_y.t().is_contiguous():
        grad_y = grad_y.contiguous()  # once, for all three
    if grad_x is not None:
        multiply(grad_x.view(tokens, depth), grad_y, weight)
    # These two sum over the tokens. One core adds up each tile, in order, so every run gives the same bits.
    block = depth_block(tokens)
    if grad_weight is not None:
        multiply(grad_weight, grad_y.t(), x.reshape(tokens, depth), block=block)
    if grad_bias is not None:
        multiply(grad_bias[None], grad_y.new_ones(1, tokens), grad_y, block=block)


if __name__ == "__main__":
    tilebook.main(__file__)
