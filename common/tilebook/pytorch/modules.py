"""torch.nn modules that run our operators."""

from typing import Any

import torch
from torch import Tensor, nn

from tilebook.environment.torch_private import in_autocast
from tilebook.errors import UnsupportedError
from tilebook.pytorch.registry import shipped

ffn, prelu = shipped("ffn"), shipped("prelu")


class FeedForward(nn.Module):
    """`ops.ffn` with its weights: `down(act(up(n)) * gate(n))`, where n is `norm(x)`, or x if there is no norm.

    `up` is the activated projection, the reverse of Llama's names. `residual` is "none", "input" or "normed_input";
    with one, the result is `alpha * down(...) + beta * residual`. The children are PyTorch's own Linear and LayerNorm.
    """

    def __init__(
        self,
        hidden: int,
        inner: int,
        act_mode: str = "gelu",
        bias: bool = True,
        gated: bool = False,
        norm: bool = False,
        residual: str | bool = "none",
        *,
        eps: float = 1e-5,
        alpha: float = 1.0,
        beta: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.act_mode, self.alpha, self.beta = act_mode, alpha, beta
        self.residual = ("input" if residual else "none") if isinstance(residual, bool) else residual
        self.norm = nn.LayerNorm(hidden, eps, device=device, dtype=dtype) if norm else None
        self.up = nn.Linear(hidden, inner, bias, device, dtype)
        self.gate = nn.Linear(hidden, inner, bias, device, dtype) if gated else None
        self.down = nn.Linear(inner, hidden, bias, device, dtype)
        # A wrong option should fail here, where it was written. On meta tensors only the spec's checks run.
        empty = torch.empty(0, 0, device="meta", dtype=torch.float32)
        ffn(empty, empty, None, empty, None, None, None, None, None, act_mode, self.residual, eps, alpha, beta)

    def forward(self, input: Tensor) -> Tensor:
        norm = self.norm
        tensors = [*parameters_of(self.up), *parameters_of(self.down), *parameters_of(self.gate)]
        tensors += parameters_of(norm, nn.LayerNorm)
        eps = 0.0 if norm is None else norm.eps
        return ffn(*autocast(input, *tensors), self.act_mode, self.residual, eps, self.alpha, self.beta)

    def extra_repr(self) -> str:
        return f"act_mode={self.act_mode!r}, residual={self.residual!r}, alpha={self.alpha}, beta={self.beta}"


class PReLU(nn.PReLU):
    """torch.nn.PReLU, computed by `ops.prelu`."""

    def forward(self, input: Tensor) -> Tensor:
        return prelu(*autocast(input, self.weight))


def parameters_of(layer: Any, kind: Any = nn.Linear) -> tuple[Any, Any]:
    """A layer's weight and bias. The kernel never calls the layer, so it would skip what a wrapper round it adds."""
    if layer is None:
        return None, None
    if type(layer).forward is not kind.forward:
        raise UnsupportedError(
            f"The fused kernel reads a plain {kind.__name__}'s weights, but found {type(layer).__module__}."
            f"{type(layer).__name__}. Merge adapters, such as LoRA, into the weights first."
        )
    return layer.weight, layer.bias


def autocast(input: Tensor, *weights: Tensor | None) -> tuple[Tensor | None, ...]:
    """The tensors in autocast's dtype where it is on, as PyTorch's own layers would take them."""
    tensors = (input, *weights)
    if not (in_autocast() and isinstance(input, Tensor)):
        return tensors
    device_type = input.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(t.to(dtype) if t is not None and t.is_floating_point() else t for t in tensors)
