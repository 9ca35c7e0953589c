"""Kernels that emu computes rightly, and that PyPTO 0.2.0 gets wrong on the chip. `# <-` marks the line to name."""

import re
import textwrap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from emu.support import ROWS, load, on_chip, run
from tilebook.emu import KernelFault, KernelWarning, unrolling
from tilebook.errors import KernelError
from tilebook.hosting import host_kernels

X = torch.arange(192.0).view(24, 8)
HEAD = f"""\
import pypto
def block(x, i):
    return pypto.view(x, [8, 8], [i * 8, 0], valid_shape=[8, 8])
@pypto.frontend.jit
def kernel(x: {ROWS}, count: pypto.Tensor(), room: {ROWS}, out: {ROWS}):
    pypto.set_vec_tile_shapes(8, 8)
    n = x.shape[0] // 8
"""
DOUBLE = "pypto.assemble(block(x, i) * 2.0, [i * 8, 0], out)"
TWO_TEMPORARIES = """
    a = pypto.tensor([n * 8, 8], pypto.DT_FP32)
    b = {}  # <-
    for i in pypto.loop(n):
        pypto.assemble(block(x, i) * 3.0, [i * 8, 0], a)
        pypto.assemble(block(x, i) * 1.0, [i * 8, 0], b)
    for i in pypto.loop(n, submit_before_loop=True):
        pypto.assemble(block(a, i) - block(b, i), [i * 8, 0], out)
"""
WRITE_COUNT = "for _ in pypto.loop(1):\n    pypto.assemble(pypto.full([1, 8], 3, pypto.DT_INT32), [0, 0], count)\n"
FAULTS = {
    "an unroll that overshoots": ("unroll", f"for i in pypto.loop(n, unroll_list=[2]):  # <-\n    {DOUBLE}"),
    "an overshoot that only writes": (
        "unroll",
        f"for i in pypto.loop(n):\n    {DOUBLE}\n"
        "for i in pypto.loop(n, unroll_list=[4]):  # <-\n    pypto.assemble(pypto.zeros(8, 8), [i * 8, 0], room)",
    ),
    "an overshoot that changes a sum": (
        "unroll",
        """
        total = pypto.zeros(8, 8)
        for i in pypto.loop(n, unroll_list=[2]):  # <-
            total[:] = total + 1.0
        for i in pypto.loop(n):
            pypto.assemble(block(x, i) * (total - 1.0), [i * 8, 0], out)
        """,
    ),
    "an unroll that does not start at 0": (
        "unroll",
        "for j in pypto.loop(1, n + 1, unroll_list=[8, 1]):  # <-\n    i = j - 1\n    " + DOUBLE,
    ),
    "two temporaries": ("temporaries", TWO_TEMPORARIES.format("pypto.tensor([n * 8, 8], pypto.DT_FP32)")),
    "a count that the launch writes": (
        "scheduler",
        f"{WRITE_COUNT}for i in pypto.loop(count[0, 0], submit_before_loop=True):  # <-\n    {DOUBLE}",
    ),
    "an offset that the launch writes": (
        "scheduler",
        f"{WRITE_COUNT}for j in pypto.loop(n):\n    i = j * count[0, 0] // 3  # <-\n    {DOUBLE}",
    ),
}
SOUND = {
    "an unroll that divides the count": f"for i in pypto.loop(n, unroll_list=[3]):\n    {DOUBLE}",
    "an unroll with a remainder": f"for i in pypto.loop(n, unroll_list=[2, 1]):\n    {DOUBLE}",
    "a last size that divides what is left": f"for i in pypto.loop(n, unroll_list=[4, 3]):\n    {DOUBLE}",
    "an overshoot with empty valid shapes": """
        for i in pypto.loop(n, unroll_list=[2]):
            pypto.assemble(pypto.view(x, [8, 8], [i * 8, 0]) * 2.0, [i * 8, 0], out)
        """,
    "one temporary": TWO_TEMPORARIES.format("room"),
    "a count that is written after it is read": f"for i in pypto.loop(count[0, 0] + n):\n    {DOUBLE}\n{WRITE_COUNT}",
}


def kernel_of(folder, body):
    """With the line that is marked."""
    source = HEAD + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n"
    return load(folder, source), source[: source.find("# <-")].count("\n") + 1


def tensors():
    return X, torch.zeros(1, 8, dtype=torch.int32), torch.zeros_like(X), torch.zeros_like(X)


@pytest.mark.parametrize("name", FAULTS)
def test_it_is_a_fault_in_a_check_and_a_warning_beside_right_values_in_a_program(name, tmp_path):
    kind, body = FAULTS[name]
    kernel, line = kernel_of(tmp_path, body)
    with pytest.raises(KernelFault) as caught:
        run(kernel, *tensors())
    assert (caught.value.kind, caught.value.site.line) == (kind, line), str(caught.value)
    with pytest.warns(KernelWarning) as warned, host_kernels(ignore=["unwritten"]):
        kernel(*(given := tensors()))
    assert [each.message.kind for each in warned] == [kind]
    assert torch.equal(given[-1], 2 * X)


@pytest.mark.parametrize("name", ["an overshoot that changes a sum", "an unroll that does not start at 0"])
def test_the_device_code_is_wrong_indeed(name, tmp_path):
    """tests/softchip/test_traps.py has the plainer ones."""
    with pytest.raises((KernelError, AssertionError)):
        on_chip(kernel_of(tmp_path, FAULTS[name][1])[0], *(given := tensors()))
        assert torch.equal(given[-1], 2 * X)


@pytest.mark.parametrize("name", SOUND)
def test_its_sound_neighbour_is_silent(name, tmp_path):
    found = run(kernel_of(tmp_path, SOUND[name])[0], *(given := tensors()))
    assert [warning for warning in found if "never mentions" not in str(warning)] == []
    assert torch.equal(given[-1], 2 * X)


@pytest.mark.parametrize("line", ["for i in pypto.loop(made[0, 0]):", "if made[0, 0] > 0:"])
def test_control_flow_from_a_computed_tensor_does_not_compile(line, tmp_path):
    kernel, number = kernel_of(tmp_path, f"made = pypto.full([1, 8], 3, pypto.DT_INT32)\n{line}  # <-\n    pass")
    with pytest.raises(KernelFault, match=re.escape(f":{number}: the chip's scheduler")), host_kernels():
        kernel(*tensors())


@given(count=st.integers(0, 40), step=st.integers(1, 5), sizes=st.sets(st.integers(1, 8), min_size=1))
def test_a_loop_from_0_is_exact_with_1_in_its_list_and_else_goes_on_past_its_end(count, step, sizes):
    values = range(0, count, step)
    assert unrolling.indices(values, {*sizes, 1}) == list(values)
    made = unrolling.indices(values, sizes)
    assert made == list(range(0, len(made) * step, step)) and 0 <= len(made) - len(values) < min(sizes)
