"""AdamW beside torch.optim.AdamW, in any layout, and with no compile for a new step or rate."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from tilebook import ops
from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.errors import ArgumentError
from tilebook.runtime.estimate import copied_bytes
from tilebook.spec import Case
from tilebook.tiling import chip

pytestmark = pytest.mark.usefixtures("cpu")
ADAMW = catalog.shipped("adamw")


def fresh(param):
    return param.detach().clone(), torch.zeros_like(param), torch.zeros_like(param)


@pytest.mark.parametrize("way", ["numbers", "tensors", "compiled"])
def test_it_follows_pytorch_for_100_steps_with_one_kernel(way):
    torch.compiler.reset()
    graphs = CompileCounterWithBackend("aot_eager")
    adamw = torch.compile(lambda *a: ops.adamw(*a), backend=graphs, fullgraph=True) if way == "compiled" else ops.adamw
    theirs = torch.nn.Parameter(torch.randn(7, 33))
    optimizer, (param, m, v) = torch.optim.AdamW([theirs]), fresh(theirs)
    with ops.track() as calls:
        for step in range(1, 101):
            theirs.grad = torch.randn(7, 33) * 10.0 ** (step % 3 - 2)
            optimizer.param_groups[0]["lr"] = lr = 0.01 * (1.1 + math.cos(step / 32))
            optimizer.step()
            adamw(param, theirs.grad, m, v, *map(torch.tensor if way == "tensors" else lambda x: x, (step, lr)))
    state = optimizer.state[theirs]
    for got, wanted in (param, theirs.detach()), (m, state["exp_avg"]), (v, state["exp_avg_sq"]):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-6 * float(wanted.abs().max()))
    assert [call.compiles for call in calls] == [1] + [0] * 99
    assert graphs.frame_count == (2 if way == "compiled" else 0)  # the second has the two as symbols


def test_the_decay_comes_first_and_eps_after_the_bias_correction():
    param, m, v = fresh(torch.ones(1))
    ops.adamw(param, torch.tensor([1e-8]), m, v, 1, lr=0.1, eps=1e-8, weight_decay=0.5)
    assert param.item() == pytest.approx(0.9, rel=2e-7)


@settings(max_examples=20)
@given(
    st.integers(1, 10**6),
    st.floats(0, 1),
    st.tuples(*[st.sampled_from([0.0, 0.5, 0.9, 0.999, 0.99999])] * 2),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_any_settings_meet_the_bound(step, lr, betas, dtype):
    case = Case("any", (3, 50), step=step, lr=lr, beta1=betas[0], beta2=betas[1], state_dtype=dtype)
    assert runner.check(ADAMW, case, torch.float16, "emu", torch.device("cpu"))["problem"] is None


@pytest.mark.parametrize(("beta", "step"), [(0.999, 1), (0.999, 700), (0.0, 3)])
def test_a_step_on_the_chip_is_corrected_as_well_as_one_on_the_host(beta, step):
    correction = catalog.entry_function(ADAMW).__globals__["correction"]
    assert correction(beta, torch.tensor(float(step))).item() == pytest.approx(1 - beta**step, rel=2e-7)


def test_scalars_on_the_chip_are_never_read():
    from tilebook.runtime.sim import kernel_calls

    tensors = [torch.empty(shape, device="meta") for shape in [(4, 8)] * 4 + [()] * 2]  # reading one raises
    assert len(kernel_calls(ADAMW, ADAMW.bind(*tensors))) == 1


def test_dense_tensors_in_any_one_order_are_not_copied():
    tensors = [torch.rand(8, 16, 9, 9).contiguous(memory_format=torch.channels_last) for _ in range(4)]
    assert copied_bytes(ADAMW, ADAMW.bind(*tensors, 1)) < 200
    with ops.track() as calls:
        ops.adamw(*tensors, torch.tensor(1))
    assert calls[0].workspace_bytes < 200


def test_the_pieces_of_a_split_tensor_are_right(monkeypatch):
    monkeypatch.setattr(chip, "MAX_ELEMENTS", 1000)
    assert runner.check(ADAMW, Case("split", (9, 11, 37)), torch.float32, "emu", torch.device("cpu"))["problem"] is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("step", value) for value in (0, math.nan, torch.tensor(0), torch.ones(1))],
        *[("lr", value) for value in (-1.0, math.inf, torch.tensor(-1.0), torch.ones((), device="meta"), "0.1")],
        *[("beta1", 1.0), ("beta2", -0.1), ("weight_decay", -1.0)],
        *[("grad", torch.ones(3)), ("grad", torch.ones(4).int()), ("exp_avg", torch.ones(4).half())],
    ],
)
def test_a_bad_argument_changes_nothing(name, value):
    tensors = {name: torch.ones(4) for name in ADAMW.parameters[:4]}
    with pytest.raises(ArgumentError, match=f"{name}: expected"):
        ops.adamw(**tensors | {"step": 1, name: value})
    assert all(tensor.tolist() == [1] * 4 for tensor in tensors.values())
