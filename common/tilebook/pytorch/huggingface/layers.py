"""Swaps norms for `ops.rms_norm`, and projections for `ops.linear`."""

from typing import Any

from torch import Tensor, nn

from tilebook.errors import UnsupportedError
from tilebook.pytorch import modules
from tilebook.pytorch.huggingface.known import DECODERS, require_kernel, require_known, require_unmodified

# Gemma's scales by 1 + weight.
_RMS_NORMS = {"RMSNorm", *(f"{model}RMSNorm" for model in (*DECODERS, "Helium") if "Gemma" not in model)}


class SwappedRMSNorm(modules.RMSNorm):
    """With the name that transformers has for eps, and its rule for a weight whose dtype is not the input's."""

    promotes = True  # whether the result then has the wider dtype, and not the input's

    @property
    def variance_epsilon(self) -> float | None:
        return self.eps

    @variance_epsilon.setter
    def variance_epsilon(self, eps: float) -> None:
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == self.weight.dtype:
            return super().forward(x)
        return modules.rms_norm(x.float() if self.promotes else x, self.weight.float(), self.eps)


def is_norm(_name: str, module: nn.Module) -> bool:
    return type(module).__name__.endswith("Norm")


def norm(original: Any, model: nn.Module) -> nn.Module:
    require_known(original, _RMS_NORMS, "a norm")
    require_unmodified(original)
    require_kernel(modules.rms_norm, model if original.weight is None else original)
    if type(original) is nn.RMSNorm:
        original.__class__ = modules.RMSNorm
        return original
    ours = SwappedRMSNorm(original.weight.shape, original.variance_epsilon, device="meta").train(original.training)
    ours.promotes = type(original).__name__ not in ("HeliumRMSNorm", "Olmo2RMSNorm")
    ours.weight = original.weight
    return ours


def is_projection(_name: str, module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def projection(original: nn.Module, _model: nn.Module) -> nn.Module:
    """The module stays the same object, so its hooks go on firing."""
    require_known(original, ["Linear"], "a projection")
    if "forward" in vars(original) or any(type(weight) is not nn.Parameter for weight in original.parameters()):
        raise UnsupportedError("it has a replaced forward, or quantised or sharded weights")
    require_kernel(modules.linear, original)
    original.__class__ = modules.Linear
    return original
