"""An argument is taken or refused alike, whichever way the call comes."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from tilebook import ops
from tilebook.errors import ArgumentError, UnsupportedError

pytestmark = pytest.mark.usefixtures("cpu")
X = torch.randn(1, 2, 1, 4)


def compiled(name):
    torch.compiler.reset()
    return torch.compile(lambda *arguments: getattr(ops, name)(*arguments), backend="eager")


PATHS = {
    "plain": lambda name: getattr(ops, name),
    "gradients": lambda name: lambda x, *rest: getattr(ops, name)(x.clone().requires_grad_(), *rest),
    "torch.ops": lambda name: getattr(torch.ops.tilebook, name),
    "overload": lambda name: getattr(torch.ops.tilebook, name).default,
    "compiled": compiled,
}
each_path = pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)


@each_path
@pytest.mark.parametrize(
    ("name", "arguments", "culprit"),
    [
        ("attention", (X, X, X, 0.125), "causal"),
        ("attention", (X, X, X, None), "causal"),
        ("attention", (X, X, X, False, torch.tensor(0.5)), "scale"),
        ("softmax", (X, True), "dim"),
        ("moe_gate", (X, np.float32(1.5)), "k"),
        ("moe_gate", (X, 2, 2), "renormalize"),
        ("gelu", (X, "erf"), "approximate"),
        ("rms_norm", (X, X[0, 0, 0], -1.0), "eps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_refused(path, name, arguments, culprit):
    with pytest.raises(RuntimeError if path is compiled else ArgumentError, match=f"{culprit}: expected"):
        path(name)(*arguments)


@each_path
def test_numpys_numbers_are_taken(path):
    assert torch.equal(path("softmax")(X, np.int64(1)), ops.softmax(X, 1))
    assert torch.equal(path("attention")(X, X, X, np.True_, np.float32(0.5)), ops.attention(X, X, X, True, 0.5))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_still_finds_the_op():
    def function(x):
        return torch.ops.tilebook.softmax(x, 1)

    assert torch.equal(torch.jit.script(function)(X), ops.softmax(X, 1))


def test_a_factory_takes_them_too():
    assert torch.ops.tilebook.linspace(np.int64(1), np.float32(2), 3).tolist() == [1, 1.5, 2]


@pytest.mark.parametrize("path", ["torch.ops", "compiled"])
def test_caches_that_overlap_are_refused(path):
    memory, new = torch.zeros(3, 1, 1, 1), torch.ones(1, 1, 1)
    with pytest.raises(ArgumentError, match="share memory"):
        PATHS[path]("write_kv_cache")(new, new, memory[:2], memory[1:], torch.zeros(1, dtype=torch.int32))
    assert not memory.any()


def test_torch_ops_drops_no_gradient():
    new, caches = torch.ones(1, 1, 1, requires_grad=True), torch.zeros(2, 1, 1, 1, 1)
    with pytest.raises(UnsupportedError, match="has no gradient"):
        torch.ops.tilebook.write_kv_cache(new, new, *caches, torch.zeros(1, dtype=torch.int32))
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="forward-mode"):
        torch.ops.tilebook.silu(forward_ad.make_dual(X, X))
