"""Reading the generated code: both releases' forms, and no silence about one that is unknown."""

import pytest

pytest.importorskip("pypto")

from tilebook.ascend import devicecode, rules
from tilebook.environment import versions
from tilebook.errors import UnsupportedError

SOURCE = """\
// funcHash: 7
int32_t __ubuf__ *UB_S0_E256 = (int32_t __ubuf__ *)get_imm(0x0);
using UBTileTensorI32 = TileTensor<int32_t, LocalLayout2Dim<8, 8>, Hardware::UB>;
UBTileTensorI32 ubTensor_0((uint64_t)UB_S0_E256);
TCompare<2, 0>(ubTensor_0, ubTensor_0, ubTensor_0);
"""


@pytest.mark.parametrize("source", [SOURCE, SOURCE.replace("__ubuf__ ", "").replace("E256", "E256_T")])
def test_the_buffers_size_is_found(source):
    code = devicecode.parse(source)
    assert code.buffer_bytes == 256 and [each.name for each in code.instructions] == ["TCompare"]


@pytest.mark.parametrize(
    ("known", "unknown", "what"),
    [
        ("funcHash", "hash", "a task's hash"),
        ("UB_S0_E256 =", "vector_0 =", "the buffers' addresses"),
        ("Hardware::UB", "Place::UB", "the tiles' types"),
        ("TCompare", "pto::compare", "the tile operations"),
    ],
)
def test_a_form_that_is_not_known_is_refused(known, unknown, what):
    with pytest.raises(UnsupportedError, match=f"cannot find {what}"):
        devicecode.parse(SOURCE.replace(known, unknown))


def test_a_renamed_operation_keeps_its_rules(monkeypatch):
    monkeypatch.setattr(versions, "in_use", lambda: versions.V9_1)
    (breach,) = rules.breaches(devicecode.parse(SOURCE.replace("TCompare", "TCompareScalar")).instructions)
    assert breach.instruction.name == "TCompareScalar" and "tests equality" in breach.problem


@pytest.mark.parametrize(("used", "spills"), [(256, 0), (131_072, 1)])
def test_a_trip_through_memory_is_a_spill_only_if_the_buffer_can_be_full(used, spills):
    stored = SOURCE.replace("E256", f"E{used}") + (
        "using GMTileTensorI32 = TileTensor<__gm__ int32_t, DynLayout2Dim, Hardware::GM>;\n"
        "GMTileTensorI32 gmTensor_1((__gm__ int32_t*)GMStackBase);\n"
        "TStore(gmTensor_1, ubTensor_0);\n"
    )
    assert devicecode.parse(stored).spills == spills
