"""Softmax's choice of kernel, and the sizes at which only its device code can go wrong."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.contract.operator import Case
from tilebook.runtime.sim import kernel_calls

pytestmark = pytest.mark.usefixtures("cpu")
FLOATS = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def problem(shape, dim, dtype, mode):
    return runner.check(catalog.shipped("softmax"), Case("own", shape, dim=dim), dtype, mode, torch.device("cpu"))[
        "problem"
    ]


@given(st.integers(1, 300), st.integers(256, 510), st.integers(2, 3000), FLOATS)
def test_a_middle_axis_of_two_tiles_is_read_once(outer, length, inner, dtype):
    x = torch.empty(outer, length, inner, dtype=dtype, device="meta")
    (launch,) = kernel_calls(catalog.shipped("softmax"), (x, 1))
    assert launch.code.co_name == "two_tiles_kernel"


@settings(max_examples=6)
@given(st.integers(1, 3), st.sampled_from([255, 256, 257, 509, 510, 511]), st.integers(2, 90), FLOATS)
def test_middle_axes_around_the_limits_of_a_tile(outer, length, inner, dtype):
    assert problem((outer, length, inner), 1, dtype, "emu") is None


@pytest.mark.parametrize(("shape", "dim"), [((5, 1), 1), ((1100, 130), 0)], ids=["width 1", "long first axis"])
def test_as_device_code(shape, dim):
    assert problem(shape, dim, torch.bfloat16, "sim") is None
