"""The parts of PASS that no single sample shows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilebook.check.verify import verify
from tilebook.contract.dtypes import FLOATS, parse_dtype, parse_shape, shape_name
from tilebook.errors import SetupError
from tilebook.runtime import call
from tilebook.spec import Comparison, Operator, exact, last_place, like_pytorch, ulp, ulps


def compare(got, reference, peer=None):
    return Comparison(got, torch.as_tensor(reference, dtype=torch.float64), peer, {})


@given(st.floats(0, 6e4), st.sampled_from(FLOATS))
def test_an_ulp_is_the_gap_to_the_next_value(value, dtype):
    x = torch.tensor([value]).to(dtype)
    assert ulp(x, dtype) == torch.nextafter(x, x.new_tensor(torch.inf)).double() - x.double()


@pytest.mark.parametrize(
    ("dtype", "near", "far"),
    [(torch.float16, 2**-10, 2**-9), (torch.bfloat16, 2**-7, 2**-6), (torch.float32, 1.9e-5, 2.1e-5)],
)
def test_the_edge_of_the_bound(dtype, near, far):
    assert last_place(compare(torch.tensor([1 + near], dtype=dtype), [1])) is None
    assert last_place(compare(torch.tensor([1 + far], dtype=dtype), [1]))


@given(st.floats(1e-3, 6e4), st.sampled_from(FLOATS), st.integers(0, 5))
def test_ulps_counts_steps_from_the_rounded_reference(value, dtype, n):
    got = wanted = torch.tensor([value]).to(dtype)
    while got.double() - wanted.double() <= n * ulp(wanted, dtype):
        assert ulps(n)(compare(got, wanted)) is None
        got = torch.nextafter(got, got.new_tensor(torch.inf))
    assert f"beyond {n} ULP" in ulps(n)(compare(got, wanted))
    assert (ulps(n, fp32=n + 2)(compare(got, wanted)) is None) == (dtype == torch.float32)


@pytest.mark.parametrize("n", [-1, float("nan"), float("inf"), "2", None])
def test_ulps_takes_only_a_count(n):
    with pytest.raises(SetupError, match="numbers of 0 or more"):
        ulps(n)


def test_cancelling_is_suggested_only_where_it_would_pass_and_pytorch_fails_too():
    right, near, far = (torch.tensor([1.0, small]) for small in (1e-4, 1.001e-4, 1e-2))
    assert "bound=cancelling()" in last_place(compare(near, right, peer=near))
    assert "cancelling" not in last_place(compare(near, right, peer=right))
    assert "cancelling" not in last_place(compare(far, right, peer=far))


def test_a_result_that_pytorch_has_lost_excuses_nothing():
    right, lost = torch.randn(80), torch.zeros(80)
    assert "as wrong as PyTorch" in like_pytorch(compare(lost, right, peer=lost))
    assert like_pytorch(compare(right, right, peer=lost)) is None


def test_only_results_below_1e_30_may_flush():
    assert last_place(compare(torch.zeros(1), [9e-31])) is None
    assert last_place(compare(torch.zeros(1), [2e-30]))
    assert last_place(compare(torch.tensor([1e-20]), [9e-31]))


@pytest.mark.parametrize(("got", "want"), [(torch.nan, 1), (1, torch.nan), (torch.inf, -torch.inf), (3e38, torch.inf)])
def test_special_values_must_stand_where_the_reference_has_them(got, want):
    assert "out of place" in compare(torch.tensor([float(got)]), [want]).special_values()


def test_exact_sees_the_sign_of_zero_and_the_last_bit_of_an_int64():
    assert exact(compare(torch.tensor([0.0]), [-0.0]))
    assert Comparison(torch.tensor([2**60]), torch.tensor([2**60 + 1]), None, {}).within(0.0, "exact")


def test_a_peer_that_overflows_excuses_nothing():
    peer = torch.full((4,), torch.inf, dtype=torch.float16)
    assert like_pytorch(compare(torch.full_like(peer, 1500), [1406.25] * 4, peer))


def test_an_error_spread_thinly_fails_on_its_rms():
    peer = torch.tensor([1.002] + [1.0] * 99, dtype=torch.float16)
    assert "RMS error" in like_pytorch(compare(torch.full_like(peer, 1.002), [1] * 100, peer))


PAIR = Operator(
    name="pair",
    infer=lambda x: (torch.empty_like(x), x.new_empty(())),
    reference=lambda x: (2 * x, x.amax()),
    eager=lambda x: (2 * x, x.amax()),
    bound=exact,
    example=lambda shape, dtype: {},
    cases=[],
    flops=lambda x: 0,
)


def test_each_of_several_outputs_is_checked():
    x = torch.tensor([1.0, 5.0])

    def kernel(largest):
        return lambda outputs: (outputs[0].copy_(2 * x), outputs[1].fill_(largest))

    assert verify(PAIR, (x,), run=kernel(5)).passed
    assert verify(PAIR, (x,), run=kernel(4)).problem.startswith("output 1: ")
    assert [output.shape for output in call.call(PAIR, (x.to("meta"),))] == [(2,), ()]


def test_a_failure_shows_the_worst_element():
    wrong = lambda outputs: (outputs[0].copy_(torch.tensor([2.5, 17.0])), outputs[1].fill_(5))  # noqa: E731
    verdict = verify(PAIR, (torch.tensor([1.0, 5.0]),), run=wrong)
    assert verdict.problem.endswith("in 2 of 2 elements; worst at [1]: x=5, got 17, wanted 10")
    assert verdict.figures == pytest.approx({"max_error": 7, "torch_error": 0, "mere": 0.475, "mare": 0.7})


def test_a_changed_input_fails():
    x = torch.tensor([0.0, 5.0])
    meddling = lambda outputs: (outputs[0].copy_(2 * x), outputs[1].fill_(5), x[0].fill_(-0.0))  # noqa: E731
    assert verify(PAIR, (x,), run=meddling).problem.startswith("the kernel changed its input `x`")


def test_a_result_that_depends_on_the_prefill_fails():
    x = torch.tensor([1.0, 5.0])
    adding = lambda outputs: (outputs[0].nan_to_num_().add_(2 * x), outputs[1].fill_(5))  # noqa: E731
    assert not verify(PAIR, (x,), run=adding).passed


@pytest.mark.parametrize("text", ["bf16", "BF16", "bfloat16", "torch.bfloat16", " bf16 "])
def test_dtypes_as_people_type_them(text):
    assert parse_dtype(text) == torch.bfloat16


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=5), st.sampled_from(["x", "X", ",", ", ", "×", " x "]))
def test_shapes_as_people_type_them(shape, joint):
    assert parse_shape(joint.join(map(str, shape))) == parse_shape(str(tuple(shape))) == tuple(shape)
    assert parse_shape(shape_name(shape)) == tuple(shape)


@pytest.mark.parametrize("text", ["", "x", "4x", "-4x4", "4.5", "4 4", "²"])
def test_what_is_no_shape(text):
    with pytest.raises(SetupError, match="such as 4096x4096"):
        parse_shape(text)
