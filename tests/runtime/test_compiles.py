"""The kernels that a chip would compile are counted, and an argument that keeps causing them is named."""

import warnings

import pypto
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilebook import ops
from tilebook.ascend import compiles
from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.emu import KernelWarning, run_kernel
from tilebook.hosting import host_kernels


def rows():
    return pypto.Tensor([pypto.DYNAMIC, pypto.STATIC])


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def scale(x: rows(), out: rows(), lr=1.0, step=1, block=4):
    for row in pypto.loop(0, x.shape[0], block):
        pypto.assemble(pypto.view(x, [block, x.shape[1]], [row, 0]) * lr, [row, 0], out)


def call(height=4, width=8, dtype=torch.float32, **options):
    scale(torch.ones(height, width, dtype=dtype), torch.empty(height, width, dtype=dtype), **options)


def warned_by(calls):
    with warnings.catch_warnings(record=True) as caught, host_kernels():
        warnings.simplefilter("always")
        for options in calls:
            call(**options)
    return [str(warning.message) for warning in caught]


def test_a_static_size_a_dtype_and_an_options_text_cause_a_compile_and_nothing_else_does():
    changes = [{}, {}, {"height": 9}, {"width": 16}, {"dtype": torch.half}, {"lr": 1}, {"lr": 1.0}, {"width": 16}]
    counts = []
    for change in changes:
        with host_kernels(), compiles.counting() as compiled:
            call(**change)
        counts.append(len(compiled))
    assert counts == [1, 0, 0, 1, 1, 1, 0, 0]


def test_the_tracker_counts_each_calls_compiles(cpu):
    with ops.track() as calls:
        for width in 40, 40, 48:
            ops.rms_norm(torch.ones(3, width), torch.ones(width))
    assert [each.compiles for each in calls] == [1, 0, 1]


@pytest.mark.parametrize(("gradients", "count"), [(False, 1), (True, 2)])
def test_a_checks_row_counts_its_own_kernels_whatever_came_before(gradients, count, cpu):
    operator = catalog.shipped("activation", "silu")
    case = next(case for case in operator.cases if case.quick)
    for _ in range(2):
        assert runner.check(operator, case, case.dtypes[0], "emu", cpu, gradients=gradients)["compiles"] == count


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (lambda n: {"lr": 1 / (n + 1)}, "`lr`"),
        (lambda n: {"lr": 1 / (n // 2 + 1), "block": 2 + n % 2}, "`lr`"),
        (lambda n: {"lr": 1 / (n + 1), "step": n}, "`lr` and `step`"),
        (lambda n: {"width": n + 1}, "axis 1 of `x` and axis 1 of `out`"),
    ],
    ids=["a rate", "beside two tilings", "two at once", "a static axis"],
)
def test_one_warning_names_what_keeps_causing_compiles(options, named):
    (message,) = warned_by(map(options, range(70)))
    assert f"new values of {named} have" in message and "[recompile]" in message and "test_compiles.py" in message


@given(st.lists(st.tuples(st.integers(1, 40), st.sampled_from([8, 16, 24, 64]), st.sampled_from([0.5, 1.0, 2.0]))))
def test_any_mix_of_a_few_values_is_silent(calls):
    assert warned_by({"height": height, "width": width, "lr": lr} for height, width, lr in calls) == []


def test_an_operator_warns_and_a_check_does_not(cpu):
    x = torch.ones(4, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for n in range(20):
            run_kernel(scale, (x, torch.empty_like(x), n / 64), {})
    with pytest.warns(KernelWarning, match="`eps`"):
        for n in range(1, 20):
            ops.rms_norm(x, x[0], n / 64)


ON_A_BOX = """
import torch, torch_npu
from tilebook import ops

x = torch.ones(4, 8).npu()
with ops.track() as calls:
    for n in range(24):
        ops.rms_norm(x, x[0], 1 / (n // 2 + 1))
print(*[call.compiles for call in calls[:4]], calls[0].workspace_bytes)
"""


def test_a_box_counts_and_warns_too(box):
    done = box.python("-c", ON_A_BOX)
    assert done.stdout == "1 0 1 0 0\n", done.text
    assert done.stderr.count("RecompileWarning: new values of `eps`") == 1
