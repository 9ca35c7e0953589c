"""emu gives the values of the code that PyPTO generates: op by op, and on random programs with tails."""

import inspect
import random

import pypto
import pytest
import torch

from emu import expressions
from emu.support import ROWS, assert_same, load, on_chip, run_both
from tilebook.emu.tile import OPERATIONS
from tilebook.errors import KernelError

# 13 rows leave a last tile of 5.
GROUPS = {
    f"{name} {start}": (group[start : start + 40], 13)
    for name, group in expressions.WITH_TAILS.items()
    for start in range(0, len(group), 40)
}
GROUPS["whole tiles"] = expressions.WHOLE_TILES, expressions.TILE
POLYNOMIALS = {"pypto.sin(x)": 2e-6, "pypto.cos(x)": 2e-6}  # how far PyPTO's own are from the true values


def results(folder, sources, rows):
    ours, theirs = run_both(*expressions.build(folder, sources, rows))
    return zip(sources, ours[-len(sources) :], theirs[-len(sources) :], strict=True)


@pytest.mark.parametrize("group", GROUPS)
def test_each_operation(group, tmp_path):
    for source, mine, wanted in results(tmp_path, *GROUPS[group]):
        assert_same(mine, wanted, source, POLYNOMIALS.get(source, 0.0))


def test_what_pypto_compiles_wrongly_shows_in_the_values(tmp_path):
    for source, mine, theirs in results(tmp_path, expressions.MISCOMPILED, 13):
        assert (mine.double() - theirs.double()).abs().max() > 0.5, source


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("pypto.topk(h, 8)[0]", "not for fp16"),
        ("pypto.matmul(cube(tall, 32), flat, DT_FP32, extend_params={'bias_tensor': row})", "24 deep"),
        ("pypto.cast(pypto.view(wide(x), dtype=DT_INT8), DT_FP16)", "the load pipe may still be writing"),
        ("slice_of_long_rows(x[0:4, 0:1])", "first 256 bytes"),
    ],
)
def test_what_the_chip_would_get_wrong_is_a_finding(source, words, tmp_path):
    kernel, tensors = expressions.build(tmp_path, [source], 8)
    with pytest.raises(KernelError, match=words):
        on_chip(kernel, *tensors)


# These write to a tensor in memory, and take no computed tile.
IN_PLACE = """
import pypto

@pypto.frontend.jit
def kernel(rows: pypto.Tensor(), picks: pypto.Tensor(), slots: pypto.Tensor(),
           put: pypto.Tensor(), added: pypto.Tensor(), cache: pypto.Tensor()):
    pypto.set_vec_tile_shapes(8)
    pypto.index_put_(put, (picks,), rows)
    pypto.index_put_(added, (picks,), rows, True)
    pypto.set_vec_tile_shapes(8, 16)
    cache.move(pypto.scatter_update(cache, -2, slots, rows))
"""


def test_operations_that_write_in_place(tmp_path):
    _, static = expressions.inputs(8)
    tensors = [static["flat"][:4], static["picks"], static["slots"].view(4, 1), *[static["w"]] * 3]
    ours, theirs = run_both(load(tmp_path, IN_PLACE), tensors)
    for mine, wanted in zip(ours[3:], theirs[3:], strict=True):
        assert torch.equal(mine, wanted) and (wanted != static["w"]).any(1).sum() == 4


def test_every_operation_of_pypto_is_emulated_or_refused_and_is_compared_here():
    public = {
        name
        for name, function in inspect.getmembers(pypto, inspect.isfunction)
        if function.__module__.startswith("pypto.op") and name not in ("convert_to_element", "get_scatter_mode")
    }
    composed_by_pypto = {name for name in public if getattr(pypto, name).__module__ == "pypto.operator"}
    assert public - composed_by_pypto - OPERATIONS.keys() == set()
    compared = IN_PLACE + " ".join(source for sources, _ in GROUPS.values() for source in sources)
    tested_elsewhere = {
        "assemble",
        "min",
        "max",
        "conv",
        "scaled_mm",
        "pass_verify_print",
        "pass_verify_save",
    }
    missing = {name for name in public if f"pypto.{name}(" not in compared and f"pypto.{name}," not in compared}
    assert missing == tested_elsewhere


