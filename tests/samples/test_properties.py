"""Random shapes, layouts and values through the PyPTO kernels in emu."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilebook.check.verify import verify
from tilebook.contract import catalog
from tilebook.contract.dtypes import FLOATS, INTEGERS
from tilebook.contract.operator import Case

pytest.importorskip("pypto")
pytestmark = pytest.mark.filterwarnings("error::tilebook.emu.KernelWarning")
floats = st.sampled_from(FLOATS)
shapes = st.lists(st.integers(0, 9), max_size=5).map(tuple) | st.tuples(st.integers(1, 5), st.integers(1, 40_000))


def check(operator, *args, **kwargs):
    assert verify(operator, operator.bind(*args, **kwargs), "emu").problem is None


@st.composite
def tensors(draw, shape, dtype):
    """Any order of axes in memory, with or without gaps."""
    order, gap = draw(st.permutations(range(len(shape)))), draw(st.sampled_from([1, 1, 2]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    stored = (4 * torch.randn(*(shape[axis] for axis in order), gap, generator=generator)).to(dtype)[..., 0]
    return stored.permute([order.index(axis) for axis in range(len(shape))])


@given(st.data(), shapes, floats)
def test_softmax(data, shape, dtype):
    rank = max(len(shape), 1)
    check(catalog.shipped("softmax"), data.draw(tensors(shape, dtype)), data.draw(st.integers(-rank, rank - 1)))


@given(st.data(), shapes, floats, st.sampled_from(["none", "tanh"]))
def test_geglu(data, shape, dtype, approximate):
    gate, up = data.draw(tensors(shape, dtype)), data.draw(tensors(shape, dtype))
    check(catalog.shipped("activation", "geglu"), gate, up, approximate)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("arguments", [("silu",), ("gelu", "none"), ("gelu", "tanh")], ids="-".join)
def test_activations_on_every_16_bit_value(arguments, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check(catalog.shipped("activation", arguments[0]), x, *arguments[1:])


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_on_a_fine_fp32_grid(approximate):
    check(catalog.shipped("activation", "gelu"), torch.linspace(-16, 16, 2_000_001), approximate)


@given(st.data(), shapes, floats, st.booleans())
def test_prelu(data, shape, dtype, shared):
    channels = 1 if shared or not shape else shape[min(1, len(shape) - 1)]
    check(catalog.shipped("prelu"), data.draw(tensors(shape, dtype)), data.draw(tensors((channels,), dtype)))


@given(st.floats(-6e4, 6e4), st.floats(-6e4, 6e4), st.integers(0, 50) | st.integers(0, 300_000), floats)
def test_linspace(start, end, steps, dtype):
    check(catalog.shipped("linspace"), start, end, steps, dtype=dtype)


@pytest.mark.parametrize(("start", "end"), [(-0.7, 0.9), (3.3, -1.1)])
def test_the_halves_of_a_very_long_linspace_do_not_cross(start, end):
    check(catalog.shipped("linspace"), start, end, 2**24 + 3)


@given(st.data(), st.sampled_from(INTEGERS), st.integers(0, 9) | st.integers(0, 20_000))
def test_integer_linspace(data, dtype, steps):
    limits = torch.iinfo(torch.int32 if dtype == torch.int64 else dtype)
    ends = st.integers(limits.min, limits.max) | st.sampled_from([limits.min, limits.max])
    check(catalog.shipped("linspace"), data.draw(ends), data.draw(ends), steps, dtype=dtype)


@given(
    st.tuples(st.integers(8, 300), st.integers(24, 130), st.integers(8, 300)),
    floats,
    st.fixed_dictionaries(dict.fromkeys(("gated", "bias", "norm"), st.booleans())),
    st.sampled_from(["relu", "gelu", "silu"]),
    st.sampled_from(["none", "input", "normed_input"]),
)
def test_ffn(shape, dtype, parts, act_mode, residual_is):
    operator = catalog.shipped("ffn")
    example = lambda shape, dtype: operator.example(shape, dtype, **parts)  # noqa: E731
    case = Case("drawn", shape, example=example, act_mode=act_mode, residual_is=residual_is, alpha=0.7, beta=-1.5)
    assert verify(operator, operator.arguments(case, dtype), "emu").problem is None
