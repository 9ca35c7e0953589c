"""linear and quant_linear: known values, any size and layout, their gradients, and what they refuse."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import bfloat16, float16, float32, int8

pytest.importorskip("pypto")

from tilebook import ops
from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.contract.dtypes import FLOATS
from tilebook.contract.operator import Case
from tilebook.errors import ArgumentError, DtypeError, UnsupportedError
from tilebook.runtime.estimate import copied_bytes
from tilebook.runtime.sim import kernel_calls
from tilebook.tiling import chip

LINEAR, QUANT = catalog.shipped("linear", "linear"), catalog.shipped("linear", "quant_linear")
LAYOUTS = {"rows": lambda m: m, "columns": lambda m: m.t().contiguous().t(), "gaps": lambda m: m.repeat(1, 2)[:, ::2]}


def check(operator, case, dtype, mode="emu", **options):
    row = runner.check(operator, case, dtype, mode, torch.device("cpu"), **options)
    assert (row["problem"], row["notes"]) == (None, [])


def meta(*shape, dtype=bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@given(
    st.sampled_from([LINEAR, QUANT]),
    st.tuples(st.integers(0, 300), st.sampled_from([0, 1, 17, 64, 131]), st.sampled_from([0, 1, 40, 257])),
    st.sampled_from(FLOATS),
    st.booleans(),
    *[st.sampled_from(list(LAYOUTS))] * 2,
)
def test_any_size_and_layout(operator, shape, dtype, biased, x, weight):
    check(operator, Case("drawn", shape, biased=biased, x=LAYOUTS[x], weight=LAYOUTS[weight]), dtype)


@pytest.mark.parametrize("operator", [LINEAR, QUANT], ids=lambda operator: operator.name)
def test_a_transposed_weight_compiles(operator):
    check(operator, Case("gpt2", (37, 50, 70), biased=True, weight=LAYOUTS["columns"]), float32, "sim", gradients=False)


def test_a_depth_that_is_too_long_once_padded_is_carried_between_launches():
    check(LINEAR, Case("deep", (2, 65_535, 3)), float16, "sim", gradients=False)


def test_the_deepest_int8_sum_compiles():
    check(QUANT, Case("deep", (2, 65_504, 3)), float16, "sim", gradients=False)


def test_fp32_keeps_all_its_bits():
    assert ops.linear(torch.full((16, 16), 1 + 2**-12), torch.ones(16, 16)).unique().tolist() == [16.00390625]


def test_the_bias_is_added_before_rounding():
    x, weight, bias = (torch.tensor(values, dtype=bfloat16) for values in ([256, 1], [[1, 1]], [-256]))
    assert ops.linear(x, weight, bias).tolist() == [1]


def test_int8_sums_are_exact_past_fp32():
    x = torch.tensor([[127] * 2000 + [1] + [-127] * 2000], dtype=int8)
    weight = torch.tensor([[127] * 2000 + [3] + [127] * 2000], dtype=int8)
    y = ops.quant_linear(x, weight, torch.tensor([0.5]), torch.tensor([4.0]), torch.tensor([0.25]), float32)
    assert y.tolist() == [[6.25]]


def test_a_weights_gradient_is_summed_in_fp32_across_launches():
    x, weight = torch.ones(20_480, 1, dtype=bfloat16), torch.ones(1, 1, dtype=bfloat16, requires_grad=True)
    x[0], x[8192 : 2 * 8192], x[2 * 8192 :] = 4, -1, 0  # the first launch's sum, 8,195, is no bf16
    ops.linear(x, weight).sum().backward()
    assert weight.grad.tolist() == [[3]]


def test_only_the_gradients_that_are_needed_are_launched():
    backward = gradients_of(LINEAR)
    _, *arguments = backward.arguments(Case("all", (5, 16, 32), biased=True), float32)
    assert [len(kernel_calls(backward, (needed, *arguments))) for needed in (0b001, 0b110, 0b111)] == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*reference")
def test_quant_linear_has_gradients_for_its_scales_and_bias():
    x, weight = torch.tensor([[1, 2]], dtype=int8), torch.tensor([[3, 4]], dtype=int8)
    leaves = [torch.tensor([value], requires_grad=True) for value in (0.5, 2.0, 1.0)]
    ops.quant_linear(x, weight, *leaves, out_dtype=float32).sum().backward()
    assert [leaf.grad.item() for leaf in leaves] == [22, 5.5, 1]


@pytest.mark.parametrize("x", ["rows", "columns"])
@pytest.mark.parametrize("weight", ["rows", "columns"])
def test_dense_matrices_are_read_in_place(x, weight):
    case = Case("dense", (40, 50, 60), x=LAYOUTS[x], weight=LAYOUTS[weight])
    for operator in LINEAR, gradients_of(LINEAR):
        assert copied_bytes(operator, operator.arguments(case, bfloat16)) == 0


def test_tensors_past_the_chips_limit_are_split(monkeypatch):
    monkeypatch.setattr(chip, "MAX_ELEMENTS", 1000)
    check(LINEAR, Case("split", (99, 21, 37), biased=True), float32, gradients=False)
    check(LINEAR, Case("split", (99, 21, 37), weight=LAYOUTS["columns"]), float32, gradients=False)
    check(QUANT, Case("split", (99, 21, 37), biased=True), float32)


X8, W8, SCALES = meta(2, 4, dtype=int8), meta(3, 4, dtype=int8), (meta(2, dtype=float32), meta(3, dtype=float32))
DEEP8 = meta(2, 65_505, dtype=int8), meta(3, 65_505, dtype=int8)


@pytest.mark.parametrize(
    ("operator", "arguments", "error", "message"),
    [
        (LINEAR, (meta(), meta(3, 4)), ArgumentError, "x: expected shape"),
        (LINEAR, (meta(2, 4), meta(4, 3)), ArgumentError, r"weight: expected shape \[outputs, 4\], got \[4, 3\]"),
        (LINEAR, (meta(2, 4), meta(3, 4, dtype=float16)), DtypeError, "weight: expected the input's dtype"),
        (LINEAR, (meta(2, 4), meta(3, 4), meta(4)), ArgumentError, r"bias: expected shape \[3\]"),
        (LINEAR, (X8, W8), DtypeError, "x: expected a dtype"),
        (LINEAR, (meta(2, 2**15), meta(2**16, 2**15)), UnsupportedError, "Split the layer"),
        (QUANT, (meta(2, 4), W8, *SCALES), DtypeError, "x: expected a dtype among int8"),
        (QUANT, (X8, W8, *SCALES[::-1]), ArgumentError, r"x_scale: expected shape \[2\]"),
        (QUANT, (X8, W8, SCALES[0], meta(3)), DtypeError, "weight_scale: expected a dtype among fp32"),
        (QUANT, (X8, W8, torch.ones(2), SCALES[1]), ArgumentError, "x_scale: expected the input's device"),
        (QUANT, (X8, W8, *SCALES, None, int8), DtypeError, "out_dtype"),
        (QUANT, (*DEEP8, *SCALES), UnsupportedError, "up to 65,504 inputs"),
    ],
)
def test_bad_arguments_are_named(operator, arguments, error, message):
    with pytest.raises(error, match=message):
        kernel_calls(operator, operator.bind(*arguments))
