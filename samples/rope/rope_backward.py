"""The gradient of a rotation is the rotation back, so the forward kernel serves, with the sines negated."""

import torch

import tilebook

from .rope import launch as turn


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
    # The kernel always turns both, so a gradient that nobody needs goes to scratch.
    grad_q = q.new_empty(q.shape) if grad_q is None else grad_q
    grad_k = k.new_empty(k.shape) if grad_k is None else grad_k
    turn(grad_q, grad_k, grad_q_out, grad_k_out, cos, -sin, interleaved)


if __name__ == "__main__":
    tilebook.main(__file__)
