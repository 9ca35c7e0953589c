"""The gradient of a rotation is the rotation back, so the forward kernel serves, with the sines negated."""

import torch

import tilebook

from .rope import turn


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
    for grad, upstream in (grad_q, grad_q_out), (grad_k, grad_k_out):
        if grad is not None:  # None if nobody needs it
            turn(grad, upstream, cos, -sin, interleaved)


if __name__ == "__main__":
    tilebook.main(__file__)
