"""torch.nn modules that run our operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tilebook.environment import torch_private
from tilebook.errors import ArgumentError, UnsupportedError
from tilebook.pytorch.autocast import lowered
from tilebook.pytorch.registry import shipped

ffn, prelu, rms_norm, linear = (shipped(name) for name in ("ffn", "prelu", "rms_norm", "linear"))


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
        layers: list[Any] = [self.up, self.down, self.gate, self.norm]
        for layer, kind in zip(layers, (nn.Linear, nn.Linear, nn.Linear, nn.LayerNorm), strict=True):
            if layer is not None and not is_plain(layer, kind):
                raise UnsupportedError(
                    f"The fused kernel reads a plain {kind.__name__}'s weights, and would skip the hook or the forward "
                    f"of this {type(layer).__name__}. Merge adapters, such as LoRA, into the weights, and put hooks on "
                    "the FeedForward itself."
                )
        weights = [None if layer is None else getattr(layer, part) for layer in layers for part in ("weight", "bias")]
        eps = 0.0 if self.norm is None else self.norm.eps
        options = {"act_mode": self.act_mode, "residual_is": self.residual, "alpha": self.alpha, "beta": self.beta}
        return run_ffn(input, self.up, self.down, weights, eps=eps, **options)

    def extra_repr(self) -> str:
        return f"act_mode={self.act_mode!r}, residual={self.residual!r}, alpha={self.alpha}, beta={self.beta}"


class PReLU(nn.PReLU):
    """torch.nn.PReLU, computed by `ops.prelu`."""

    def forward(self, input: Tensor) -> Tensor:
        return prelu(*lowered((input, self.weight)))


class RMSNorm(nn.RMSNorm):
    """torch.nn.RMSNorm, computed by `ops.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        shape = self.normalized_shape
        weight = x.new_ones(shape) if self.weight is None else self.weight
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        if len(shape) == 1:
            return rms_norm(x, weight, eps)
        if x.shape[-len(shape) :] != shape:
            raise ArgumentError(f"x: expected a shape that ends in {list(shape)}, got {list(x.shape)}")
        return rms_norm(x.flatten(-len(shape)), weight.flatten(), eps).view(x.shape)


class Linear(nn.Linear):
    """torch.nn.Linear, computed by `ops.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def is_plain(layer: nn.Module, kind: Any) -> bool:
    """Whether calling the layer does just what `kind` does. A fused kernel reads its weights and never calls it."""
    is_hooked = torch_private.has_hooks(layer) and not torch_private.layout_hooks(layer)
    return type(layer).forward is kind.forward and "forward" not in layer.__dict__ and not is_hooked


def run_ffn(x: Tensor, first: nn.Module, last: nn.Module, weights: Sequence[Any], **options: Any) -> Tensor:
    """Tensor parallelism says in hooks of the `first` and `last` layers how the input and the result are sharded."""
    if not torch_private.has_hooks(last):
        return ffn(*lowered((x, *weights)), **options)
    before, after = torch_private.layout_hooks(first), torch_private.layout_hooks(last)
    y = ffn(*lowered((before[0](first, (x,)) if before else x, *weights)), **options)
    return after[1](last, (), y) if after else y
