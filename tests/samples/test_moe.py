"""grouped_linear and moe: known values, any size and routing, few compiles, no copies, and what they refuse."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import bfloat16, float32, int32

pytest.importorskip("pypto")

from samples.test_launches import compile_key
from tilebook import ops
from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.contract.dtypes import FLOATS
from tilebook.contract.operator import Case
from tilebook.errors import ArgumentError, UnsupportedError
from tilebook.runtime import call
from tilebook.runtime.emu import BACKEND as EMU
from tilebook.runtime.estimate import copied_bytes
from tilebook.runtime.sim import kernel_calls
from tilebook.tiling import chip

pytestmark = pytest.mark.usefixtures("cpu")
GROUPED, MOE = catalog.shipped("moe", "grouped_linear"), catalog.shipped("moe", "moe")
WIDTHS = st.sampled_from([1, 17, 64, 270])


def check(operator, case, dtype=float32, **options):
    row = runner.check(operator, case, dtype, "emu", torch.device("cpu"), **options)
    assert (row["problem"], row["notes"]) == (None, [])


def ints(*values):
    return torch.tensor(values, dtype=int32)


def meta(*shape, dtype=bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_an_empty_groups_gradient_is_zero():
    x, weight = torch.tensor([[1.0], [2.0], [4.0], [8.0]]), torch.tensor([3.0, torch.nan, 5.0]).view(3, 1, 1)
    y = ops.grouped_linear(x.requires_grad_(), weight.requires_grad_(), ints(2, 2, 3))
    y.sum().backward()
    assert [t.flatten().tolist() for t in (y, x.grad, weight.grad)] == [[3, 6, 20, 0], [3, 3, 5, 0], [3, 0, 4]]


def test_a_token_gets_only_its_own_experts():
    """silu(32) is 32 in fp32, so expert e gives 32 * x * x * down[e]. A token of inf spoils no other."""
    x, ones = torch.tensor([[torch.inf], [1.0], [2.0], [1.0]]), torch.ones(3, 1, 1)
    ids = ints([0, 2], [2, 0], [-1, 2], [-1, -(2**31)])
    weights = torch.tensor([[1, 1], [0.5, 0.25], [torch.nan, 1], [torch.inf, 1]])
    y = ops.moe(x, ids, weights, 32 * ones, ones, torch.tensor([1.0, torch.nan, 3.0]).view(3, 1, 1))
    assert y.flatten().tolist() == [torch.inf, 56, 384, 0]


@settings(max_examples=12)
@given(st.lists(st.sampled_from([0, 0, 1, 16, 129]), min_size=2, max_size=6), WIDTHS, WIDTHS, st.sampled_from(FLOATS))
def test_any_groups(sizes, inputs, outputs, dtype):
    ends = torch.tensor(sizes).cumsum(0)[:-1].tolist()
    check(GROUPED, Case("drawn", (sum(sizes), len(ends), inputs, outputs), ends=ends), dtype)


@settings(max_examples=12)
@given(st.integers(1, 70), st.sampled_from([1, 3, 79, 80]), WIDTHS, st.integers(1, 19), st.sampled_from(FLOATS))
def test_any_routing(tokens, experts, width, k, dtype):
    def drawn(ids):  # a few experts, with repeats and skips
        return torch.tensor([-1, 0, experts // 2, experts - 1], dtype=int32)[torch.randint(4, ids.shape)]

    check(MOE, Case("drawn", (tokens, experts, width, 24), k=k, ids=drawn), dtype, gradients=False)


def test_weights_and_rows_past_the_chips_limit_are_split(monkeypatch):
    monkeypatch.setattr(chip, "MAX_ELEMENTS", 1000)
    for operator, shape in (GROUPED, (90, 5, 24, 16)), (gradients_of(GROUPED), (90, 5, 24, 16)), (MOE, (9, 5, 24, 16)):
        with EMU.kernels_off() as launches:
            call.call(operator, operator.arguments(Case("split", shape), float32), "emu")
        assert max(t.numel() for _, given, _ in launches for t in given if isinstance(t, torch.Tensor)) <= 1000
    check(GROUPED, Case("split", (90, 5, 24, 16)))
    check(MOE, Case("split", (9, 5, 24, 16)), gradients=False)


def test_what_nobody_has_checked_stays_inside_the_tensors():
    """On a device `check_values` does not run."""
    x, weight, out = torch.ones(4, 1), torch.tensor([2.0, 3.0, 5.0]).view(3, 1, 1), torch.empty(4, 1)
    with EMU.scope(x.device):
        catalog.launcher(GROUPED, False)(out, x, weight, ints(-7, 1, 99))
        assert out.flatten().tolist() == [3, 5, 5, 5]
        catalog.launcher(MOE, False)(out, x, ints([3], [2**31 - 1], [2], [99]), x, 32 * weight, weight, weight)
        assert out.flatten().tolist() == [0, 0, 4000, 0]


def moe_on_meta(tokens, experts=128, hidden=2048, inner=768):
    routing = meta(tokens, 8, dtype=int32), meta(tokens, 8)
    return meta(tokens, hidden), *routing, *meta(experts, 2 * inner, hidden).chunk(2, 1), meta(experts, hidden, inner)


def test_any_number_of_tokens_takes_four_kernels_and_no_value_is_read():
    """Reading a meta tensor raises."""
    launches = [kernel_calls(MOE, moe_on_meta(tokens)) for tokens in (1, 2, 7, 64, 300, 1000, 4096, 9001)]
    assert list(map(len, launches)) == [2] * 7 + [6]
    assert len({compile_key(launch) for each in launches for launch in each}) == 4


def test_384_experts_of_full_size_stay_within_the_chips_limit():
    launches = kernel_calls(MOE, moe_on_meta(16, 384, 7168, 2048))
    assert max(tensor.numel() for launch in launches for tensor in launch.tensors) <= chip.MAX_ELEMENTS


def test_packed_and_transposed_weights_are_not_copied():
    assert copied_bytes(MOE, moe_on_meta(16)) < 4096
    assert copied_bytes(GROUPED, (meta(9, 64), meta(3, 64, 32).mT, meta(3, dtype=int32))) == 0


def test_compiled_with_gradients():
    arguments = MOE.arguments(Case("small", (5, 3, 16, 8)), float32)
    floats = [t.requires_grad_() for t in arguments if t.is_floating_point()]
    compiled = torch.compile(lambda *given: ops.moe(*given), backend="aot_eager", fullgraph=True)
    got, wanted = compiled(*arguments), MOE.reference(**MOE.named(arguments))
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), floats)) for y in (got, wanted)))


def test_second_derivatives():
    arguments = MOE.arguments(Case("small", (5, 3, 16, 8)), float32)
    x, found = arguments[0].requires_grad_(), []
    for y in ops.moe(*arguments), MOE.reference(**MOE.named(arguments)):
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        found += torch.autograd.grad(slope.square().sum(), x)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("operator", "name", "change", "words"),
    [
        (GROUPED, "x", lambda x: x[None], r"\[tokens, inputs\]"),
        (GROUPED, "weight", lambda w: w.mT, r"\[groups, outputs, 16\]"),
        (GROUPED, "weight", torch.Tensor.half, "dtype"),
        (GROUPED, "ends", torch.Tensor.long, "int32"),
        (GROUPED, "ends", lambda ends: ends[1:], r"shape \[3\]"),
        (GROUPED, "ends", lambda _: ints(3, 1, 1), "running ends"),
        (GROUPED, "ends", lambda _: ints(3, 4, 6), "less than 6, got 6"),
        (GROUPED, "ends", lambda _: ints(-1, 4, 5), "at least 0"),
        (MOE, "x", lambda x: x[0, 0], "0-d"),
        (MOE, "ids", torch.Tensor.long, "int32"),
        (MOE, "ids", lambda ids: ids[1:], "but for the last axis"),
        (MOE, "ids", lambda ids: ids.to("meta"), "device"),
        (MOE, "ids", lambda ids: ids * 0 + 3, "less than 3, got 3"),
        (MOE, "weights", lambda w: w[:, :1], r"shape \[5, 2\]"),
        (MOE, "weights", torch.Tensor.half, "dtype"),
        (MOE, "gate_weight", lambda w: w.mT, r"\[experts, inner, 16\]"),
        (MOE, "up_weight", lambda w: w[1:], r"\[3, 8, 16\]"),
        (MOE, "down_weight", lambda w: w.mT, r"\[3, 16, 8\]"),
    ],
)
def test_a_bad_argument_is_refused_before_any_launch(operator, name, change, words):
    named = operator.named(operator.arguments(Case("small", (5, 3, 16, 8)), float32))
    with EMU.kernels_off() as launches, pytest.raises(ArgumentError, match=rf"^{name}\b.*{words}"):
        call.call(operator, operator.bind(**named | {name: change(named[name])}), "emu")
    assert not launches


def test_a_layer_that_is_too_wide_is_refused():
    with pytest.raises(UnsupportedError, match="sizes up to 65,504"):
        kernel_calls(MOE, moe_on_meta(1, 2, 70_000, 16))
    with pytest.raises(UnsupportedError, match="sizes up to 65,504"):
        kernel_calls(GROUPED, (meta(1, 70_000), meta(2, 16, 70_000), meta(2, dtype=int32)))
