"""ffn's gradients in every form, and the forms that the default run leaves to emu, through PyPTO's compiler."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import bfloat16, float16, float32

pytest.importorskip("pypto")

from tilebook import ops
from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.contract.operator import Case
from tilebook.runtime.estimate import copied_bytes
from tilebook.runtime.sim import kernel_calls
from tilebook.tiling import chip

FFN = catalog.shipped("ffn")
BACKWARD = gradients_of(FFN)
CASES = {case.name: case for case in FFN.cases}


def check(case, dtype, mode):
    row = runner.check(FFN, case, dtype, mode, torch.device("cpu"))
    assert (row["problem"], row["notes"]) == (None, [])


@settings(max_examples=12)
@given(
    st.tuples(st.integers(8, 200), st.sampled_from([24, 64, 70]), st.sampled_from([9, 64, 150])),
    st.sampled_from([float32, float16, bfloat16]),
    st.fixed_dictionaries(dict.fromkeys(("gated", "bias", "norm"), st.booleans())),
    st.sampled_from(["gelu", "gelu_tanh", "silu"]),
    st.sampled_from(["none", "input", "normed_input"]),
)
def test_any_form(shape, dtype, parts, act_mode, residual_is):
    check(Case("drawn", shape, act_mode=act_mode, residual_is=residual_is, alpha=0.7, beta=-1.5, **parts), dtype, "emu")


def test_a_form_with_every_part_compiles():
    form = {"act_mode": "gelu", "residual_is": "input", "alpha": 0.5}
    check(Case("all", (21, 40, 40), bias=True, norm=True, **form), float16, "sim")


@pytest.mark.parametrize(
    ("act_mode", "slopes"),
    [
        ("relu", [0, 0, 0, 1, 1]),
        ("silu", [0, -0.0907842, 0.5, 1.0907842, 1]),
        ("gelu", [0, -0.0852318, 0.5, 1.0852318, 1]),
        ("gelu_tanh", [0, -0.0860993, 0.5, 1.0860993, 1]),
    ],
)
def test_slopes_at_zero_and_far_out(act_mode, slopes):
    x, one = torch.tensor([-1e20, -2, 0, 2, 1e20], requires_grad=True), torch.ones(1, 1)
    ops.ffn(x[:, None], one, None, one, None, act_mode=act_mode).sum().backward()
    assert x.grad.tolist() == pytest.approx(slopes, abs=1e-6)


def test_downs_gradient_is_finite_where_only_the_gated_product_overflows():
    x, one = torch.full((1, 1), 300.0, dtype=float16), torch.ones(1, 1, dtype=float16)
    down = (one / 64).requires_grad_()
    ops.ffn(x, one, None, down, None, one, act_mode="silu").backward(one / 8)
    assert down.grad.item() == pytest.approx(90_000 / 8, abs=8)


def test_frozen_weights_cost_no_launch():
    _, *arguments = BACKWARD.arguments(CASES["everything"], float32)
    assert [len(kernel_calls(BACKWARD, (needed, *arguments))) for needed in (0b1, 0b111111111)] == [1, 9]


@pytest.mark.parametrize("name", ["gated_silu", "transposed_weights"])
def test_dense_weights_are_read_in_place(name):
    for operator in FFN, BACKWARD:
        assert copied_bytes(operator, operator.arguments(CASES[name], bfloat16)) == 0


def test_the_pieces_of_a_split_input_are_right(monkeypatch):
    monkeypatch.setattr(chip, "MAX_ELEMENTS", 8192 * 16)
    check(Case("split", (8300, 8, 16)), float32, "emu")
