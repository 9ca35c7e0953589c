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
    module.plan.cache_clear()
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


@settings(max_examples=25)
@given(shape=st.lists(st.integers(1, 9), min_size=1, max_size=4), dtype=st.sampled_from(FLOATS), data=st.data())
def test_any_layout(cuda, shape, dtype, data):
    x = cuda.randn(*shape, dtype=dtype).permute(data.draw(st.permutations(range(len(shape)))))
    x = x[..., :: data.draw(st.integers(1, 2))]
    channels = data.draw(st.sampled_from([1, x.shape[min(1, x.dim() - 1)]]))
    cuda.check("prelu", x, cuda.randn(channels, dtype=dtype))
