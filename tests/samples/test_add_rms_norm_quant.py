"""add_rms_norm_quant: known values, its properties, and what it refuses."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

import pypto

from tilebook import emu, ops
from tilebook.contract import catalog
from tilebook.errors import ArgumentError, DtypeError

SAMPLE = catalog.import_file(catalog.file_of(catalog.shipped("add_rms_norm_quant")))


def test_the_sum_is_rounded_before_the_norm():
    x, residual = torch.tensor([[256, 256, 256, -100], [1, 3, 0, 0.25]], dtype=torch.bfloat16)
    values, scale, total = ops.add_rms_norm_quant(x, residual, torch.ones_like(x))
    assert (values.tolist(), total.tolist()) == ([125, 127, 125, -49], [256, 260, 256, -100])
    assert scale.item() == pytest.approx(260 / total.double().square().mean().sqrt().item() / 127)


@pytest.mark.parametrize("peak", [1.0, 3.0, 5.0, 7.0, 11.0, 0.8125])
def test_half_the_peak_is_a_tie_that_goes_to_even(peak):
    x = torch.tensor([peak, peak / 2, -peak / 2])
    assert ops.add_rms_norm_quant(x, torch.zeros(3), torch.ones(3))[0].tolist() == [127, 64, -64]


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def cast_kernel(x: pypto.Tensor([pypto.STATIC, pypto.STATIC]), out: pypto.Tensor([pypto.STATIC, pypto.STATIC])):
    pypto.set_vec_tile_shapes(1, 32)
    out[:] = SAMPLE.to_int8(x)


def test_the_cast_rounds_once_and_saturates():
    x = torch.tensor([[127.6, -128.7, 300, 0.5, 1.5, -2.5, 100.51, 1e9]])
    with emu.host_kernels():
        cast_kernel(x, out := torch.empty_like(x, dtype=torch.int8))
    assert out.tolist() == [[127, -128, 127, 0, 2, -2, 101, 127]]


@settings(max_examples=15)
@given(st.integers(1, 30), st.integers(1, 300), st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
def test_each_row_reaches_127_and_comes_back_within_half_a_step(rows, width, dtype):
    x, residual, weight = *torch.randn(2, rows, width).to(dtype), (torch.rand(width) + 0.5).to(dtype)
    values, scale, total = ops.add_rms_norm_quant(x, residual, weight)
    normed = torch.nn.functional.rms_norm(total.double(), [width], weight.double(), 1e-6)
    assert torch.equal(total, x + residual) and (values.abs().amax(-1) == 127 * total.any(-1)).all()
    assert ((values * scale[:, None] - normed).abs() <= 0.5001 * scale[:, None]).all()


def test_the_residual_streams_gradient_passes_through():
    x, grad = torch.randn(3, 8, requires_grad=True), torch.randn(3, 8)
    with pytest.warns(UserWarning, match="reference"):
        ops.add_rms_norm_quant(x, torch.randn(3, 8), torch.ones(8))[2].backward(grad)
    assert torch.equal(x.grad, grad)


@pytest.mark.filterwarnings("ignore:.*no backward kernel")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_scales_gradient_goes_to_the_peak_of_the_rounded_sum(dtype):
    """In some rows the unrounded sum peaks in another column, whose weight would get the whole row's gradient."""
    x, residual, weight = (each.to(dtype) for each in (*torch.randn(2, 128, 4095), torch.rand(4095) / 64 + 1))
    x[:, :9], upstream = 8, torch.randn(128)
    residual[:, :9] /= 64
    ops.add_rms_norm_quant(x, residual, weight.requires_grad_())[1].backward(upstream)

    total, exact = (x + residual).double(), weight.detach().double().requires_grad_()
    ((total * exact).abs().amax(-1) / (total.square().mean(-1) + 1e-6).sqrt() / 127).backward(upstream.double())
    torch.testing.assert_close(weight.grad.double(), exact.grad, rtol=torch.finfo(dtype).eps, atol=1e-7)


@settings(max_examples=15)
@given(st.integers(-149, 120), st.sampled_from([0, 1e-12, 1e-6]), st.sampled_from([2.0**-20, 1, 2.0**30]))
@example(-133, 1e-6, 1)
@example(-149, 1e-6, 2.0**-20)
@example(120, 0, 2.0**30)
def test_the_values_are_the_same_at_any_magnitude(power, eps, weight):
    x = torch.tensor([-40.0, 10, 1, 0, 30]).double() * 2.0**power
    values, scale, _ = ops.add_rms_norm_quant(x.float(), torch.zeros(5), torch.full([5], float(weight)), eps)
    assert values.tolist() == [-127, 32, 3, 0, 95]
    wanted = x.abs().max() * weight / (x.square().mean() + eps).sqrt() / 127
    assert scale.item() == pytest.approx(wanted.item(), rel=1e-5, abs=2.0**-149)


@pytest.mark.parametrize(
    ("x", "residual", "error", "message"),
    [
        (torch.ones(2, 4), torch.ones(4), ArgumentError, r"residual: expected shape \[2, 4\]"),
        (torch.ones(2, 4), torch.ones(2, 4).half(), DtypeError, "residual"),
        (torch.ones(2, 5), torch.ones(2, 5), ArgumentError, r"weight: expected shape \[5\]"),
        (torch.ones(2, 0), torch.ones(2, 0), ArgumentError, "a width of 1 or more"),
    ],
)
def test_what_it_refuses(x, residual, error, message):
    with pytest.raises(error, match=message):
        ops.add_rms_norm_quant(x, residual, torch.ones(4))
