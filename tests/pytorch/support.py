"""One small call of each operator, with the same thing in plain PyTorch."""

import importlib.util
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tilebook import ops

ROOT = Path(__file__).resolve().parents[2]


def block(x, up, up_bias, down, down_bias, gate, gate_bias, norm_weight, norm_bias):
    n = F.layer_norm(x, x.shape[-1:], norm_weight, norm_bias)
    return 0.5 * F.linear(F.silu(F.linear(n, up, up_bias)) * F.linear(n, gate, gate_bias), down, down_bias) + 2 * x


class Example:
    """`shapes` are the tensors' shapes, with None for the number of rows."""

    def __init__(self, function, shapes, pytorch, *options, **keywords):
        self.function, self.shapes, self.pytorch = function, shapes, pytorch
        self.options, self.keywords = options, keywords

    def tensors(self, device, dtype=torch.float32, rows=5, requires_grad=False):
        shapes = [[rows if size is None else size for size in shape] for shape in self.shapes]
        return [torch.randn(shape).to(device, dtype).requires_grad_(requires_grad) for shape in shapes]

    def ours(self, *tensors):
        return self.function(*tensors, *self.options, **self.keywords)


X = (None, 3, 8)
EXAMPLES = {
    "silu": Example(ops.silu, [X], F.silu),
    "gelu": Example(ops.gelu, [X], F.gelu),
    "gelu_tanh": Example(ops.gelu, [X], lambda x: F.gelu(x, approximate="tanh"), approximate="tanh"),
    "swiglu": Example(ops.swiglu, [X, X], lambda gate, up: F.silu(gate) * up),
    "geglu": Example(ops.geglu, [X, X], lambda gate, up: F.gelu(gate, approximate="tanh") * up, "tanh"),
    "softmax": Example(ops.softmax, [X], lambda x: x.softmax(1), dim=1),
    "prelu": Example(ops.prelu, [X, (3,)], F.prelu),
    "ffn": Example(
        ops.ffn,
        [X, (12, 8), (12,), (8, 12), (8,), (12, 8), (12,), (8,), (8,)],
        block,
        act_mode="silu",
        residual_is="input",
        alpha=0.5,
        beta=2,
    ),
}
each_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)


def assert_near(got, wanted, share=2e-5):
    """Within `share` of the largest value, with the same shape, dtype and device."""
    torch.testing.assert_close(got, wanted, rtol=0, atol=share * float(wanted.detach().abs().max()))


def import_example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
