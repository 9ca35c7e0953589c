"""The gradient of a rotation is the rotation back, so the forward kernel serves, with the sines negated."""

import torch

import tilebook

from .rope import rotate
from .rope_tiling import Form


def launch(
    grad_q: torch.Tensor | None,
    grad_k: torch.Tensor | None,
    grad_q_out: torch.Tensor,
    grad_k_out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool,
) -> None:
    both = (grad_q_out, grad_q), (grad_k_out, grad_k)
    if tensors := [(grad, out) for grad, out in both if out is not None and out.numel()]:
        rotate(tensors, cos, sin, Form(q.shape[-1], bool(interleaved), backward=True))


if __name__ == "__main__":
    tilebook.main(__file__)
