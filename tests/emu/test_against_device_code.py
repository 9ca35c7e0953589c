"""emu gives the values of PyPTO's own interpreter: op by op, and on random programs with tails."""

import inspect
import random

import pypto
import pytest
import torch

from emu import expressions
from emu.support import ROWS, assert_same, load, run_both
from tilebook.emu.tile import OPERATIONS

# 13 rows leave a last tile of 5.
GROUPS = {name: (group, 13) for name, group in expressions.WITH_TAILS.items()}
GROUPS["whole tiles"] = expressions.WHOLE_TILES, expressions.TILE


@pytest.mark.parametrize("group", GROUPS)
def test_each_operation(group, tmp_path):
    sources, rows = GROUPS[group]
    ours, theirs = run_both(*expressions.build(tmp_path, sources, rows))
    for source, mine, wanted in zip(sources, ours[-len(sources) :], theirs[-len(sources) :], strict=True):
        assert_same(mine, wanted, source)


def test_every_operation_of_pypto_is_emulated_or_refused_and_is_compared_here():
    public = {
        name
        for name, function in inspect.getmembers(pypto, inspect.isfunction)
        if function.__module__.startswith("pypto.op") and name not in ("convert_to_element", "get_scatter_mode")
    }
    composed_by_pypto = {name for name in public if getattr(pypto, name).__module__ == "pypto.operator"}
    assert public - composed_by_pypto - OPERATIONS.keys() == set()
    compared = " ".join(source for sources, _ in GROUPS.values() for source in sources)
    tested_elsewhere = {
        "assemble",
        "min",
        "max",
        "mrgsort",
        "conv",
        "scaled_mm",
        "pass_verify_print",
        "pass_verify_save",
    }
    missing = {name for name in public if f"pypto.{name}(" not in compared and f"pypto.{name}," not in compared}
    assert missing == tested_elsewhere


# Each is exact in fp32, or is the same PyTorch call in both, so a difference cannot hide in rounding.
STEPS = [
    "{a} + {b}",
    "{a} - {b} * 0.5",
    "pypto.clip({a} * {b}, -8.0, 8.0)",
    "{a} / (pypto.abs({b}) + 1.0)",
    "pypto.maximum({a}, {b})",
    "pypto.where({a} > {b}, {a}, -1.0)",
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
