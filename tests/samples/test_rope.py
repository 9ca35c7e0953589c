"""rope: known values, its properties, and what it refuses."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

from tilebook import ops
from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.contract.operator import Case
from tilebook.errors import ArgumentError, DtypeError
from tilebook.runtime.estimate import copied_bytes
from tilebook.tiling import chip

ROPE = catalog.shipped("rope")


@pytest.mark.parametrize(
    ("head", "angles", "interleaved", "expected"),
    [
        ([1, 2, 3, 4], [3, 0.03], True, [-1.27223, -1.83886, 2.87867, 4.08819]),
        ([1, 3, 2, 4], [3, 0.03], False, [-1.27223, 2.87867, -1.83886, 4.08819]),
        ([1, 0], [4099], False, [-0.712029, 0.70215]),
        ([1, 0, torch.inf], [4099], True, [-0.712029, 0.70215, torch.inf]),
    ],
)
def test_known_values(head, angles, interleaved, expected):
    q, angles = torch.tensor(head).float().view(1, 1, 1, -1), torch.tensor([angles]).float()
    turned_q, turned_k = ops.rope(q, -q, angles.cos(), angles.sin(), interleaved)
    assert turned_q.flatten().tolist() == (-turned_k).flatten().tolist() == pytest.approx(expected, abs=1e-5)


@settings(max_examples=12)
@given(st.tuples(*(st.integers(1, most) for most in (3, 20, 3, 40))), st.booleans(), st.booleans(), st.data())
def test_any_shape_and_form_with_its_gradients(shape, interleaved, per_batch, data):
    pairs = data.draw(st.integers(0, shape[3] // 2))
    case = Case("drawn", shape, kv_heads=1, pairs=pairs, interleaved=interleaved, per_batch=per_batch)
    row = runner.check(ROPE, case, torch.bfloat16, "emu", torch.device("cpu"))
    assert (row["problem"], row["notes"]) == (None, [])


@pytest.mark.parametrize("dim", [640, 642, 20_000])
def test_wide_heads(dim):
    arguments = ROPE.arguments(Case("wide", (1, 3, 2, dim), interleaved=True), torch.float32)
    torch.testing.assert_close(ops.rope(*arguments), ROPE.reference(*arguments))


def test_the_columns_with_no_angle_are_whole_in_the_device_code():
    case = Case("many_heads", (1, 2, 12, 192), kv_heads=1, pairs=32, check_gradients=False)
    assert runner.check(ROPE, case, torch.bfloat16, "sim", torch.device("cpu"))["problem"] is None


def test_a_gradient_for_k_alone_and_for_the_tables():
    q, k, cos, sin, _ = ROPE.arguments(Case("small", (2, 5, 2, 8)), torch.float32)
    leaves = k.requires_grad_(), cos.requires_grad_()
    ours, theirs = (torch.autograd.grad(f(q, k, cos, sin, False)[1].sum(), leaves) for f in (ops.rope, ROPE.reference))
    torch.testing.assert_close(ours, theirs)


def test_slices_of_a_fused_projection_are_read_in_place():
    case = next(case for case in catalog.fast_cases(ROPE) if case.name == "packed")
    assert copied_bytes(ROPE, ROPE.arguments(case, torch.float16)) == 0


@pytest.mark.parametrize("per_batch", [False, True])
def test_a_call_that_is_too_large_for_one_launch(monkeypatch, per_batch):
    arguments = ROPE.arguments(Case("large", (3, 9, 2, 8), per_batch=per_batch), torch.float32)
    monkeypatch.setattr(chip, "MAX_ELEMENTS", 100)
    torch.testing.assert_close(ops.rope(*arguments), ROPE.reference(*arguments))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(3, 2, 8)}, ArgumentError, r"q: expected shape \[batch"),
        ({"k": torch.ones(2, 4, 2, 8)}, ArgumentError, r"k: expected shape \[2, 3, heads, 8\]"),
        ({"cos": torch.ones(3, 8)}, ArgumentError, "at most 4 pairs.*first half"),
        ({"cos": torch.ones(5, 3, 4)}, ArgumentError, "cos: expected shape"),
        ({"cos": torch.ones(3, 4).half()}, DtypeError, "cos"),
        ({"sin": torch.ones(3, 2)}, ArgumentError, r"sin: expected shape \[3, 4\]"),
    ],
)
def test_what_it_refuses(change, error, message):
    with pytest.raises(error, match=message):
        ops.rope(**ROPE.named(ROPE.arguments(Case("small", (2, 3, 2, 8)), torch.float32)) | change)
