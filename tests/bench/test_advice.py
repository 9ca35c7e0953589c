"""What `bench` and the spill warning say about a slow kernel. Each test follows the advice, and the kernel gains."""

import inspect
import re

import pytest
import torch

pytest.importorskip("pypto")

import pypto

from tilebook.ascend import costmodel
from tilebook.ascend.compiler import KernelCall
from tilebook.bench import idle, stages
from tilebook.tiles import merge_tiles, to_fp32

NPU = {"run_mode": pypto.RunMode.NPU}


def launch_of(kernel, *args):
    return costmodel.model([KernelCall(kernel, args, {})]).launches[0]


def gain(slow, fast):
    return slow.work_cycles / fast.work_cycles


@pypto.frontend.jit(runtime_options=NPU)
def exponentials(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]), out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]), rows, tiles
):
    pypto.set_vec_tile_shapes(rows // tiles, x.shape[1])
    merge_tiles(tiles)
    for row in pypto.loop(0, x.shape[0], rows):
        pypto.assemble(pypto.exp(pypto.view(x, [rows, x.shape[1]], [row, 0])), [row, 0], out)


@pytest.mark.parametrize(
    ("shape", "slow", "fast", "cause", "evidence", "batches"),
    [
        ((144, 64), (1, 1), (3, 1), "too many tasks", "128 vector tasks", 2),
        ((48, 8192), (12, 6), (1, 1), "too few tasks", "4 vector tasks", 1),
        ((600, 4096), (12, 3), (15, 3), "an uneven last round", "50 vector tasks", 1),
    ],
)
def test_the_number_of_tasks(shape, slow, fast, cause, evidence, batches):
    x, out = torch.empty(shape), torch.empty(shape)
    before, after = launch_of(exponentials, x, out, *slow), launch_of(exponentials, x, out, *fast)
    found = idle.cause(before.graph)
    assert (found.name, len(before.graph.batches)) == (cause, batches) and found.evidence.startswith(evidence)
    assert gain(before, after) > 1.5 and idle.cause(after.graph).name != cause
    assert len(stages.of(before)) == 1


def column_sums(groups, rows, step, barrier=False, **options):
    @pypto.frontend.jit(runtime_options=NPU | options)
    def kernel(
        x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
        out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
        rows,
        step,
        barrier,
    ):
        pypto.set_vec_tile_shapes(step, 64)
        for group in pypto.loop(out.shape[0]):
            state = pypto.tensor([1, 64], pypto.DT_FP32)
            for row in pypto.loop(0, rows, step, submit_before_loop=barrier):
                part = pypto.sum(pypto.view(x, [step, 64], [group * rows + row, 0]), 0, True)
                if pypto.is_loop_begin(row):
                    state[:] = part * 1.0
                else:
                    state[:] = state + part
                if pypto.is_loop_end(row):
                    pypto.assemble(state * 1.0, [group, 0], out)

    return launch_of(kernel, torch.empty(groups * rows, 64), torch.empty(groups, 64), rows, step, barrier)


def test_a_chain_of_waits():
    before = column_sums(1, 64, 8)
    found = idle.cause(before.graph)
    assert (found.name, found.evidence) == ("a chain of waits", "8 tasks each wait for the one before")
    assert "larger blocks" in found.advice and gain(before, column_sums(1, 64, 32)) > 2


def test_small_batches():
    together = column_sums(24, 32, 8, stitch_function_max_num=128)
    assert idle.cause(together.graph).name != "small batches"
    for slow, word in (
        (column_sums(24, 32, 8), "stitch_function_max_num"),
        (column_sums(4, 32, 8, True), "submit_before"),
    ):
        found = idle.cause(slow.graph)
        assert found.name == "small batches" and word in found.advice and gain(slow, together) > 1.5


def unit_rows(shape, tile, scope=1, twice=False, **options):
    @pypto.frontend.jit(runtime_options=NPU | options)
    def kernel(
        x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
        again: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
        out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
        tile,
        scope,
        twice,
    ):
        pypto.set_vec_tile_shapes(1, tile)
        pypto.experimental.set_operation_options(combine_axis=True)
        for row in pypto.loop(x.shape[0]):
            pypto.set_pass_options(sg_set_scope=scope)
            block = to_fp32(pypto.view(x, [1, x.shape[1]], [row, 0]))
            length = pypto.sqrt(pypto.sum(block * block, 1, True))
            if twice:
                block = to_fp32(pypto.view(again, [1, x.shape[1]], [row, 0]))
            pypto.assemble(pypto.cast(block / length, out.dtype), [row, 0], out)

    x = torch.empty(shape, dtype=torch.bfloat16)
    return launch_of(kernel, x, x, torch.empty_like(x), tile, scope, twice)


def test_a_block_that_stays_live_across_its_reduction():
    shape = 1, 65536
    before, shrunk, advised = unit_rows(shape, 8192), unit_rows(shape, 4096), unit_rows(shape, 8192, twice=True)
    assert "with 262,144 of the buffer's 196,608 bytes, so no smaller tile will help" in before.spill_warning
    assert "Shrink" not in before.spill_warning and shrunk.spills > before.spills and gain(before, shrunk) < 1
    assert advised.spill_warning is None and advised.moved.total() <= before.moved.total() / 2


def test_tiles_that_are_too_large_beside_such_a_block_are_still_to_be_shrunk():
    before = unit_rows((1, 32768), 16384)
    assert int(re.search(r"Shrink the tile to (\d+)%", before.spill_warning)[1]) >= 50
    assert gain(before, unit_rows((1, 32768), 8192)) > 1


@pypto.frontend.jit(runtime_options=NPU)
def fused(
    x: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    between: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
):
    pypto.set_vec_tile_shapes(32, 32)
    pypto.set_cube_tile_shapes([32, 32], [32, 32], [32, 32])
    for _ in pypto.loop(1):
        product = pypto.matmul(x, x, pypto.DT_FP32)
        pypto.assemble(pypto.exp(product), [0, 0], between)
    for row in pypto.loop(0, 32, 16, name="ending"):
        pypto.assemble(halved_root(pypto.view(between, [16, 32], [row, 0])), [row, 0], out)


def halved_root(block):
    root = pypto.sqrt(block)
    return root * 0.5


def test_stages_are_named_by_loop_helper_and_line():
    def line(text):
        return next(n for n, each in enumerate(inspect.findsource(halved_root)[0], 1) if each.strip().startswith(text))

    launch = launch_of(fused, torch.empty(32, 32).half(), torch.empty(32, 32), torch.empty(32, 32))
    found = stages.of(launch)
    assert [(stage.name, stage.cores, len(stage.tasks)) for stage in found] == [
        (f"test_advice.py:{line('product =')}", "cube", 1),
        (f"test_advice.py:{line('product =') + 1}", "vector", 1),
        (f"ending: halved_root, test_advice.py:{line('root =')}-{line('return root')}", "vector", 2),
    ]
    end = max(task.end for task in launch.graph.tasks)
    assert sum(stages.shares(found)) == pytest.approx(end) == pytest.approx(launch.work_cycles, rel=0.02)
    (product,) = found[0].tasks
    assert sum(stages.occupancy(found[0], end, 40)) * end / 40 * 24 == pytest.approx(product.end - product.start)
    assert idle.cause(launch.graph).name == "a chain of waits"


def product_of(left, right):
    return pypto.matmul(left, right, left.dtype)


@pypto.frontend.jit(runtime_options=NPU)
def two_products(x: pypto.Tensor([pypto.STATIC, pypto.STATIC]), out: pypto.Tensor([pypto.STATIC, pypto.STATIC])):
    pypto.set_vec_tile_shapes(32, 32)
    pypto.set_cube_tile_shapes([32, 32], [32, 32], [32, 32])
    out[:] = product_of(pypto.exp(product_of(x, x)), x)


def test_two_calls_of_a_helper_are_two_stages_until_there_are_too_many(monkeypatch):
    launch = launch_of(two_products, torch.empty(32, 32).half(), torch.empty(32, 32).half())
    for most, cores in (3, ["cube", "vector", "cube"]), (2, ["cube", "vector"]), (1, ["cube and vector"]):
        monkeypatch.setattr(stages, "MOST_STAGES", most)
        assert [stage.cores for stage in stages.of(launch)] == cores


def test_iterations_that_wait_for_room_for_their_temporaries():
    shape = 40, 4096
    before = unit_rows(shape, 2048, scope=-1)
    found = idle.cause(before.graph)
    assert found.name == "small batches" and "stitch_function_max_num" in found.advice
    assert gain(before, unit_rows(shape, 2048, scope=-1, stitch_function_max_num=128)) > 1.2
