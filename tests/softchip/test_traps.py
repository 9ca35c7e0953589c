"""Kernels that read well and are wrong in the code that PyPTO 0.2.0 generates, each beside its mended twin."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable

import pytest
import torch

pypto = pytest.importorskip("pypto")

from emu.support import on_chip  # noqa: E402
from tilebook.ascend import costmodel  # noqa: E402
from tilebook.ascend.compiler import KernelCall  # noqa: E402
from tilebook.errors import KernelError  # noqa: E402

ROWS = [pypto.DYNAMIC, pypto.STATIC]
FOUR_AXES = [pypto.DYNAMIC] * 4


def block_of(x, row, height=8):
    return pypto.view(x, [height, x.shape[1]], [row, 0], valid_shape=[pypto.min(x.shape[0] - row, height), x.shape[1]])


@pypto.frontend.jit
def two_temporaries(x: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS), room: pypto.Tensor(ROWS), mended):
    pypto.set_vec_tile_shapes(8, 32)
    doubled = pypto.tensor([x.shape[0], 32], pypto.DT_FP32)
    tripled = room if mended else pypto.tensor([x.shape[0], 32], pypto.DT_FP32)
    for row in pypto.loop(0, x.shape[0], 8):
        pypto.assemble(block_of(x, row) * 2.0, [row, 0], doubled)
    for row in pypto.loop(0, x.shape[0], 8):
        pypto.assemble(block_of(x, row) * 3.0, [row, 0], tripled)
    for row in pypto.loop(0, x.shape[0], 8, submit_before_loop=True):
        pypto.assemble(block_of(doubled, row) + block_of(tripled, row), [row, 0], out)


@pypto.frontend.jit
def column_into_a_wider_tensor(x: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS), mended):
    pypto.set_vec_tile_shapes(8, 32)
    pypto.experimental.set_operation_options(combine_axis=not mended)
    for row in pypto.loop(0, x.shape[0], 8):
        for column in pypto.loop(2):
            pypto.assemble(pypto.amax(block_of(x, row), -1, True) * 2.0, [row, column], out)


@pypto.frontend.jit
def reshape_of_a_tail(x: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS), mended):
    pypto.set_vec_tile_shapes(16, 16)
    for row in pypto.loop(0, x.shape[0], 8):
        valid = [16, pypto.min(x.shape[0] - row, 8)]
        turned = pypto.transpose(pypto.fillpad(block_of(x, row) * 1.0, "constant", 0.0), 0, 1)
        pairs = pypto.reshape(turned, [8, 16]) * 2.0
        if mended:
            back = pypto.full([16, 8], 1.0, pypto.DT_FP32, valid_shape=valid) * pypto.reshape(pairs, [16, 8])
        else:
            back = pypto.reshape(pairs, [16, 8], valid_shape=valid)
        pypto.assemble(pypto.transpose(back, 0, 1), [row, 0], out)


@pypto.frontend.jit
def broadcast_after_a_scatter(x: pypto.Tensor(ROWS), shifts: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS), mended):
    height = 2 if mended else 5
    for row in pypto.loop(0, x.shape[0], height):
        pypto.set_pass_options(sg_set_scope=1)
        pypto.set_vec_tile_shapes(height, 8)
        shift = block_of(shifts, row, height) * 1.0
        factor = pypto.exp(shift)
        first = pypto.cast(shift * 0.0, pypto.DT_INT32)
        pypto.set_vec_tile_shapes(2, 4096)
        powers = pypto.exp(pypto.cast(block_of(x, row, height), pypto.DT_FP32) - shift) * factor  # flag
        result = pypto.scatter(powers, 1, first, shift, reduce="add")
        pypto.assemble(pypto.cast(result, pypto.DT_BF16), [row, 0], out)


@pypto.frontend.jit
def read_in_a_later_loop(x: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS), room: pypto.Tensor(ROWS), mended):
    pypto.set_vec_tile_shapes(8, 32)
    for row in pypto.loop(0, x.shape[0], 8):
        pypto.assemble(block_of(x, row) * 2.0, [row, 0], room)  # dynamic
    for row in pypto.loop(0, x.shape[0], 8, submit_before_loop=mended):
        pypto.assemble(block_of(room, row) * 1.0, [row, 0], out)


@pypto.frontend.jit
def unrolled(x: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS), mended):
    pypto.set_vec_tile_shapes(8, 32)
    for i in pypto.loop(x.shape[0] // 8, unroll_list=[2, 1] if mended else [2]):
        pypto.assemble(pypto.view(x, [8, 32], [i * 8, 0], valid_shape=[8, 32]) * 2.0, [i * 8, 0], out)  # overshoot


@pypto.frontend.jit
def rows_of_one(x: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS), mended):
    pypto.set_vec_tile_shapes(8, 8)
    pypto.experimental.set_operation_options(combine_axis=not mended)
    for row in pypto.loop(0, x.shape[0], 8):
        block = block_of(x, row)
        pypto.assemble(block * 3.0 - pypto.amax(block, -1, True), [row, 0], out)


@pypto.frontend.jit
def taller_than_its_neighbours(x: pypto.Tensor(ROWS), column: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS), mended):
    for row in pypto.loop(0, x.shape[0], 2):
        pypto.set_pass_options(sg_set_scope=1)
        pypto.set_vec_tile_shapes(1 if mended else 2, 8)
        wanted = pypto.cast(block_of(column, row, 2), pypto.DT_FP32)
        pypto.set_vec_tile_shapes(1, 32)
        total = pypto.amax(block_of(x, row, 2), -1, True) + pypto.minimum(wanted, 3.0)
        pypto.assemble(pypto.where(pypto.ge(wanted, 2.0), total, wanted), [row, 0], out)


@pypto.frontend.jit
def where_on_columns(x: pypto.Tensor(FOUR_AXES), out: pypto.Tensor(FOUR_AXES), mended):
    pypto.set_vec_tile_shapes(2, 5, 7, 32)
    for _ in pypto.loop(1):
        pypto.set_pass_options(sg_set_scope=1)
        block = pypto.view(x, [2, 5, 7, 32], [0, 0, 0, 0])
        size = pypto.sqrt(pypto.sum(block * block, 3, True))
        if mended:
            floored = pypto.maximum(size, 5.0)
        else:
            floored = pypto.where(pypto.gt(size, 5.0), size, pypto.amax(block, 3, True) * 0.0 + 5.0)
        pypto.assemble(block / floored, [0, 0, 0, 0], out)


@pypto.frontend.jit
def in_place(x: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS), mended):
    pypto.set_vec_tile_shapes(8, 32)
    for row in pypto.loop(0, x.shape[0], 8):
        other = row if mended else pypto.min(row + 8, x.shape[0] - 8)
        pypto.assemble(block_of(x, row) + block_of(x, other), [row, 0], out)  # shared


@pypto.frontend.jit
def one_place(x: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS), mended):
    pypto.set_vec_tile_shapes(8, 32)
    for row in pypto.loop(0, x.shape[0], 8):
        pypto.assemble(block_of(x, row) * 2.0, [row if mended else 0, 0], out)  # race


@pypto.frontend.jit
def half_written(x: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS), mended):
    pypto.set_vec_tile_shapes(8, 32)
    held = pypto.tensor([24, 32], pypto.DT_FP32)
    for row in pypto.loop(0, 24 if mended else 16, 8):
        pypto.assemble(block_of(x, row) * 2.0, [row, 0], held)
    for row in pypto.loop(0, 24, 8):
        pypto.assemble(pypto.minimum(block_of(held, row), 99.0), [row, 0], out)  # unwritten


@pypto.frontend.jit
def looked_up(x: pypto.Tensor(ROWS), picks: pypto.Tensor([pypto.STATIC]), out: pypto.Tensor(ROWS), mended):
    pypto.set_vec_tile_shapes(8, 32)
    for _ in pypto.loop(1):
        table = pypto.view(x, [24, 32], [0, 0])
        pypto.assemble(pypto.index_select(table, 0, picks if mended else picks + 20), [0, 0], out)  # index


@dataclasses.dataclass
class Trap:
    kernel: object
    wanted: Callable
    finding: str | None  # None where it touches only what is its own, and only the values show the fault
    mark: str | None = None  # of the line that the message must name
    shape: tuple[int, ...] = (24, 32)
    dtype: torch.dtype = torch.float32
    before: tuple = ()  # the arguments between x and out
    after: tuple = ()
    in_place: bool = False

    def run(self, mended):
        x = torch.randn(self.shape, generator=torch.Generator().manual_seed(0)).to(self.dtype)
        wanted = self.wanted(x)
        out = x if self.in_place else torch.full_like(wanted, 7.0)
        on_chip(self.kernel, x, *self.before, out, *self.after, mended)
        return out, wanted


def scattered(x):
    return (x.float().exp() + SHIFTS * (torch.arange(x.shape[1]) == 0)).bfloat16()


SHIFTS = torch.linspace(1, 2, 5)[:, None]
COLUMN, PICKS = torch.arange(5, dtype=torch.int32)[:, None], torch.arange(8, dtype=torch.int32)
TRAPS = {
    "two temporaries of symbolic shape": Trap(
        two_temporaries, lambda x: 2 * x + 3 * x, "of the workspace while another task", after=(torch.empty(24, 32),)
    ),
    "a dynamic tensor read in a later loop": Trap(
        read_in_a_later_loop, lambda x: 2 * x, "may be reading it", "dynamic", after=(torch.empty(24, 32),)
    ),
    "a column stored under combine_axis": Trap(
        column_into_a_wider_tensor, lambda x: 2 * x.amax(-1, True).repeat(1, 2), "another task may be writing"
    ),
    "a reshape with a partial valid shape": Trap(reshape_of_a_tail, lambda x: 2 * x, None, shape=(13, 16)),
    "a broadcast after a scatter": Trap(
        broadcast_after_a_scatter,
        scattered,
        "still set",
        "flag",
        shape=(5, 4096),
        dtype=torch.bfloat16,
        before=(SHIFTS,),
    ),
    "unroll_list without 1": Trap(unrolled, lambda x: 2 * x, "past the end of `x`", "overshoot"),
    "width 1 under combine_axis": Trap(rows_of_one, lambda x: 3 * x - x, "nothing has written", shape=(24, 1)),
    "a tile taller than its neighbours": Trap(
        taller_than_its_neighbours,
        lambda x: torch.where(COLUMN >= 2, x.amax(-1, True) + COLUMN.clamp(max=3), COLUMN),
        "nothing has written",
        shape=(5, 32),
        before=(COLUMN,),
    ),
    "where on columns of four axes": Trap(
        where_on_columns,
        lambda x: x / x.norm(dim=3, keepdim=True).clamp(min=5),
        "nothing has written",
        None,
        (2, 5, 7, 32),
    ),
    "arguments that share memory": Trap(in_place, lambda x: 2 * x, "as `x`, which shares its", "shared", in_place=True),
    "two tasks with one target": Trap(one_place, lambda x: 2 * x, "of `out` while another task may be writing", "race"),
    "a temporary that is partly written": Trap(
        half_written, lambda x: 2 * x, "1024 bytes of `out` depend", "unwritten"
    ),
    "an index past its table": Trap(looked_up, lambda x: x[:8], "past the end of `x`", "index", before=(PICKS,)),
}


def line_marked(mark):
    lines = inspect.getsource(sys.modules[__name__]).splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"  # {mark}"))


@pytest.mark.parametrize("name", TRAPS)
def test_the_trap_fails(name):
    trap = TRAPS[name]
    if trap.finding is None:
        assert not torch.allclose(*trap.run(False))
        return
    with pytest.raises(KernelError, match=re.escape(trap.finding)) as caught:
        trap.run(False)
    assert "\nFix: " in str(caught.value)
    assert str(caught.value).startswith(f"{__file__}:{line_marked(trap.mark) if trap.mark else ''}")


@pytest.mark.parametrize("name", TRAPS)
def test_its_twin_is_right(name):
    torch.testing.assert_close(*TRAPS[name].run(True))


def test_a_failed_launch_changes_no_argument():
    x, out = torch.randn(24, 32), torch.zeros(24, 32)
    with pytest.raises(KernelError):
        on_chip(one_place, x, out, False)
    assert not out.any()


@pypto.frontend.jit
def product(x: pypto.Tensor(ROWS), weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]), out: pypto.Tensor(ROWS)):
    pypto.set_cube_tile_shapes([64, 64], [32, 32], [32, 32])
    for row in pypto.loop(0, x.shape[0], 64):
        pypto.assemble(pypto.matmul(block_of(x, row, 64), weight, pypto.DT_FP32), [row, 0], out)


def test_pyptos_own_over_read_of_a_partial_matmul_tile_is_no_fault():
    x, weight, out = torch.randn(3, 20).half(), torch.randn(20, 5).half(), torch.empty(3, 5)
    on_chip(product, x, weight, out)
    torch.testing.assert_close(out, x.float() @ weight.float())


@pypto.frontend.jit
def product_nz(
    x: pypto.Tensor(ROWS),
    weight: pypto.Tensor([32, 64], pypto.DT_FP16, format=pypto.TileOpFormat.TILEOP_NZ),
    out: pypto.Tensor(ROWS),
):
    pypto.set_cube_tile_shapes([16, 16], [32, 32], [32, 32])
    for row in pypto.loop(0, x.shape[0], 16):
        pypto.assemble(pypto.matmul(block_of(x, row, 16), weight, pypto.DT_FP32), [row, 0], out)


def test_an_nz_argument_runs_the_code_that_a_chip_would_run_for_it():
    x, weight, out = torch.randn(19, 32).half(), torch.randn(32, 64).half(), torch.empty(19, 64)
    code = on_chip(product_nz, x, weight, out)
    assert any("NZ2NZ" in each.options for each in code.instructions)
    torch.testing.assert_close(out, x.float() @ weight.float())


@pypto.frontend.jit(runtime_options={"stitch_function_max_num": 64})
def through_memory(x: pypto.Tensor(ROWS), weight: pypto.Tensor([32, 32]), out: pypto.Tensor(ROWS), height):
    pypto.set_cube_tile_shapes([16, 16], [32, 32], [32, 32])
    pypto.set_vec_tile_shapes(16, 32)
    for row in pypto.loop(0, x.shape[0], height):
        pypto.assemble(pypto.matmul(block_of(x, row, height), weight, pypto.DT_FP32) * 2.0, [row, 0], out)


def test_the_workspace_is_reported_and_grows_with_what_passes_through_it():
    def workspace(height):
        call = KernelCall(through_memory, (torch.empty(512, 32), torch.empty(32, 32), torch.empty(512, 32), height), {})
        return costmodel.model([call]).launches[0].workspace_bytes

    assert 256 * 32 * 4 <= workspace(16) < workspace(256)
