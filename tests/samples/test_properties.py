"""Random shapes, layouts and values through the PyPTO kernels in emu."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilebook.check.verify import verify
from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.contract.dtypes import FLOATS, INTEGERS
from tilebook.contract.operator import Case
from tilebook.runtime import call

pytest.importorskip("pypto")
pytestmark = pytest.mark.filterwarnings("error::tilebook.emu.KernelWarning")
floats = st.sampled_from(FLOATS)
shapes = st.lists(st.integers(0, 9), max_size=5).map(tuple) | st.tuples(st.integers(1, 5), st.integers(1, 40_000))


def check(operator, *args, **kwargs):
    arguments = operator.bind(*args, **kwargs)
    assert verify(operator, arguments, "emu").problem is None
    return arguments


def check_both_ways(data, operator, *args):
    """Any subset of the gradients, for an incoming one in any layout."""
    arguments, backward = check(operator, *args), gradients_of(operator)
    needed, grad = (
        data.draw(st.integers(1, backward.needed(arguments))),
        data.draw(tensors(args[0].shape, args[0].dtype)),
    )
    assert verify(backward, (needed, grad, *arguments), "emu").problem is None


@st.composite
def tensors(draw, shape, dtype):
    """Any order of axes in memory, dense or a slice of something larger."""
    order, gap = draw(st.permutations(range(len(shape)))), draw(st.sampled_from([1, 1, 1, 2]))
    margins = [draw(st.sampled_from([0, 0, 0, 2])) for _ in shape]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    whole = 4 * torch.randn(*(shape[axis] + margins[axis] for axis in order), gap, generator=generator)
    stored = whole.to(dtype)[(*(slice(margins[axis], None) for axis in order), 0)]
    return stored.permute([order.index(axis) for axis in range(len(shape))])


@given(st.data(), shapes, floats)
def test_softmax(data, shape, dtype):
    rank = max(len(shape), 1)
    check_both_ways(
        data, catalog.shipped("softmax"), data.draw(tensors(shape, dtype)), data.draw(st.integers(-rank, rank - 1))
    )


@given(st.data(), shapes, floats, st.sampled_from(["none", "tanh"]))
def test_geglu(data, shape, dtype, approximate):
    gate, up = data.draw(tensors(shape, dtype)), data.draw(tensors(shape, dtype))
    check_both_ways(data, catalog.shipped("activation", "geglu"), gate, up, approximate)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("arguments", [("silu",), ("gelu", "none"), ("gelu", "tanh")], ids="-".join)
def test_activations_on_every_16_bit_value(arguments, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check(catalog.shipped("activation", arguments[0]), x, *arguments[1:])


@pytest.mark.parametrize(
    ("dtype", "up"), [(torch.float16, 65504), (torch.float16, 777), (torch.bfloat16, 1.99e6)], ids=str
)
def test_a_large_up_does_not_show_the_error_of_a_16_bit_gelu(dtype, up):
    gate = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    gate = gate[gate < 0.9]
    check(catalog.shipped("activation", "geglu"), gate, torch.full_like(gate, up))


@given(st.data(), shapes.filter(lambda shape: shape and shape[-1] > 2), floats, st.booleans())
def test_rms_norm(data, shape, dtype, fp32_weight):
    x, weight = (
        data.draw(tensors(shape, dtype)),
        data.draw(tensors(shape[-1:], torch.float32 if fp32_weight else dtype)),
    )
    check_both_ways(data, catalog.shipped("rms_norm"), x, weight)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_on_a_fine_fp32_grid(approximate):
    check(catalog.shipped("activation", "gelu"), torch.linspace(-16, 16, 500_001), approximate)


@given(st.data(), shapes, floats, st.booleans())
def test_prelu(data, shape, dtype, shared):
    channels = 1 if shared or not shape else shape[min(1, len(shape) - 1)]
    check_both_ways(
        data, catalog.shipped("prelu"), data.draw(tensors(shape, dtype)), data.draw(tensors((channels,), dtype))
    )


@given(st.floats(-6e4, 6e4), st.floats(-6e4, 6e4), st.integers(0, 50) | st.integers(0, 300_000), floats)
def test_linspace(start, end, steps, dtype):
    check(catalog.shipped("linspace"), start, end, steps, dtype=dtype)


def test_the_halves_of_a_very_long_falling_linspace_do_not_cross(start=3.3, end=-1.1):
    values = call.call(operator := catalog.shipped("linspace"), operator.bind(start, end, 2**24 + 3), "emu")
    assert (values.diff() * (end - start) >= 0).all()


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
