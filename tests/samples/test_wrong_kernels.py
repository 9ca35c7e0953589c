"""A PASS is worth something only if wrong kernels fail."""

import pytest
import torch

from tilebook.check.verify import Judge, verify
from tilebook.contract import catalog
from tilebook.contract.dtypes import FLOATS
from tilebook.contract.operator import Case, output_count

OPERATORS = {op.name: op for folder in catalog.samples_in(catalog.shipped_folder()) for op in catalog.operators(folder)}
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def problem(name, dtype, spoil=None, case=None, spoiled=0, **changes):
    """The verdict on a perfect kernel that is given `changes`, or if `spoil(out, right)` writes a result."""
    operator = OPERATORS[name]
    arguments = operator.arguments(case or operator.cases[0], dtype)
    named = operator.named(arguments)
    changed = {key: change(named) if callable(change) else change for key, change in changes.items()}
    rights = Judge(operator, operator.bind(**named | changed), None).references

    def run(outputs):
        written = [*outputs, *(named[name] for name in operator.changes)]
        for index, (out, right) in enumerate(zip(written, rights, strict=True)):
            write = spoil if spoil and index == spoiled else torch.Tensor.copy_
            write(out, right if out.is_floating_point() else right.double().round())

    return verify(operator, arguments, run=run).problem


def drop_tail(out, right):
    out.view(-1)[:-1] = right.reshape(-1)[:-1]


def one_bad_element(out, right):
    out.copy_(right)
    place = right.nan_to_num(0, 0, 0).abs().argmax()
    out.view(-1)[place] = 0.8 * out.view(-1)[place].item()


@every_float
@pytest.mark.parametrize("name", OPERATORS)
def test_only_the_right_values_pass(name, dtype):
    operator = OPERATORS[name]
    case = operator.cases[0].with_settings({"reduction": "none"} if name == "cross_entropy" else {})
    assert problem(name, dtype, case=case) is None
    outputs = output_count(operator.infer)
    for index in range(outputs + len(operator.changes)):
        assert problem(name, dtype, lambda out, right: out.zero_(), case, index)
        assert problem(name, dtype, lambda out, right: out.fill_(right.nanmean()), case, index)
        assert "in 1 of" in problem(name, dtype, one_bad_element, case, index)
        if index < outputs:
            assert "nothing was written in 1 of" in problem(name, dtype, drop_tail, case, index)


@every_float
@pytest.mark.parametrize("name", ["gelu", "geglu"])
def test_the_other_gelu_form_fails(name, dtype):
    assert problem(name, dtype, approximate="tanh")
    assert problem(name, dtype, case=Case("tanh", (4000,), approximate="tanh"), approximate="none")


@every_float
def test_gate_and_up_swapped_fail(dtype):
    for name in "swiglu", "geglu":
        assert problem(name, dtype, gate=lambda a: a["up"], up=lambda a: a["gate"])
    assert problem(
        "ffn", dtype, up_fc_weight=lambda a: a["gate_up_proj_weight"], gate_up_proj_weight=lambda a: a["up_fc_weight"]
    )


@every_float
def test_the_wrong_axis_fails(dtype):
    assert problem("softmax", dtype, dim=0)
    by_last_axis = lambda out, right: out.copy_(right.transpose(1, 2))  # noqa: E731
    assert problem("prelu", dtype, by_last_axis, Case("cube", (5, 5, 5)), x=lambda a: a["x"].transpose(1, 2))


@every_float
def test_ffn_with_a_part_amiss_fails(dtype):
    case = next(case for case in OPERATORS["ffn"].cases if case.name == "everything")
    for change in {"residual_is": "normed_input"}, {"down_proj_bias": None}, {"act_mode": "gelu"}, {"alpha": 1.0}:
        assert problem("ffn", dtype, case=case, **change), change


def test_ffn_with_the_tanh_gelu_fails_in_fp32(monkeypatch):
    operator = OPERATORS["ffn"]
    arguments = operator.arguments(Case("gelu", (21, 64, 256), act_mode="gelu"), torch.float32)
    with monkeypatch.context() as patch:
        activations = catalog.import_file(operator.folder / "spec.py").ACTIVATIONS
        patch.setitem(activations, "gelu", lambda h: torch.nn.functional.gelu(h, approximate="tanh"))
        wrong = operator.reference(**operator.named(arguments))
    assert not verify(operator, arguments, run=lambda outputs: outputs[0].copy_(wrong)).passed


def test_zeros_fail_where_every_value_is_small():
    assert problem("softmax", torch.float16, lambda out, right: out.zero_(), Case("wide", (4, 8192), x=lambda x: x / 3))


def test_storing_nothing_fails_where_nan_is_right():
    assert "nothing was written" in problem("softmax", torch.float32, lambda *_: None, Case("nan", (), x=[[torch.nan]]))


def test_linspace_must_end_exactly_and_keep_its_order():
    def nudge(index, toward):
        def spoil(out, right):
            out.copy_(right)
            out[index] = torch.nextafter(out[index], torch.tensor(toward))

        return spoil

    assert "an inexact end" in problem("linspace", torch.float32, nudge(-1, 99.0))
    assert "out of order" in problem(
        "linspace", torch.float32, nudge(9, 99.0), Case("flat", (99,), start=1, end=1 + 2e-7)
    )
