"""Compares one output with the fp64 reference. Bounds are built from the methods of Comparison."""

import dataclasses
import functools
import math
from typing import Any

import torch

FLUSH_BELOW = 1e-30


def ulp(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The gap between each value and the next larger one in `dtype`, as fp64."""
    info = torch.finfo(dtype)
    magnitude = values.double().abs().nan_to_num(0.0, 0.0).clamp(min=info.smallest_normal)
    # Clearing the significand leaves the power of two at or below the value.
    return (magnitude.view(torch.int64) & (0x7FF << 52)).view(torch.float64) * info.eps


@dataclasses.dataclass
class Comparison:
    """A kernel's output beside the reference. Each check returns what is wrong, or None."""

    got: torch.Tensor
    reference: torch.Tensor  # fp64, or exact integers
    peer: torch.Tensor | None  # PyTorch's own result in the output's dtype, where it has one
    arguments: dict[str, Any]
    # Every output of the kernel and of the reference, by name.
    outputs: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    references: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    before: torch.Tensor | None = None  # for an argument that is changed in place, what it held

    @property
    def dtype(self) -> torch.dtype:
        return self.got.dtype

    @functools.cached_property
    def rounded(self) -> torch.Tensor:
        """The best possible output: the reference rounded to the output's dtype, held as fp64."""
        return self.reference.to(self.dtype).double()

    def error(self, values: torch.Tensor, against: torch.Tensor) -> torch.Tensor:
        """Absolute errors. Zero where the reference is not finite, which `special_values` judges."""
        if not (self.dtype.is_floating_point or self.reference.is_floating_point()):  # fp64 would blur large ones
            return (values.long() - self.reference.long()).double().abs()
        return (values.double() - against).abs().masked_fill(~self.rounded.isfinite(), 0.0)

    def special_values(self) -> str | None:
        got, want = self.got.double(), self.rounded
        agree = (got == want) | (got.isnan() & want.isnan()) | (got.isfinite() & want.isfinite())
        return self.everywhere(agree, "NaN or infinity out of place")

    def within(self, allowed: torch.Tensor | float, bound: str) -> str | None:
        """Every element is within `allowed` of the rounded reference."""
        error = self.error(self.got, self.rounded)
        flushed = (self.reference.abs() < FLUSH_BELOW) & (error <= self.rounded.abs())
        missed = (error > allowed) & ~flushed
        return self.everywhere(~missed, f"beyond {bound}", error / (allowed + 1e-300))

    def everywhere(self, holds: torch.Tensor, problem: str, badness: torch.Tensor | None = None) -> str | None:
        """None if `holds` is true throughout, else a description of the worst element where it is not."""
        if holds.all():
            return None
        rank = (~holds).double() if badness is None else badness.nan_to_num(1e300, 1e300).masked_fill(holds, -1.0)
        index = tuple(int(i) for i in torch.unravel_index(rank.flatten().argmax().cpu(), self.got.shape or (1,)))
        index = index[: self.got.dim()]
        inputs = "".join(
            f"{name}={_shown(value[index])}, "
            for name, value in self.arguments.items()
            if isinstance(value, torch.Tensor) and value.shape == self.got.shape
        )
        return (
            f"{problem} in {int((~holds).sum()):,} of {holds.numel():,} elements; worst at {list(index)}: "
            f"{inputs}got {_shown(self.got[index])}, wanted {_shown(self.reference[index])}"
        )

    def figures(self) -> dict[str, float | None]:
        """The largest error, PyTorch's own, and the mean and largest relative error (MERE and MARE)."""
        if self.got.numel() == 0:
            return {"max_error": 0.0, "torch_error": 0.0, "mere": 0.0, "mare": 0.0}
        exact = self.reference.double()
        error = self.error(self.got, exact)
        # The 1e-7 is the Ascend convention; it keeps a zero reference from dividing by zero.
        relative = error / (exact.abs().nan_to_num(1.0) + 1e-7)
        peer = None if self.peer is None else self.error(self.peer, exact).max()
        found = {"max_error": error.max(), "torch_error": peer, "mere": relative.mean(), "mare": relative.max()}
        return {name: float(v) if v is not None and math.isfinite(v) else None for name, v in found.items()}


def _shown(element: torch.Tensor) -> str:
    return f"{float(element):.9g}" if element.is_floating_point() else str(int(element))
