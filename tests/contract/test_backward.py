"""A declared backward, through the check and through autograd."""

import pytest
import torch
from torch.autograd import grad

from scaled_sample import write_scaled
from tilebook import ops
from tilebook.check import runner, selection
from tilebook.contract import catalog
from tilebook.pytorch.gradients import SlowGradientWarning

pytestmark = pytest.mark.usefixtures("cpu")
CPU = torch.device("cpu")


def check(folder):
    return runner.check(*selection.checks(catalog.operators(folder), "emu")[0], "emu", CPU)


def tensors():
    return [torch.randn(8, 32, requires_grad=True) for _ in range(2)]


def test_each_gradient_gets_a_row(tmp_path):
    row = check(write_scaled(tmp_path / "scaled"))
    assert (row["problem"], [output["name"] for output in row["outputs"]]) == (None, ["out", "grad_x", "grad_w"])


def test_a_wrong_backward_kernel_fails(tmp_path):
    assert check(write_scaled(tmp_path / "scaled", slope="x * w"))["problem"].startswith("grad_x: ")


@pytest.mark.parametrize(("factor", "passes"), [(2, True), (-7, False)])
def test_a_backward_formula_is_checked(factor, passes, tmp_path):
    formula = f"lambda g, y, x, w, power: ({factor} * g * x * w, g * x * x, None)"
    assert check(write_scaled(tmp_path / "scaled", backward=formula))["passed"] is passes


def test_the_backward_alone_is_an_operator(tmp_path):
    chosen = selection.backward(selection.checks(catalog.operators(write_scaled(tmp_path / "scaled")), "emu")[0])
    row = runner.check(*chosen, "emu", CPU)
    assert (row["op"], row["problem"]) == ("scaled_backward", None)


def test_autograd_launches_the_kernels_once_each(tmp_path):
    function, (x, w) = ops.load(write_scaled(tmp_path / "trained")), tensors()
    with ops.track() as calls:
        got = grad(function(x, w).sum(), (x, w))
    assert [call.operator for call in calls] == ["trained", "trained_backward"]
    torch.testing.assert_close(got, (2 * x * w, x * x))
    torch.testing.assert_close(grad(function(x.detach(), w).sum(), w), (x * x,))
    torch.testing.assert_close(grad(function.op(x, w).sum(), w), (x * x,))
    (slope,) = grad(function(x, w).sum(), x, create_graph=True)
    torch.testing.assert_close(grad(slope.sum(), x), (2 * w,))
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    with ops.track() as calls:
        torch.testing.assert_close(grad(compiled(x, w).sum(), (x, w)), got)
    assert [call.operator for call in calls] == ["trained", "trained_backward"]


def test_going_through_the_reference_warns_once(tmp_path, recwarn):
    function, (x, w) = ops.load(write_scaled(tmp_path / "slow", backward=None)), tensors()
    for _ in range(2):
        torch.testing.assert_close(grad(function(x, w).sum(), w), (x * x,))
    assert [w.category for w in recwarn if "slow" in str(w.message)] == [SlowGradientWarning]
