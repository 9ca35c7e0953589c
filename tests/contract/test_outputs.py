"""Several outputs, integer outputs, and arguments that are changed in place."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

from tilebook.check.verify import verify
from tilebook.errors import SetupError, UnsupportedError
from tilebook.pytorch.function import make_function
from tilebook.spec import Case, Comparison, Operator, any_order_among_ties, cancelling, exact, nearest_integer


def top_two(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), 2), x.new_empty(len(x), 2, dtype=torch.int32)


def store(cache: Tensor, row: Tensor, at: int = 0) -> None:
    pass


def declare(infer, reference, bound=exact, **fields):
    return Operator(infer=infer, reference=reference, bound=bound, example=None, cases=[], name="op", **fields)


TOP_TWO = declare(
    top_two,
    lambda x: [part[:, :2] for part in x.sort(descending=True, stable=True)],
    (exact, any_order_among_ties(lambda c: c.arguments["x"])),
    outputs=("values", "ids"),
)
STORE = declare(store, lambda cache, row, at: cache.index_copy(0, torch.tensor([at]), row[None]), changes=("cache",))
TIED = torch.tensor([[3.0, 1.0, 3.0, 3.0]])


def giving(ids):
    return lambda values, out, *_: (values.fill_(3), out.copy_(torch.tensor([ids])))


@pytest.mark.parametrize(
    ("ids", "problem"),
    [([0, 2], None), ([3, 0], None), ([0, 1], "another score"), ([2, 2], "repeated"), ([0, 4], "out of range")],
)
def test_any_order_among_ties_and_no_other(ids, problem):
    verdict = verify(TOP_TWO, (TIED,), run=lambda outputs: giving(ids)(*outputs))
    assert [(row["name"], row["passed"]) for row in verdict.outputs] == [("values", True), ("ids", not problem)]
    assert (problem or "") in (verdict.problem or "")


@pytest.mark.filterwarnings("ignore:op has no backward kernel")
def test_the_default_backward_refuses_other_ties():
    x = TIED.clone().requires_grad_()
    same, other = (make_function(TOP_TWO, f"top_two_{i}", {"cpu": giving([i, 2])}) for i in (0, 3))
    assert torch.autograd.grad(same(x)[0].sum(), x)[0].tolist() == [[1, 0, 1, 0]]
    with pytest.raises(UnsupportedError, match="picks other indices"):
        other(x)[0].sum().backward()


def test_an_output_with_no_reference_is_refused():
    with pytest.raises(SetupError, match=r"has 2 outputs.*`reference` gives 1"):
        verify(declare(top_two, lambda x: x[:, :2]), (TIED,), run=lambda outputs: None)


def test_a_bound_sees_the_other_outputs():
    seen = []
    operator = declare(
        top_two, TOP_TWO.reference, lambda c: seen.append(c.outputs["ids"].tolist()), outputs=("v", "ids")
    )
    assert verify(operator, (TIED,), run=lambda outputs: giving([3, 0])(*outputs)).passed
    assert seen == [[[3, 0]]] * 2


def test_a_changed_argument_is_compared_whole():
    cache, row = torch.zeros(3, 2), torch.ones(2)
    assert verify(STORE, (cache, row, 1), run=lambda _: cache[1].add_(row)).passed
    cache.zero_()
    assert "worst at [2, 0]" in verify(STORE, (cache, row, 1), run=lambda _: cache[1:].copy_(row)).problem


def test_a_changed_argument_through_torch_library():
    function = make_function(STORE, "store_row", {"cpu": lambda cache, row, at: cache[at].copy_(row)})
    cache, row = torch.zeros(3, 2), torch.ones(2)
    assert function(cache, row) is None

    def step(cache):
        function(cache, row * 2, 2)
        return cache.sum()

    assert torch.compile(step, backend="aot_eager", fullgraph=True)(cache) == 6
    assert cache[:, 0].tolist() == [1, 0, 2]
    assert set(torch.library.opcheck(function.op, (cache, row, 1)).values()) == {"SUCCESS"}
    with pytest.raises(UnsupportedError, match="row: op writes in place"):
        function(cache, row.requires_grad_())


def rounds(wanted, got):
    reference = torch.tensor(wanted, dtype=torch.float64)
    return nearest_integer(Comparison(torch.tensor(got, dtype=torch.int8), reference, None, {})) is None


def test_integers_saturate_and_ties_go_to_even():
    assert rounds([127.6, -128.7, 300, 0.5, 1.5, -2.5], [127, -128, 127, 0, 2, -2])
    assert rounds([100.5001, 100.5001], [100, 101])
    assert not any(rounds([wanted], [got]) for wanted, got in [(0.5, 1), (300, 44), (1.9, 1), (100.51, 100)])


@given(st.floats(-200, 200), st.integers(-128, 127))
def test_no_integer_passes_that_is_far_from_the_value(wanted, got):
    nearest = round(min(max(wanted, -128), 127))
    assert rounds([wanted], [nearest])
    assert abs(got - nearest) <= 1 or not rounds([wanted], [got])


def test_a_sum_that_cancels_is_held_to_its_terms():
    def passes(bound, error):
        reference = torch.tensor([1e-4, 1.0], dtype=torch.float64)
        return bound(Comparison((reference + torch.tensor([error, 0])).float(), reference, None, {})) is None

    assert [passes(cancelling(), error) for error in (1e-7, 1e-4)] == [True, False]
    assert not passes(cancelling(lambda c: torch.tensor([1e-3, 1.0])), 1e-7)


def test_a_case_keeps_integers_and_feeds_the_example():
    operator = declare(store, None)
    operator.example = lambda shape, dtype, rows=3: {"cache": torch.zeros(rows, 2), "row": torch.zeros(2).int()}
    cache, row, at = operator.arguments(Case("c", (), rows=5, row=[2**24 + 1, 0], at=4), torch.bfloat16)
    assert (len(cache), row.tolist(), row.dtype, at) == (5, [2**24 + 1, 0], torch.int32, 4)
