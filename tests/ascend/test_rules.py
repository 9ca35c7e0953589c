"""The chip's rules, on the code that PyPTO generates. Each breach has a twin that the chip takes."""

import inspect
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pypto = pytest.importorskip("pypto")

from tilebook.ascend import devicecode, rules  # noqa: E402
from tilebook.ascend.compiler import KernelCall, compiled  # noqa: E402
from tilebook.ascend.devicecode import Instruction, Operand  # noqa: E402
from tilebook.errors import KernelError  # noqa: E402


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def kernel(a: pypto.Tensor([...]), b: pypto.Tensor([...]), out: pypto.Tensor([...]), body):
    pypto.set_vec_tile_shapes(*a.shape)
    pypto.set_cube_tile_shapes([32, 32], [32, 32], [32, 32])
    pypto.experimental.set_operation_options(combine_axis=True)
    out[:] = body(a, b)


def generated(body, dtype, out=None, shape=(32, 32), other=None):
    """The device code of `body`, and the line of its first breach."""
    tensors = [torch.zeros(size, dtype=each) for size, each in ((shape, dtype), (other or shape, dtype))]
    with compiled(KernelCall(kernel, (*tensors, torch.zeros(shape, dtype=out or dtype), body), {})) as result:
        code = devicecode.read(result.folder)
        breach = next(rules.breaches(code.instructions), None)
        return code, breach, breach and devicecode.source_line(result.folder, breach.instruction)


def divide(a, b):
    return a / b


def add(a, b):
    return a + b


def less(a, b):
    return pypto.lt(a, b)


def equal(a, b):
    return pypto.eq(a, b)


def add_ones(a, b):
    return a + pypto.full([32, 32], 1, a.dtype)


def multiply(a, b):
    return pypto.matmul(a, b, pypto.DT_FP32)


@pytest.mark.parametrize(
    ("body", "wrong", "twin", "words"),
    [
        (divide, {"dtype": torch.int32}, {"dtype": torch.bfloat16}, "not for int32"),
        (add, {"dtype": torch.int32, "other": (32, 1)}, {"other": None}, "with an [n, 1] operand"),
        (less, {"dtype": torch.int32, "out": torch.bool}, {"body": equal}, "tests equality"),
        (multiply, {"dtype": torch.int8, "out": torch.float32}, {"dtype": torch.float16}, "int32 sums as fp32"),
    ],
)
def test_a_breach_is_found_with_its_line_and_its_twin_has_none(body, wrong, twin, words):
    _, breach, line = generated(body, **wrong)
    assert words in breach.problem
    assert line == f"{__file__}:{inspect.getsourcelines(body)[1] + 1}"
    assert generated(**{"body": body, **wrong, **twin})[1] is None


def test_the_instructions_are_read_with_their_tiles():
    code, *_ = generated(add, torch.float16, shape=(8, 48))
    tile = Operand("fp16", "UB", (8, 48))
    assert [each.name for each in code.instructions] == ["TLoad", "TLoad", "TAdd", "TStore"]
    assert code.instructions[2].operands == (tile,) * 3
    assert code.spills == 0 and code.buffer_bytes in (2 * tile.nbytes, 3 * tile.nbytes)  # the sum may reuse an operand


def test_a_refusal_by_the_code_generator_gives_its_words():
    with pytest.raises(KernelError, match=r"could not generate device code: .*int16.* Cast after"):
        generated(add_ones, torch.int16)


def first_breach(name, *operands, options=()):
    return next(rules.breaches([Instruction(name, options, operands)]), None)


def tile(dtype, *shape, memory="UB"):
    return Operand(dtype, memory, shape or (8, 32))


@pytest.mark.parametrize("name", ["TCompare", "THypot"])
def test_some_operations_need_both_operands_in_tiles_of_one_shape(name):
    result, whole, row, scratch = tile("fp32"), tile("fp32", 8, 8), tile("fp32", 1, 8), tile("uint8", 64)
    assert "[8, 8] and [1, 8]" in first_breach(name, result, whole, row, scratch, options=("0", "0")).problem
    assert first_breach(name, result, whole, whole, scratch, options=("0", "0")) is None
    assert first_breach("TCompare", result, whole, scratch, options=("0", "0")) is None


DTYPES = st.sampled_from(list(rules.CASTS))


@given(DTYPES, DTYPES)
def test_the_fix_for_a_cast_is_a_route_that_the_chip_has(source, target):
    if source != target and (breach := first_breach("TCast", tile(target), tile(source))):
        route = [source, *breach.fix.removeprefix("go through ").rstrip(".").split(" and then "), target]
        assert not any(first_breach("TCast", tile(b), tile(a)) for a, b in itertools.pairwise(route))


@given(st.sampled_from(["fp32", "fp16", "int8"]), st.integers(1, 96), st.integers(4090, 4100))
def test_a_loaded_tile_has_whole_blocks_and_at_most_4095_rows(dtype, columns, rows):
    loaded = tile(dtype, rows, columns)
    is_legal = rows <= 4095 and columns * {"fp32": 4, "fp16": 2, "int8": 1}[dtype] % 32 == 0
    assert (first_breach("TLoad", loaded, Operand(dtype, "GM")) is None) == is_legal


@pytest.mark.parametrize(
    ("dtype", "shape", "transposed", "is_legal"),
    [
        ("fp16", (16, 16), "0", True),
        ("fp16", (8, 16), "0", False),
        ("int8", (16, 32), "0", True),
        ("int8", (16, 32), "1", False),
        ("fp32", (16, 8), "0", True),
        ("fp32", (16, 8), "1", False),
        ("int16", (16, 16), "0", False),
    ],
)
def test_the_cubes_operands_come_in_whole_blocks(dtype, shape, transposed, is_legal):
    operands = tile(dtype, 32, 32, memory="L0A"), tile(dtype, *shape, memory="L1")
    assert (first_breach("TExtract", *operands, options=(transposed,)) is None) == is_legal


@pytest.mark.parametrize(("task", "is_legal"), [("cube", False), ("other", True)])
def test_no_task_has_work_for_both_kinds_of_core(task, is_legal):
    operands = tuple(tile("fp32", 32, 32, memory=memory) for memory in ("L0C", "L0A", "L0B"))
    code = [Instruction("TMatmul", (), operands, task="cube"), Instruction("TExp", (), (tile("fp32"),) * 2, task=task)]
    assert (next(rules.breaches(code), None) is None) == is_legal


@pytest.mark.parametrize(
    ("rows", "columns", "pitch", "is_legal"),
    [(15, 1024, 1024, True), (16, 1024, 1024, False), (256, 64, 64, False), (8, 20, 24, False)],
)
def test_the_reductions_of_force_combine_axis_take_few_shapes(rows, columns, pitch, is_legal):
    options = "float", *map(str, (1, 1, rows, columns, 1, 1, rows, 1, rows, pitch, 8))
    assert (first_breach("Trowsumsinglecombine", Operand("fp32", "UB"), options=options) is None) == is_legal


def test_padding_cannot_be_filled_in_a_slice_of_a_wider_tile():
    assert "tile of its own" in first_breach("TFillPad", tile("fp32", 8, 32), tile("fp32", 8, 48)).fix
    assert first_breach("TPad", tile("fp32", 8, 48), tile("fp32", 8, 32)) is None
