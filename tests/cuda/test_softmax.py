import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilebook.contract.dtypes import FLOATS


def passes(launches):
    return {keywords.get("PASS", "resident") for _, _, keywords in launches}


@pytest.fixture
def three_programs(small_gpu):
    """Three rows then fill the GPU and are streamed whole, and a single one is split."""
    small_gpu("softmax", "streaming")


@pytest.mark.parametrize("width", [17, 24, 65, 1024, 1025, 1031, 1032, 8199])
def test_resident_rows_at_every_alignment(cuda, launches, width):
    cuda.check("softmax", cuda.randn(9 if width < 8000 else 2, width, dtype=torch.bfloat16))
    assert passes(launches) == {"resident"}


@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [
        ((3, 17001), 1, torch.float16),
        ((3, 32768), 1, torch.bfloat16),
        ((3, 50257), 1, torch.bfloat16),
        ((3, 40001), 1, torch.float32),
        ((3, 1100, 9), 1, torch.float32),
    ],
)
@pytest.mark.usefixtures("three_programs")
def test_rows_streamed_whole(cuda, launches, shape, dim, dtype):
    cuda.check("softmax", cuda.randn(*shape, dtype=dtype), dim)
    assert passes(launches) == {"both"}


@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [((1, 50257), 1, torch.bfloat16), ((1, 40000), 1, torch.float32), ((2500, 19), 0, torch.float16)],
)
@pytest.mark.usefixtures("three_programs")
def test_split_rows(cuda, launches, shape, dim, dtype):
    cuda.check("softmax", cuda.randn(*shape, dtype=dtype), dim)
    assert passes(launches) == {"sum", "write"}


@pytest.mark.parametrize(("width", "expected"), [(81, {"resident"}), (1031, {"resident"}), (16401, {"sum", "write"})])
def test_special_values_in_body_and_fringe(cuda, launches, width, expected):
    x = cuda.randn(6, width)
    x[0] = -math.inf
    x[1, 1:] = -math.inf
    x[2, -1] = math.nan
    x[3, width // 2] = math.inf
    x[4] = torch.finfo(x.dtype).min
    x[5, 0] = 1000
    cuda.check("softmax", x)
    cuda.check_gradients("softmax", x)
    assert passes(launches) == expected


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_an_inner_dim_takes_no_copy(cuda, launches, dim):
    x = cuda.randn(5, 37, 3, 6)
    cuda.check("softmax", x, dim)
    assert launches[0][1][1].data_ptr() == x.data_ptr()


def test_a_start_between_boundaries(cuda):
    cuda.check("softmax", cuda.randn(1 + 3 * 1031, dtype=torch.float16)[1:].view(3, 1031))


@settings(max_examples=15)
@given(shape=st.lists(st.sampled_from([1, 2, 3, 19]), min_size=1, max_size=3), data=st.data())
def test_any_layout_and_dim(cuda, shape, data):
    x = cuda.randn(*shape, dtype=data.draw(st.sampled_from(FLOATS)))
    x = x.permute(data.draw(st.permutations(range(len(shape)))))[:: data.draw(st.integers(1, 2))]
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    cuda.check("softmax", x, dim)
    cuda.check_gradients("softmax", x, dim)


@pytest.mark.parametrize("width", [65, 71, 72, 129])
def test_several_odd_rows_in_one_tile(cuda, launches, monkeypatch, width):
    monkeypatch.setattr(cuda.module("softmax", "odd_rows"), "SMALL", 0)
    cuda.check("softmax", cuda.randn(21, width, dtype=torch.bfloat16))
    cuda.check_gradients("softmax", cuda.randn(21, width))
    assert {name for name, _, _ in launches} == {"odd_rows_kernel", "odd_rows_backward_kernel"}
    assert all(fixed["ROWS"] > 1 for _, _, fixed in launches)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("peak", [0, 8000, -1])
def test_gradients_of_long_odd_rows_with_the_peak_in_body_or_fringe(cuda, launches, small_gpu, rows, peak):
    small_gpu("softmax", "streaming")
    x = cuda.randn(rows, 17003, scale=1.0)
    x[:, peak] = 9
    cuda.check_gradients("softmax", x)
    assert (launches[-1][2]["ALIGN"], launches[-1][2]["PASS"]) == (4, "write" if rows == 1 else "both")


@pytest.mark.parametrize(("shape", "dim"), [((2, 17001), 1), ((1, 32768), 1), ((1100, 19), 0), ((1100, 9), 0)])
def test_gradients_of_long_rows_with_a_masked_start(cuda, launches, small_gpu, shape, dim):
    small_gpu("softmax", "streaming")
    x = cuda.randn(*shape) - 200
    x.narrow(dim, 0, shape[dim] * 2 // 3).fill_(-math.inf)
    cuda.check_gradients("softmax", x, dim)
    assert launches[-1][2]["PASS"] == ("write" if shape[1 - dim] in (1, 9) else "both")
