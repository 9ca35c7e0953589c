"""An argument that is written in place is judged by its change, and its write is never lost."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

from cache_sample import write_cache
from tilebook import ops
from tilebook.check.verify import verify
from tilebook.errors import SetupError
from tilebook.spec import Operator, cancelling, last_place, like_pytorch, ulps

each_bound = pytest.mark.parametrize(
    "bound", [last_place, cancelling(), cancelling(lambda c: c.before.abs() + 1e-3), ulps(1, fp32=4)]
)


def infer(param: Tensor, grad: Tensor) -> None:
    pass


def verdict(reference, kernel, param, bound, grad=None):
    grad = torch.rand(param.shape).to(param.dtype) if grad is None else grad
    operator = Operator(infer=infer, reference=reference, bound=bound, changes=["param"], example=dict, cases=[])
    return verify(operator, (param, grad), run=lambda _: param.copy_(kernel(param, grad)))


def decayed(rate):
    return lambda param, grad: param * (1 - rate) - 1e-3 * grad


@each_bound
@given(st.floats(2e-6, 1e-5), st.integers(-1, 4))
def test_a_missing_decay_fails_and_the_right_kernel_passes(bound, rate, exponent):
    param = (1 + torch.rand(5, 33)) * 10.0**exponent
    assert verdict(decayed(rate), decayed(rate), param, bound).passed
    assert not verdict(decayed(rate), decayed(0), param, bound).passed


@pytest.mark.parametrize("bound", [last_place, cancelling()])
def test_a_value_that_is_replaced_keeps_its_whole_allowance(bound):
    softmax = lambda param, grad: param.softmax(-1)  # noqa: E731
    assert verdict(softmax, lambda *given: softmax(*given) * (1 + 1e-5), torch.rand(99, 8) / 2, bound).passed


@each_bound
def test_a_16_bit_update_of_one_ulp_cannot_be_left_out(bound):
    param, shrunk = (1 + torch.rand(64)).bfloat16(), lambda param, grad: param.double() * 0.997
    assert verdict(shrunk, shrunk, param.clone(), bound).passed
    assert "the change is lost" in verdict(shrunk, lambda param, grad: param, param, bound).problem


def test_pytorchs_error_is_not_that_of_a_16_bit_operand():
    moment = lambda param, grad: 0.9 * param + 0.1 * grad  # noqa: E731
    param, grad = torch.randn(99), torch.randn(99).bfloat16()
    found = verdict(moment, moment, param, like_pytorch, grad)
    assert found.figures["torch_error"] < 1e-6 < found.figures["max_error"] and not found.passed


def test_a_failure_that_pytorch_shares_names_a_way_out():
    def centred(param, grad):
        return param + 1000 - 1000

    assert "the bound like_pytorch, which it passes" in verdict(centred, centred, torch.randn(99), cancelling()).problem
    assert "steadier form" in verdict(centred, centred, torch.randn(99) / 1e6, like_pytorch).problem
    assert "PyTorch" not in verdict(centred, lambda param, grad: param + 1, torch.randn(99), cancelling()).problem


def test_a_write_to_a_copy_says_so():
    assert "copy that back" in verdict(decayed(0.5), lambda param, grad: param, torch.randn(4, 6).T, last_place).problem


CARELESS = {
    "no copy back": "pass",
    "a change before the copy": "cache.mul_(1)",
    "a value is read": "cache.sum().item()",
}


@pytest.mark.parametrize("instead", CARELESS.values(), ids=CARELESS)
@pytest.mark.parametrize("around", [torch.no_grad, torch.inference_mode])
def test_under_ops_the_write_arrives_all_the_same(cpu, tmp_path, instead, around):
    file = write_cache(tmp_path / "lost") / "lost.py"
    file.write_text(file.read_text().replace("cache.copy_(dense)", instead))
    with around():
        x, memory = torch.randn(8, 16), torch.zeros(8, 32)
        ops.load(file.parent)(x, memory[:, ::2])
    assert torch.equal(memory[:, ::2], 2 * x) and memory.count_nonzero() == x.numel()


def test_so_does_that_of_a_kernel_map(cpu):
    tensors = [torch.zeros(3, 2).T for _ in range(4)]
    ops.Plan(ops.adamw, *tensors, 1, kernel_map={"cpu": lambda param, *_: param.contiguous().fill_(7)})(*tensors)
    assert tensors[0].unique().tolist() == [7]


def test_a_varying_argument_must_take_a_tensor(cpu, own_sample):
    with pytest.raises(SetupError, match="`varying` names 'x', so annotate"):
        ops.load(own_sample("fixed", fields="varying=['x']"))
