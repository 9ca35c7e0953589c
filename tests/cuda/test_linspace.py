import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilebook.contract.dtypes import FLOATS, INTEGERS

quick = settings(max_examples=30)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("start", "end"), [(1, 0), (0, 1), (-1, 1), (1000, 1000.01)])
def test_blocks_join_in_order(cuda, start, end, dtype):
    # One step past a whole number of blocks, so that the last but one comes as near the end as it can.
    cuda.check("linspace", start, end, 8 * 256 + 1, dtype=dtype, device=cuda.device)


def test_large_blocks(cuda, launches):
    module = cuda.module("linspace")
    cuda.check("linspace", 1, 0, 2**17 + 1, dtype=torch.float16, device=cuda.device)
    assert launches[0][2]["BLOCK"] > module.SMALL_BLOCK


@quick
@given(
    start=st.floats(-6e4, 6e4, width=32),
    end=st.floats(-6e4, 6e4, width=32),
    steps=st.integers(1, 2000),
    dtype=st.sampled_from(FLOATS),
)
def test_any_floats(cuda, start, end, steps, dtype):
    cuda.check("linspace", start, end, steps, dtype=dtype, device=cuda.device)


@quick
@given(steps=st.integers(1, 600), dtype=st.sampled_from(INTEGERS), data=st.data())
def test_any_integers_are_exact(cuda, steps, dtype, data):
    ends = st.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    cuda.check("linspace", data.draw(ends), data.draw(ends), steps, dtype=dtype, device=cuda.device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("end_dtype", [torch.float64, torch.bfloat16, torch.uint8, torch.int64])
def test_ends_on_the_device_are_read_by_the_kernel(cuda, launches, end_dtype, dtype):
    end = torch.tensor(200.75, device=cuda.device).to(end_dtype)
    cuda.check("linspace", torch.tensor(-2.5), end, 77, dtype=dtype, device=cuda.device)
    assert launches[0][1][2] is end
