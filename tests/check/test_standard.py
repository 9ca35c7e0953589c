"""The sliced, transposed and empty cases that every operator gets."""

import pytest
import torch

from cache_sample import write_cache
from tilebook.check import runner, selection
from tilebook.check.standard import cases_of
from tilebook.contract import catalog
from tilebook.spec import ArgumentError, Case, Operator, exact

pytestmark = pytest.mark.usefixtures("cpu")


def rows(folder):
    chosen = selection.checks(catalog.operators(folder), "emu", dtype="fp32")
    return {one.case.name: runner.check(*one, "emu", torch.device("cpu")) for one in chosen}


def operator(infer=lambda x, y: x.new_empty(x.shape), reference=lambda x, y: x + y, cases=(), **fields):
    def example(shape, dtype, size=1.0):
        return {"x": size * torch.randn(shape).to(dtype), "y": torch.randn(shape).to(dtype)}

    cases = [Case("first", (3, 5), quick=True), *cases]
    return Operator(infer=infer, reference=reference, bound=exact, cases=cases, **{"example": example} | fields)


def names(operator):
    return [case.name for case in cases_of(operator)]


def test_they_have_the_first_cases_values_in_other_layouts():
    add = operator()
    first, sliced, transposed, empty = (add.arguments(case, torch.float32) for case in cases_of(add))
    assert all(map(torch.equal, (*sliced, *transposed), 2 * first))
    assert [x.stride() for x in (*sliced, *transposed)] == [(12, 1), (12, 1), (1, 3), (1, 3)]
    assert empty[0].shape == (0, 5)
    assert torch.equal(add.arguments(cases_of(add)[1].with_settings({"size": 2.0}), torch.float32)[0], 2 * first[0])


def test_a_specs_own_case_of_that_name_wins():
    own = Case("sliced", (2, 2))
    assert [case for case in cases_of(operator(cases=[own])) if case.name == "sliced"] == [own]


def test_what_the_spec_refuses_or_cannot_answer_is_left_out():
    def infer(x, y):
        if not y.is_contiguous():
            raise ArgumentError("y: expected a contiguous tensor")
        return x.new_empty(x.shape)

    picky = operator(infer, lambda x, y: x + y.max())
    assert names(picky) == ["first", "sliced", "transposed"]
    assert [x.is_contiguous() for x in picky.arguments(cases_of(picky)[1], torch.float32)] == [False, True]
    no_tensors = operator(lambda n: torch.empty(n), lambda n: torch.ones(n), example=lambda shape, _: {"n": 4})
    assert names(no_tensors) == ["first"]


def test_a_launch_may_refuse_them(own_sample):
    found = rows(own_sample("picky", before="if not x.is_contiguous(): raise UnsupportedError('no gaps')"))
    assert (found["sliced"]["passed"], found["sliced"]["notes"]) == (True, ["refused: no gaps"])


def test_a_launch_that_ignores_strides_fails(own_sample):
    found = rows(own_sample("careless", before="x = x.as_strided(x.shape, x.new_empty(x.shape).stride())"))
    assert [name for name, row in found.items() if not row["passed"]] == ["sliced", "transposed"]
    assert "The check adds this case" in found["sliced"]["problem"]


def test_a_write_in_place_that_goes_to_a_copy_fails(tmp_path):
    assert all(row["passed"] for row in rows(write_cache(tmp_path / "right")).values())
    file = write_cache(tmp_path / "lost") / "lost.py"
    file.write_text(file.read_text().replace("cache.copy_(dense)", "pass"))
    assert [name for name, row in rows(file.parent).items() if not row["passed"]] == ["sliced", "transposed"]
