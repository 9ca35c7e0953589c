"""rms_norm's plain kernels and its fast paths, on values at the ends of fp32."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilebook.check.verify import verify
from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.runtime import call

pytestmark = pytest.mark.usefixtures("cpu")
FAST = catalog.shipped("rms_norm")
both = pytest.mark.parametrize("operator", [catalog.plain(FAST), FAST], ids=["plain", "fast"])


@both
@pytest.mark.parametrize("repeats", [1, 5000])
@pytest.mark.parametrize(("scale", "eps"), [(1e19, 1e-6), (8e37, 1e-6), (1e-25, 0.0)])
def test_squares_that_leave_fp32(operator, scale, eps, repeats):
    x = torch.tensor([[3 * scale, -4 * scale, 0, scale], [3, -4, 0, 1]]).repeat(1, repeats)
    got = call.call(operator, (x, torch.ones_like(x[0]), eps), "emu")
    assert got[:, :4].tolist() == [pytest.approx([1.1767, -1.56893, 0, 0.392232], rel=1e-5)] * 2


@both
@pytest.mark.parametrize("width", [8, 20_000])
def test_a_row_with_an_inf_or_a_nan_is_as_in_pytorch(operator, width):
    x = torch.randn(3, width)
    x[0, 1], x[1, 2] = math.inf, math.nan
    assert verify(operator, (x, torch.randn(width), 1e-6), "emu").problem is None


@both
@pytest.mark.parametrize("width", [64, 4096])
def test_one_inf_upstream_spoils_one_weights_gradient(operator, width):
    x, upstream = torch.randn(5, width), torch.randn(5, width)
    upstream[2, 7] = math.inf
    _, grad_weight = call.call(gradients_of(operator), (0b11, upstream, x, torch.ones(width), 1e-6), "emu")
    assert (~grad_weight.isfinite()).nonzero().tolist() == [[7]]


@both
@settings(max_examples=8)
@given(rows=st.integers(1, 700), width=st.sampled_from([1, 7, 130, 1500]), power=st.integers(-3, 30))
def test_any_rows_of_any_size(operator, rows, width, power):
    arguments, backward = (torch.randn(rows, width) * 10.0**power, torch.randn(width), 1e-6), gradients_of(operator)
    assert verify(operator, arguments, "emu").problem is None
    if width > 1:  # else the gradient of x is all cancellation
        assert verify(backward, backward.after(arguments, arguments[:1]), "emu").problem is None
