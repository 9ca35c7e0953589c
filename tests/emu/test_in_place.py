"""Updates in place: one torch tensor is passed as an input and as an output."""

import re
import textwrap
import warnings
from pathlib import Path

import pypto
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from emu.support import ROWS, load, run
from tilebook import ops
from tilebook.emu import KernelFault, KernelWarning
from tilebook.hosting import host_kernels

X = torch.arange(128.0).view(16, 8) / 64
HEAD = f"""\
import pypto
@pypto.frontend.jit
def kernel(x: {ROWS}, out: {ROWS}, other: {ROWS}, shift=0):
    kept, _ = pypto.tensor([16, 8], pypto.DT_FP32), pypto.set_vec_tile_shapes(2, 8)
    for r in pypto.loop(0, x.shape[0], 8):
        t = pypto.view(x, [8, 8], [r, 0])
"""
SECOND_LOOP = "for s in pypto.loop(0, x.shape[0], 8{}):\n    pypto.assemble({}, [s, 0], {})"


def kernel_of(folder, body, after=""):
    """`body` starts on line 7, inside the loop."""
    return load(folder, f"{HEAD}{textwrap.indent(body, ' ' * 8)}\n{textwrap.indent(after, ' ' * 4)}\n")


def in_place(kernel):
    x = X.clone()
    return [found for found in run(kernel, x, x, torch.zeros_like(X)) if found.kind != "unwritten"], x


