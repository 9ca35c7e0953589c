"""The names that copies of the first release's samples import. New code keeps its formulas in its own sample."""

from tilebook.contract import catalog
from tilebook.cuda.arithmetic import LOG2_E, exp, reciprocal
from tilebook.cuda.toolchain import tl, triton

__all__ = ["LOG2_E", "activate", "exp", "gelu", "gelu_bf16", "gelu_tanh", "reciprocal", "relu", "silu", "times_sigmoid"]

_sample = catalog.import_file(catalog.shipped_folder() / "activation" / "formulas_cuda.py")
times_sigmoid, silu, gelu_tanh = _sample.times_sigmoid, _sample.silu, _sample.gelu_tanh
gelu, gelu_bf16, _activate = _sample.gelu, _sample.gelu_bf16, _sample.activate


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return relu(x) if NAME == "relu" else _activate(x, NAME)