# Each is exact in fp32, or is one correctly rounded step, so a difference cannot hide in rounding.
STEPS = [
    "{a} + {b}",
    "{a} - {b} * 0.5",
    "pypto.clip({a} * {b}, -8.0, 8.0)",
    "{a} / (pypto.abs({b}) + 1.0)",
    "pypto.maximum({a}, {b})",
    "pypto.where({a} - {b} > 0.0, {a}, -1.0)",
    "{a} - pypto.amax({b}, 1, True)",
    "{a} + pypto.amin({b}, 0, True)",
    "{a} - pypto.sum(pypto.floor({b}), {axis}, True)",
    "{a} + pypto.amax(pypto.fillpad({b}), {axis}, True)[0:1, 0:1].expand_clone([1, C], valid_shape=[1, valid[1]])",
    "pypto.cast(pypto.cast({a}, pypto.DT_{half}), pypto.DT_FP32)",
    "pypto.transpose(pypto.transpose({a}, 0, 1) * 2.0, 0, 1)",
    "pypto.tril({a}, i - j)",
    "pypto.view({a} + {b}, [R, C], [0, 0]) + 0.0",
]
CONDITIONS = ["pypto.is_loop_begin(j)", "pypto.is_loop_end(i)", "(i + j) % 2 == 0", "valid[0] < R"]


def random_program(seed):
    rng = random.Random(seed)
    names = ["a", "b"]

    def step():
        operands = {"a": rng.choice(names[-3:]), "b": rng.choice(names)}
        return rng.choice(STEPS).format(**operands, axis=rng.randrange(2), half=rng.choice(["FP16", "BF16"]))

    lines = []
    for number in range(rng.randint(3, 7)):
        lines.append(f"t{number} = {step()}")
        names.append(f"t{number}")
    body = "\n            ".join(lines)
    tile = rng.choice([4, 8]), rng.choice([8, 16])
    shape = [size * rng.randint(1, 2) + rng.randint(1, size - 1) for size in tile]
    source = f"""
import pypto
R, C = {tile}

@pypto.frontend.jit
def kernel(x: {ROWS}, y: {ROWS}, out: {ROWS}, peaks: {ROWS}):
    pypto.set_vec_tile_shapes(R, C)
    rows, columns = x.shape
    for i in pypto.loop((rows + R - 1) // R):
        peak = pypto.tensor([R, 1], pypto.DT_FP32)
        for j in pypto.loop((columns + C - 1) // C):
            valid = [(rows - i * R).min(R), (columns - j * C).min(C)]
            a = pypto.view(x, [R, C], [i * R, j * C], valid_shape=valid)
            b = pypto.view(y, [R, C], [i * R, j * C])
            {body}
            if {rng.choice(CONDITIONS)}:
                result = {step()}
            else:
                result = {step()}
            pypto.assemble(result, [i * R, j * C], out)
            highest = pypto.amax(result, 1, True)
            if pypto.is_loop_begin(j):
                peak[:] = highest
            else:
                peak[:] = pypto.maximum(pypto.view(peak, [R, 1], [0, 0], valid_shape=[valid[0], 1]), highest)
            if pypto.is_loop_end(j):
                pypto.assemble(peak * 1.0, [i * R, 0], peaks)
"""
    return source, shape


@pytest.mark.parametrize("seed", range(20))
def test_random_program_with_tails(seed, tmp_path):
    source, shape = random_program(seed)
    x, y = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    outputs = torch.full(shape, torch.nan), torch.full((shape[0], 1), torch.nan)
    ours, theirs = run_both(load(tmp_path, source), [x, y, *outputs])
    for mine, wanted in zip(ours, theirs, strict=True):
        assert wanted.isfinite().all(), source
        assert torch.equal(mine, wanted), source