STORE = "pypto.assemble({}, [r, 0], out)".format
KEEP = "pypto.assemble({}, [r, 0], other)".format
SOUND = {
    "elementwise": (STORE("t * t + t"), "", X * X + X),
    "a copy": (STORE("t"), "", X),
    "softmax": (STORE("pypto.softmax(t, -1)"), "", X.softmax(-1)),
    "through a reshape": (STORE("pypto.reshape(pypto.reshape(t, [8, 2, 4]) * 2.0, [8, 8])"), "", 2 * X),
    "two results in a chain": (f"a = t * 2.0\n{KEEP('a')}\n{STORE('a + t')}", "", 3 * X),
    "halves": ("out[r : r + 8, 0:4] = t[:, 0:4] * 2.0\nout[r : r + 8, 4:8] = t[:, 4:8] * 2.0", "", 2 * X),
    "a later loop that waits for the data": (
        "pypto.assemble(t * 2.0, [r, 0], kept)",
        SECOND_LOOP.format("", "pypto.view(kept, [8, 8], [s, 0]) + 1.0", "out"),
        2 * X + 1,
    ),
    "a later loop that waits for all": (
        KEEP("t * 2.0"),
        SECOND_LOOP.format(", submit_before_loop=True", "pypto.zeros(8, 8)", "out"),
        0 * X,
    ),
    "an inner loop that writes the input itself": (
        "a = t * 2.0\nfor _ in pypto.loop(1):\n    pypto.assemble(a + 1.0, [r, 0], x)",
        "",
        2 * X + 1,
    ),
    "a list of parts": ("pypto.assemble([(t * 2.0, [r, 0])], x)", "", 2 * X),
}
RACES = {
    "a later iteration's block": (STORE("t + pypto.view(x, [8, 8], [8, 0])"), "", 7),
    "an earlier iteration's block": (STORE("t + pypto.view(x, [8, 8], [0, 0])"), "", 7),
    "two results of one read": (f"{KEEP('pypto.exp(t)')}\n{STORE('t * 2.0')}", "", 8),
    "a second result, after the write": (f"{STORE('t * 2.0')}\n{KEEP('pypto.exp(t)')}", "", 8),
    "swapped halves": ("out[r : r + 8, 0:4] = t[:, 4:8] * 2.0\nout[r : r + 8, 4:8] = t[:, 0:4] * 2.0", "", 8),
    "a later loop": (KEEP("t * 2.0"), SECOND_LOOP.format("", "pypto.zeros(8, 8)", "out"), 9),
    "a later loop, with one name": (KEEP("t * 2.0"), SECOND_LOOP.format("", "pypto.zeros(8, 8)", "x"), 9),
    "two writes": (STORE("pypto.ones(8, 8)"), SECOND_LOOP.format("", "pypto.zeros(8, 8)", "x"), 9),
}
UNPROVEN = {
    "a transpose": (STORE("pypto.transpose(t, 0, 1)"), ""),
    "a row that is spread": (STORE("t - t[0:1, :]"), ""),
    "results that meet later": (f"a = t * 2.0\n{STORE('a')}\n{KEEP('pypto.exp(t) + a')}", ""),
    "a gather": (STORE("pypto.gather(t, 1, pypto.full([8, 8], 0, pypto.DT_INT32))"), ""),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_update_is_silent_and_right(name, tmp_path):
    body, after, wanted = SOUND[name]
    found, x = in_place(kernel_of(tmp_path, body, after))
    assert found == []
    torch.testing.assert_close(x, wanted)


@pytest.mark.parametrize("name", RACES)
def test_a_race_is_a_fault_by_line(name, tmp_path):
    body, after, line = RACES[name]
    with pytest.raises(KernelFault, match=rf"kernel_0.py:{line}: this .* of `\w+`, and \S+:\d+ .*\[race\]"):
        in_place(kernel_of(tmp_path, body, after))


@pytest.mark.parametrize("name", UNPROVEN)
def test_an_order_that_depends_on_the_tasks_warns(name, tmp_path):
    found, _ = in_place(kernel_of(tmp_path, *UNPROVEN[name]))
    assert [warning.kind for warning in found] == ["aliasing"]


@pytest.fixture(scope="module")
def doubling(tmp_path_factory):
    return kernel_of(tmp_path_factory.mktemp("doubling"), STORE("t * 2.0"))


@given(shift=st.integers(-20, 20))
def test_tensors_that_overlap_are_silent_only_where_they_coincide(doubling, shift):
    memory = torch.ones(56, 8)
    x, out = memory[20:36], memory[20 + shift : 36 + shift]
    try:
        found = {warning.kind for warning in run(doubling, x, out, X)} - {"unwritten"}
    except KernelFault as fault:
        found = {fault.kind}
    assert found == (set() if shift == 0 or abs(shift) >= 16 else {"race"})


def test_after_a_barrier_one_argument_reads_what_was_written_through_the_other():
    @pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
    def powers(x: pypto.Tensor([pypto.STATIC, pypto.STATIC]), new_x: pypto.Tensor([pypto.STATIC, pypto.STATIC])):
        pypto.set_vec_tile_shapes(1, 8)
        for row in pypto.loop(3):
            for _ in pypto.loop(1, submit_before_loop=True):
                pypto.assemble(pypto.view(x, [1, 8], [row, 0]) * 2.0, [row + 1, 0], new_x)

    x = torch.ones(4, 8)
    with warnings.catch_warnings(), host_kernels(allow_partial=True):
        warnings.simplefilter("error")
        powers(x, x)
    assert x[:, 0].tolist() == [1, 2, 4, 8]


def test_a_program_is_only_warned_of_a_race_and_gets_its_values(tmp_path):
    kernel, x = kernel_of(tmp_path, *RACES["a later iteration's block"][:2]), X.clone()
    with pytest.warns(KernelWarning) as caught, host_kernels():
        kernel(x, x, X)
    assert "race" in [warning.message.kind for warning in caught]
    assert torch.equal(x, X + X[8:].repeat(2, 1))
    with pytest.warns(KernelWarning) as caught:
        ops.Plan(ops.silu, X, kernel_map={"cpu": lambda out, x: kernel(out.copy_(x), out, X)})(X)
    assert "race" in [warning.message.kind for warning in caught]
    with pytest.raises(KernelFault, match=r"\[race\]"), host_kernels(lenient=False, ignore=["unwritten"]):
        kernel(x, x, X)


def test_the_manuals_way_is_silent_and_the_cycle_leads_to_it(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/pitfalls.md").read_text(), re.DOTALL)
    (source,) = [f"import pypto\n{block}" for block in blocks if "def descend(" in block]
    source, _, call = source.rpartition("\n\n")
    names = {"param": X[:13].clone(), "grad": torch.ones(13, 8)}
    with warnings.catch_warnings(), host_kernels():
        warnings.simplefilter("error")
        exec(call, {"descend": load(tmp_path, f"{source}\nkernel = descend"), **names})
    torch.testing.assert_close(names["param"], X[:13] - 0.01)
    cyclic = load(tmp_path, source.replace("0], new_param)", "0], param)") + "\nkernel = descend")
    with pytest.raises(KernelFault, match=r"(?s)\[cycle\].*`new_param`.*pass the same torch tensor for both"):
        run(cyclic, X.clone(), X, X.clone())
