import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilebook.contract.dtypes import FLOATS, FP8
from tilebook.errors import UnsupportedError


@pytest.mark.parametrize("dtype", FP8)
def test_every_pair_of_fp8_values(cuda, dtype):
    values = torch.arange(256, device=cuda.device).byte()
    cuda.check("prelu", values[:, None].repeat(1, 256).view(dtype), values.view(dtype))


def test_e4m3_is_refused_on_a_gpu_without_it(cuda, monkeypatch):
    module = cuda.module("prelu")
    ampere = module.gpu(cuda.device)._replace(capability=(8, 0))
    monkeypatch.setattr(module, "gpu", lambda device: ampere)
    cuda.module("prelu", "forward").plan.cache_clear()
    x = cuda.randn(2, 2, dtype=torch.float8_e4m3fn)
    with pytest.raises(UnsupportedError, match=r"capability 8\.9"):
        cuda.run("prelu", x, x[0])


@pytest.mark.parametrize("shape", [(2, 32, 8, 8), (3, 5, 13, 11)])
def test_channels_last_is_read_in_place(cuda, launches, shape):
    x = cuda.randn(*shape, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    cuda.check("prelu", x, cuda.randn(shape[1], dtype=x.dtype))
    out, read = launches[0][1][:2]
    assert read.data_ptr() == x.data_ptr()
    assert out.is_contiguous(memory_format=torch.channels_last)


@settings(max_examples=15)
@given(shape=st.lists(st.integers(1, 9), min_size=1, max_size=4), dtype=st.sampled_from(FLOATS), data=st.data())
def test_any_layout(cuda, shape, dtype, data):
    x = cuda.randn(*shape, dtype=dtype).permute(data.draw(st.permutations(range(len(shape)))))
    x = x[..., :: data.draw(st.integers(1, 2))]
    channels = data.draw(st.sampled_from([1, x.shape[min(1, x.dim() - 1)]]))
    weight = cuda.randn(channels, dtype=data.draw(st.sampled_from([dtype, torch.float32])))
    cuda.check("prelu", x, weight)
    cuda.check_gradients("prelu", x, weight, only=data.draw(st.sampled_from([None, ["x"], ["weight"]])))


@pytest.mark.parametrize("plane", [2, 3, 7, 8, 9, 49])
def test_neighbours_that_share_a_division_cross_into_the_next_plane(cuda, plane):
    cuda.check("prelu", cuda.randn(5, 7, plane, dtype=torch.bfloat16), cuda.randn(7, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("shape", "channels"), [((9001, 3), 3), ((301, 37), 37), ((9, 5, 13, 11), 5), ((3, 2, 1536), 2), ((9001,), 1)]
)
def test_gradients_over_strips_of_several_rows(cuda, small_gpu, monkeypatch, shape, channels):
    small_gpu("prelu", "backward")
    monkeypatch.setattr(cuda.module("prelu", "backward"), "MANY_STRETCHES", 0)
    cuda.check_gradients("prelu", cuda.randn(*shape), cuda.randn(channels))


@pytest.mark.parametrize("pixels", [47, 48, 49, 63, 64, 65, 2047])
def test_a_short_last_row_is_summed_once(cuda, small_gpu, monkeypatch, pixels):
    small_gpu("prelu", "backward")
    monkeypatch.setattr(cuda.module("prelu", "backward"), "MANY_STRETCHES", 0)
    x, weight = -torch.ones(pixels, 37, device=cuda.device), torch.arange(37.0, device=cuda.device)
    grad_x, grad_weight = cuda.gradients("prelu", x, weight, upstream=torch.ones_like)
    assert grad_weight.tolist() == [-pixels] * 37
    assert torch.equal(grad_x, weight.expand_as(x))


@pytest.mark.parametrize(
    ("shape", "channels", "is_split"),
    [
        ((301, 37), 37, False),
        ((9, 5, 13, 11), 5, False),
        ((3, 4, 1536), 4, False),
        ((3, 5, 18, 18), 5, False),
        ((7, 5, 3, 2), 5, False),
        ((3, 13, 3004), 13, True),
        ((9001,), 1, True),
        ((3, 13, 3001), 13, True),
    ],
)
def test_gradients_channel_by_channel(cuda, launches, small_gpu, shape, channels, is_split):
    small_gpu("prelu", "backward")
    cuda.check_gradients("prelu", cuda.randn(*shape, dtype=torch.bfloat16), cuda.randn(channels))
    assert {name for name, _, _ in launches} == {"grouped_kernel", "channel_kernel", *["sum_kernel"] * is_split}


def test_few_channels_are_summed_in_two_steps(cuda, launches):
    cuda.check_gradients("prelu", cuda.randn(2**16 + 1, 2), cuda.randn(2), only=["weight"])
    assert [name for name, _, _ in launches[1:4]] == ["strip_kernel", "sum_kernel", "sum_kernel"]


@pytest.mark.parametrize("in_strips", [False, True])
def test_at_zero_and_nan_the_gradient_takes_the_weight(cuda, monkeypatch, in_strips):
    if in_strips:
        monkeypatch.setattr(cuda.module("prelu", "backward"), "MANY_STRETCHES", 0)
    x, weight = torch.tensor([[-2, 0, 3, math.nan]], device=cuda.device), torch.full((4,), 0.25, device=cuda.device)
    grad_x, grad_weight = cuda.gradients("prelu", x, weight, upstream=torch.ones_like)
    assert grad_x.tolist() == [[0.25, 0.25, 1, 0.25]]
    assert grad_weight.tolist() == pytest.approx([-2, 0, 0, math.nan], nan_ok=True)
