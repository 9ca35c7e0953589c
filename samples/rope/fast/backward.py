"""The rotation back, by the kernel that turns both tensors in one launch."""

import torch

from . import forward


def launch(
    grad_q: torch.Tensor | None, grad_k: torch.Tensor | None, grad_q_out: torch.Tensor, grad_k_out: torch.Tensor,
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool,
) -> None:  # fmt: skip
    # The kernel always turns both, so a gradient that nobody needs goes to scratch.
    grad_q = q.new_empty(q.shape) if grad_q is None else grad_q
    grad_k = k.new_empty(k.shape) if grad_k is None else grad_k
    forward.launch(grad_q, grad_k, grad_q_out, grad_k_out, cos, -sin, interleaved)
