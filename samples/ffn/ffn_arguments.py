"""Turns the block's optional tensors and settings into what its kernels take."""

from dataclasses import dataclass
from typing import Any

import torch

from tilebook.tiles import UnsupportedError, chip


@dataclass(frozen=True)
class Form:
    """Which parts of the block there are. Each form is compiled on its own, so absent parts cost nothing."""

    gate: bool
    up_bias: bool
    down_bias: bool
    gate_bias: bool
    norm: bool
    norm_bias: bool
    by_rows: bool  # the weights lie in memory as nn.Linear's do. GPT-2's lie transposed.
    inner: int
    activation: str
    residual: str
    eps: float
    alpha: float
    beta: float

    @property
    def is_plain(self) -> bool:
        """Gated, and nothing more."""
        extras = self.up_bias or self.down_bias or self.gate_bias or self.norm or self.residual != "none"
        return self.gate and self.by_rows and not extras


def for_kernel(
    x: torch.Tensor,
    up: torch.Tensor,
    up_bias: torch.Tensor | None,
    down: torch.Tensor,
    down_bias: torch.Tensor | None,
    gate: torch.Tensor | None,
    gate_bias: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    norm_bias: torch.Tensor | None,
    act_mode: str,
    residual_is: str,
    eps: float,
    alpha: float,
    beta: float,
) -> tuple[list[torch.Tensor], Form]:
    """The eight parameters as matrices, in the kernel's order, and the form."""
    inner, hidden = up.shape
    if max(inner, hidden) > chip.MATMUL_LAST_AXIS or up.numel() > chip.MAX_ELEMENTS:
        raise UnsupportedError(
            f"ffn: the cube unit takes sizes up to {chip.MATMUL_LAST_AXIS:,} and weights up to {chip.MAX_ELEMENTS:,} "
            f"elements, got {inner:,} x {hidden:,}. Split the layer."
        )
    if inner == 0:  # kernels take no empty tensors; one neuron of zeros gives the same result
        inner, up, down, gate, up_bias, gate_bias = 1, x.new_zeros(1, hidden), x.new_zeros(hidden, 1), None, None, None
    by_rows = up.is_contiguous() or not up.t().is_contiguous()
    if not by_rows:
        up, down, gate = up.t(), down.t(), None if gate is None else gate.t()

    optional = [gate, up_bias, down_bias, gate_bias, norm_weight, norm_bias]
    given = [tensor is not None for tensor in optional]
    fields: list[Any] = [*given, by_rows, inner, act_mode, residual_is, float(eps), float(alpha), float(beta)]
    # A kernel's tensors cannot be None, so the absent ones get a stand-in that is never read.
    absent = x.new_empty(1, 16)
    return [absent if t is None else torch.atleast_2d(t).contiguous() for t in (up, down, *optional)], Form(*fields)
