import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilebook.contract.dtypes import FLOATS


@pytest.mark.parametrize("padding", [0, 40_000])
@pytest.mark.parametrize(("scale", "eps"), [(1e19, 1e-6), (8e37, 1e-6), (1e-25, 0.0)])
def test_squares_that_leave_fp32(cuda, scale, eps, padding):
    x = torch.tensor([[3 * scale, -4 * scale, 0, scale], [3, -4, 0, 1]], device=cuda.device).repeat(1, 1 + padding // 4)
    got = cuda.run("rms_norm", x, torch.ones_like(x[0]), eps)
    assert got[:, :4].tolist() == [pytest.approx([1.1767, -1.56893, 0, 0.392232], rel=1e-5)] * 2


def test_gradients_where_the_squares_overflow(cuda):
    cuda.check_gradients("rms_norm", cuda.randn(3, 40, scale=1e19), cuda.randn(40))


def test_an_fp32_weight_with_a_bf16_input(cuda):
    x, weight = torch.tensor([1, 2, 3, 4], dtype=torch.bfloat16, device=cuda.device), torch.ones(4, device=cuda.device)
    assert cuda.run("rms_norm", x, weight).tolist() == pytest.approx([0.365234, 0.730469, 1.09375, 1.46094], rel=1e-5)
    assert [grad.dtype for grad in cuda.gradients("rms_norm", x, weight)] == [torch.bfloat16, torch.float32]


def test_rows_with_gaps_are_read_in_place(cuda, launches):
    x = cuda.randn(3, 5, 96)[..., 32:64]
    cuda.check("rms_norm", x, cuda.randn(32))
    assert launches[0][1][1].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("shape", [(901, 70), (11, 5120), (5, 8201)])
def test_gradients_over_strips_of_several_rows(cuda, small_gpu, shape):
    small_gpu("rms_norm", "backward")
    cuda.check_gradients("rms_norm", cuda.randn(*shape), cuda.randn(shape[1]))


def test_rows_past_the_end_add_nothing_when_eps_is_zero(cuda):
    cuda.check_gradients("rms_norm", cuda.randn(3, 8), cuda.randn(8), 0.0)


@settings(max_examples=15)
@given(shape=st.lists(st.sampled_from([1, 3, 16, 37]), min_size=1, max_size=2), data=st.data())
def test_any_layout(cuda, shape, data):
    dtype = data.draw(st.sampled_from(FLOATS))
    x = cuda.randn(*shape, 5, dtype=dtype).permute(data.draw(st.permutations(range(len(shape) + 1))))
    x = x[:: data.draw(st.integers(1, 2))]
    weight = cuda.randn(2 * x.shape[-1], dtype=data.draw(st.sampled_from([dtype, torch.float32])))[::2]
    cuda.check("rms_norm", x, weight, 0.5)
    cuda.check_gradients("rms_norm", x, weight, 0.5, only=data.draw(st.sampled_from([None, ["x"], ["weight"]])))
