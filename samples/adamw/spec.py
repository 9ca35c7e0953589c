"""The contract of AdamW: one step of torch.optim.AdamW on one parameter and its two moments, in place."""

import math
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, float64, int32, int64

from tilebook.spec import (
    FLOATS,
    ArgumentError,
    Case,
    Comparison,
    Operator,
    Shape,
    cancelling,
    require_like,
    require_not_negative,
    require_number,
    require_tensor,
    ulps,
)

LEAST = {"step": 1, "lr": 0}


# EDIT: the arguments and their checks. There is no output.
def infer(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: float | Tensor,
    lr: float | Tensor = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> None:
    require_tensor("param", param)
    require_tensor("grad", grad)
    require_like("grad", grad, param.new_empty(0, dtype=grad.dtype), param.shape)  # it may have any float dtype
    require_like("exp_avg", exp_avg, param, param.shape, or_fp32=True)
    require_like("exp_avg_sq", exp_avg_sq, param, param.shape, or_fp32=True)
    for name, value in ("step", step), ("lr", lr):
        if not isinstance(value, Tensor):
            require_from(name, value, LEAST[name])
            continue
        require_tensor(name, value, (*FLOATS, float64, int32, int64))
        if value.dim() != 0:
            raise ArgumentError(f"{name}: expected a number or a 0-d tensor, got shape {list(value.shape)}")
        if not value.is_cpu and value.device != param.device:
            raise ArgumentError(f"{name}: expected a tensor on {param.device} or on the CPU, got one on {value.device}")
    require_from("beta1", beta1, 0, below=1)
    require_from("beta2", beta2, 0, below=1)
    require_not_negative("eps", eps)
    require_not_negative("weight_decay", weight_decay)


def require_from(name: str, value: Any, least: int, below: float = 1e38) -> None:
    require_number(name, value)
    if not least <= value < below:  # true of NaN too
        raise ArgumentError(f"{name}: expected at least {least} and less than {below:g}, got {value}")


def read(name: str, value: float | Tensor) -> float | Tensor:
    """For the launch: `step` or `lr` as a checked number. A tensor on the chip stays there, or the host would wait."""
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.float()
    require_from(name, float(value), LEAST[name])
    return float(value)


def reference(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: float | Tensor,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> tuple[Tensor, Tensor, Tensor]:
    # EDIT: the reference. It writes nothing, and returns the new value of each argument in `changes`.
    step, lr = float(step), float(lr)
    m = beta1 * exp_avg + (1 - beta1) * grad
    v = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    update = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps)
    return param * (1 - lr * weight_decay) - lr * update, m, v


def moment_terms(c: Comparison) -> Tensor:
    given = c.arguments
    return given["beta1"] * given["exp_avg"].double().abs() + (1 - given["beta1"]) * given["grad"].double().abs()


def param_terms(c: Comparison) -> Tensor:
    """With these signs the reference adds up the magnitudes of its terms."""
    given: dict[str, Any] = {name: v.double() if isinstance(v, Tensor) else v for name, v in c.arguments.items()}
    signs = {"param": 1, "grad": -1, "exp_avg": -1}
    return reference(**given | {name: sign * given[name].abs() for name, sign in signs.items()})[0]


def example(shape: Shape, dtype: torch.dtype, state_dtype: torch.dtype = float32) -> dict[str, Any]:
    """`dtype` is the gradient's, and `state_dtype` that of the parameter and its moments."""
    state = {"param": torch.randn(shape), "exp_avg": torch.randn(shape) / 10, "exp_avg_sq": torch.rand(shape) / 100}
    return {name: value.to(state_dtype) for name, value in state.items()} | {
        "grad": torch.randn(shape).to(dtype),
        "step": 7,
    }


# EDIT: the cases. The quick ones make the default run. The check adds sliced, transposed and empty inputs.
IN_EMU: dict[str, Any] = {"quick": True, "compiled": False}
FRESH: dict[str, Any] = {"step": 1, "exp_avg": torch.zeros_like, "exp_avg_sq": torch.zeros_like}
CASES = [
    Case("awkward", (37, 1001), dtypes=(bfloat16, float16, float32), quick=True),
    Case("all_bf16", (5, 333), state_dtype=bfloat16, lr=0.1, dtypes=[bfloat16], quick=True),
    Case("first_step", (5, 33), **FRESH, **IN_EMU),
    Case("eps_matters", (5, 33), grad=lambda g: g * 1e-8, lr=0.1, weight_decay=0.5, **FRESH, **IN_EMU),
    Case("tensor_scalars", (2, 3, 7), step=lambda n: torch.tensor(n + 0.0), lr=torch.tensor(0.02), **IN_EMU),
    Case("late", (5, 33), step=100_000, lr=3e-4, beta1=0.8, beta2=0.95, weight_decay=0.1, **IN_EMU),
    Case("no_memory", (5, 33), beta1=0.0, beta2=0.0, weight_decay=0.0),
    Case("fp32_moments", (5, 333), param=lambda p: p.half(), lr=0.1, dtypes=[float16]),
    Case("not_finite", (5,), grad=[math.inf, -math.inf, math.nan, 0.0, 1.0]),
    Case("scalar", ()),
    Case("llama", (2048, 2048), dtypes=[bfloat16]),
]

OPERATOR = Operator(
    infer=infer,
    reference=reference,
    changes=("param", "exp_avg", "exp_avg_sq"),
    varying=("step", "lr"),
    bound=(cancelling(param_terms), cancelling(moment_terms), ulps(1, fp32=4)),
    example=example,
    cases=CASES,
    benchmarks=[Case("square", (4096, 4096), dtypes=[bfloat16])],
    flops=lambda param, **_: 13 * param.numel(),
)
