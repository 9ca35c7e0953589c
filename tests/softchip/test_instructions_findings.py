"""Findings that no PyPTO kernel is known to provoke, what is refused, and that no instruction goes untested."""

import re
from pathlib import Path

import pytest
import torch

pytest.importorskip("pypto")

from softchip.one_core import CALLS, F16, F32, I32, MTE2, MTE3, S, V, on_a_core
from tilebook.ascend import private, rules
from tilebook.errors import UnsupportedError
from tilebook.softchip import build

REFUSED = {"TMATMUL_MX": "MatmulMX"}  # each instruction, and the one operation of PyPTO's that uses it


def test_every_instruction_in_pyptos_headers_has_a_test_or_a_refusal():
    folder = private.library_folder() / "include" / "tileop"
    headers = "".join(path.read_text() for room in ("vector", "cube") for path in (folder / room).glob("*.h"))
    used = set(re.findall(r"pto::(T[A-Z][A-Z_0-9]+)\b", headers))
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_instructions_*.py"))
    tested = CALLS.keys() & set(re.findall(r'"(T[A-Z_0-9]+)"', tests))
    assert len(used) > 80 and used - tested == REFUSED.keys()
    assert set(REFUSED.values()) <= set(rules.ABSENT)


def test_an_operation_for_convolutions_or_several_chips_is_refused_by_name():
    for name in "TLoadConv", "ShmemPut":
        with pytest.raises(UnsupportedError, match=name):
            build.shared_object(f"void task() {{ TileOp::{name}(); }}")


@on_a_core
def test_what_belongs_to_later_chips_is_refused_by_name(core):
    vector, l1 = core.empty((16, 16), F16), core.empty((16, 16), F16, buffer="Mat", order="ColumnStrips")
    core.refuses("unsupported", "TF32", "tf32")
    core.refuses("unsupported", "vector buffer into L1", "TEXTRACT", l1, vector, n=[0, 0])
    core.refuses("unsupported", "TMOV", "TMOV", vector, core.empty((16, 16), F32, buffer="Acc"))


def steps(core):
    """Calls of each pipe on one tile."""
    (x,), tile, other = core.map(torch.ones(2, 8)), core.holding(torch.ones(2, 8), (2, 8)), core.empty((2, 8), F32)
    return {
        "load": lambda: core.attempt("TLOAD", tile, g=core.window(x)),
        "store": lambda: core.attempt("TSTORE", tile, g=core.window(x)),
        "use": lambda: core.attempt("TEXP", other, tile),
        "compute": lambda: core.attempt("TEXPANDS", tile, x=1),
        "peek": lambda: core.attempt("copy_word", n=[other.address, tile.address]),
    }


@on_a_core
def test_a_hazard_between_pipes_and_its_twin_with_the_flag(core):
    for first, second, pipes, words in [
        ("load", "use", (MTE2, V), "vector pipe reads bytes of the vector buffer that the load pipe"),
        ("use", "load", (V, MTE2), "load pipe writes bytes of the vector buffer that the vector pipe"),
        ("compute", "store", (V, MTE3), "may still be writing"),
        ("store", "compute", (MTE3, V), "may still be reading"),
        ("compute", "peek", (V, S), "scalar pipe reads"),
    ]:
        for flag in None, pipes[::-1], pipes:
            core.reset()
            step = steps(core)
            assert step[first]() is None
            for name in ("set_flag", "wait_flag") if flag else ():
                assert core.attempt(name, n=[*flag, 3]) is None
            finding = step[second]()
            assert finding is None if flag == pipes else finding.kind == "hazard" and words in finding.problem


@on_a_core
def test_a_flag_orders_only_what_came_before_it(core):
    step = steps(core)
    core.attempt("set_flag", n=[MTE2, V, 0])
    step["load"]()
    core.attempt("wait_flag", n=[MTE2, V, 0])
    assert step["use"]().kind == "hazard"


@on_a_core
def test_misused_flags(core):
    core.refuses("flag", "nothing has set", "wait_flag", n=[V, S, 0])
    core.run("set_flag", n=[V, S, 0])
    core.refuses("flag", "flag 0 from the vector pipe to the scalar pipe while", "set_flag", n=[V, S, 0])
    core.refuses("flag", "ends with flag 0", "end_task")
    a, b = (core.holding(torch.ones(2, 8, dtype=I32), (2, 8)) for _ in range(2))
    for name in "TROWEXPAND", "TSHL", "TSHR", "TDIVS", "TTRANS":  # these use that flag within themselves
        core.refuses("flag", "still set", name, a, b, b, x=1)
    core.run("wait_flag", n=[V, S, 0])
    core.run("end_task")


@on_a_core
def test_a_task_that_never_ends(core):
    core.refuses("endless", "had not ended", "spin", n=[core.result((1, 8), I32).address], seconds=0.05)


@on_a_core
def test_a_tile_outside_its_buffer_or_off_its_alignment(core):
    end = 192 << 10
    core.run("TEXPANDS", core.empty((1, 8), F32, at=end - 32))
    core.refuses("buffer", f"to {end + 32} of the vector buffer", "TEXPANDS", core.empty((2, 8), F32, at=end - 32))
    core.refuses("alignment", "byte 16", "TEXPANDS", core.empty((1, 8), F32, at=16))
    core.refuses("buffer", "reads bytes -4", "copy_word", n=[core.local, core.local - 4])


@on_a_core
def test_the_scalar_unit_is_held_to_its_tensors(core):
    x, out = core.map(torch.arange(4, dtype=I32), torch.zeros(4, dtype=I32))
    core.run("copy_word", n=[out.address, x.address + 12])
    assert out.tolist() == [3, 0, 0, 0]
    core.refuses("outside", "reads 4 bytes past the end of `tensor0`", "copy_word", n=[out.address, x.address + 16])
    core.refuses("outside", "writes 4 bytes before the start of `tensor1`", "copy_word", n=[out.address - 4, x.address])
    core.run("end_task")
    core.run("copy_word", n=[out.address, core.empty((1, 8), I32).address])
    core.refuses("unwritten", "4 bytes of `tensor1`", "end_task")
