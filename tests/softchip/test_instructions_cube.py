"""Loads, stores and the cube, against PyTorch. Products are of small integers, so any order gives one answer."""

import itertools
import random

import pytest
import torch

pytest.importorskip("pypto")

from softchip.one_core import BF16, F16, F32, I8, I16, I32, I64, U8, UNWRITTEN, Global, expect, numbers, on_a_core, tail

SIDE = 64  # of every tile in the cube


@on_a_core
def test_a_load_and_a_store_move_a_window_and_no_more(core):
    for dtype in F32, F16, BF16, I64, I16, U8:
        for _ in core.seeds(3):
            (rows, cols), whole = tail(), numbers((12, 310), dtype, 0, 70)
            x, out = core.map(whole, torch.ones_like(whole))
            place, wanted = (slice(2, 2 + rows), slice(3, 3 + cols)), torch.ones_like(whole)
            core.run("TLOAD", tile := core.result((rows, cols), dtype), g=core.window(x[place]))
            expect(tile, whole[place], whole_blocks=True)
            assert tile.in_doubt[:rows].sum(1).eq(-cols % (32 // dtype.itemsize)).all()  # the last block's rest
            core.run("TSTORE", tile, g=core.window(out[place]))
            wanted[place] = whole[place]
            assert torch.equal(out, wanted)
            if dtype not in (I64, U8):
                core.run("TSTORE add", tile, g=core.window(out[place]))
                wanted[place] *= 2
                assert torch.equal(out, wanted)
            core.run("end_task")
            tile.doubts[0, 0] = UNWRITTEN
            core.run("TSTORE", tile, g=core.window(out[place]))
            core.refuses("unwritten", f"{dtype.itemsize} bytes of `tensor1`", "end_task")


@on_a_core
def test_a_load_of_five_axes(core):
    (x,) = core.map(numbers((3, 3, 4, 5, 24), F32))
    part = x[1:, :2, 1:, 2:, 4:20]
    core.run("TLOAD", tile := core.result((36, 16), F32), g=core.window(part))
    expect(tile, part.flatten(0, 3))


def in_l1(core, matrix, **options):
    tile = core.empty((SIDE, SIDE), matrix.dtype, matrix.shape, "Mat", "ColumnStrips", **options)
    window = core.window(matrix)
    window.shape[3] = window.shape[4] = SIDE  # as PyPTO asks
    core.run("TLOAD", tile, g=window)
    return tile


def operand(core, side, l1, shape, turned=False, at=(0, 0)):
    if turned:
        l1 = core.empty((SIDE, SIDE), l1.data.dtype, None, "Mat", "RowStrips", at=l1.address - core.local)
    core.run("TEXTRACT", tile := core.empty((SIDE, SIDE), l1.data.dtype, shape, side, "ColumnStrips"), l1, n=at)
    return tile


def accumulator(core, shape, dtype, compact=True):
    return core.empty((SIDE, SIDE), I32 if dtype == I8 else F32, shape, "Acc", "ColumnStrips", compact=compact)


def product(core, a, b, compact=True):
    left, right = operand(core, "Left", in_l1(core, a), a.shape), operand(core, "Right", in_l1(core, b), b.shape)
    core.run("TMATMUL", sums := accumulator(core, (len(a), b.shape[1]), a.dtype, compact), left, right)
    return sums, left, right


def table(core, row, buffer, dtype):
    l1 = core.empty((1, SIDE), row.dtype, row.shape, "Mat")
    core.run("TLOAD", l1, g=core.window(row))
    core.run("TMOV", tile := core.empty((1, SIDE), dtype, row.shape, buffer), l1)
    return tile


def whole_numbers(dtype, *shapes):
    return [numbers(shape, I32, -4, 4).to(dtype) for shape in shapes]


def stored(core, sums, out, *more, name="TSTORE", **arguments):
    core.run(name, sums, *more, g=core.window(out), **arguments)
    core.run("end_task")
    return out.double()


@on_a_core
def test_a_matmul_with_tails_offsets_and_either_operand_turned(core):
    for dtype, turn_a, turn_b in itertools.product([F16, BF16, F32, I8], [False, True], [False, True]):
        for seed in core.seeds(3):
            m, k, n = (random.randint(1, 32 if seed else 64) for _ in range(3))
            skip = 32 if seed else 0
            a, b = whole_numbers(dtype, (m + skip, k + skip), (k + skip, n + skip))
            kept_a, kept_b = (x.T.contiguous() if turned else x for x, turned in ((a, turn_a), (b, turn_b)))
            kept_a, kept_b, out = core.map(kept_a, kept_b, torch.ones(m + 1, n + 3, dtype=I32 if dtype == I8 else F32))
            left = operand(core, "Left", in_l1(core, kept_a), (m, k), turn_a, (skip, 0))
            right = operand(core, "Right", in_l1(core, kept_b), (k, n), turn_b, (0, skip))
            core.run("TMATMUL", sums := accumulator(core, (m, n), dtype), left, right)
            wanted = a[skip:, :k].double() @ b[:k, skip:].double()
            assert torch.equal(stored(core, sums, out[:m, :n]), wanted)
            core.run("TMATMUL_ACC", sums, left, right)
            assert torch.equal(stored(core, sums, out[:m, :n], name="TSTORE add"), 3 * wanted)
            assert out[m:].eq(1).all() and out[:, n:].eq(1).all()


@on_a_core
def test_an_operand_that_is_too_short_leaves_doubt_unless_it_is_padded(core):
    a, b, out = core.map(*whole_numbers(F16, (5, 40), (35, 7)), torch.ones(5, 7))
    left, l1, sums = operand(core, "Left", in_l1(core, a), a.shape), in_l1(core, b), accumulator(core, (5, 7), F16)
    core.run("TMATMUL", sums, left, operand(core, "Right", l1, (40, 7)))
    core.run("TSTORE", sums, g=core.window(out))
    core.refuses("unwritten", f"{out.nbytes} bytes", "end_task")
    core.run("TFILLPAD", l1, l1)
    core.run("TMATMUL", sums, left, operand(core, "Right", l1, (40, 7)))
    assert torch.equal(stored(core, sums, out), a[:, :35].double() @ b.double())


@on_a_core
def test_a_bias_and_a_narrow_result(core):
    for dtype, bias_dtype, out_dtype in (F16, F16, F16), (BF16, F32, BF16), (F32, F32, F32), (I8, I32, I32):
        core.reset()
        out = torch.ones(20, 37, dtype=out_dtype)
        a, b, bias, out = core.map(*whole_numbers(dtype, (20, 40), (40, 37)), numbers((1, 37), bias_dtype), out)
        sums, left, right = product(core, a, b)
        core.run("TMATMUL_BIAS", sums, left, right, row := table(core, bias, "Bias", sums.data.dtype))
        wanted = (a.double() @ b.double() + bias).to(sums.data.dtype).to(out_dtype).double()
        assert torch.equal(stored(core, sums, out), wanted)
        assert torch.equal(stored(core, sums, out, name="TSTORE relu", n=[0, 0, 0]), wanted.relu())
        left.k_aligned = False  # as PyPTO leaves it
        assert (core.attempt("TMATMUL_BIAS", sums, left, right, row) is None) == (dtype != F32)


def dequantised(a, b, scales):
    """A scale keeps 10 bits of its fraction."""
    fraction, exponent = scales.frexp()
    return ((a.float() @ b.float()).relu() * ((fraction * 2048).floor() / 2048).ldexp(exponent)).half().double()


@on_a_core
def test_int32_sums_are_scaled_on_their_way_to_memory_or_back_into_l1(core):
    scales = numbers((1, SIDE), F32, 0.01, 2)
    tensors = *whole_numbers(I8, (SIDE, 50), (50, SIDE)), scales.view(I32).long(), torch.ones(SIDE, SIDE, dtype=F16)
    a, b, bits, out = core.map(*tensors)
    (sums, *_), each, one = product(core, a, b, compact=False), table(core, bits, "Scaling", I64), int(bits[0, 0])
    by_one, by_each = dequantised(a, b, scales[0, 0]), dequantised(a, b, scales)
    assert torch.equal(stored(core, sums, out, name="TSTORE relu", n=[0, 0, one]), by_one)
    assert torch.equal(stored(core, sums, out, each, name="TSTORE_FP"), by_each)
    for name, wanted in ("TEXTRACT relu", by_one), ("TEXTRACT_FP", by_each):
        l1 = core.empty((32, 32), F16, (20, 32), "Mat", "ColumnStrips")
        core.run(name, l1, sums, each, n=[16, 32, one])
        assert torch.equal(rows_of(l1.data)[:20].double(), wanted[16:36, 32:])
    for name, wanted in ("TINSERT relu", by_one), ("TINSERT_FP", by_each):
        l1 = core.empty((96, 96), F16, None, "Mat", "ColumnStrips")
        core.run(name, l1, sums, each, n=[16, 32, one])
        assert torch.equal(rows_of(l1.data)[16:80, 32:].double(), wanted)


def rows_of(strips):
    """NZ holds a matrix as strips of 32 bytes, one after another."""
    return strips.reshape(-1, len(strips), 32 // strips.itemsize).transpose(0, 1).flatten(1)


@on_a_core
def test_sums_go_back_into_l1_at_the_tiles_pitch_and_an_insert_writes_its_whole_height(core):
    for rows, is_right in (SIDE, True), (50, True), (48, False):  # a matmul packs its sums by the valid height
        core.reset()
        a, b = core.map(*whole_numbers(F16, (rows, 9), (9, 32)))
        sums, *_ = product(core, a, b, compact=False)
        core.run(
            "TINSERT", l1 := core.result((80, 32), BF16, (80, 32), buffer="Mat", order="ColumnStrips"), sums, n=[0, 0]
        )
        got = rows_of(l1.data)
        assert torch.equal(got[:rows], (a.float() @ b.float()).bfloat16()) == is_right
        assert got[rows:SIDE].ne(77).all() and got[SIDE:].eq(77).all()


@on_a_core
def test_nz_tensors_are_loaded_and_stored_in_strips(core):
    weight, a = whole_numbers(F16, (48, 64), (32, 32))
    weight, a, out = core.map(weight, a, torch.ones(32, 32, dtype=F16))

    def in_strips(tensor, first, rows, cols):
        address = tensor.address + (first[1] * len(tensor) + first[0] * 16) * 2
        return Global(1, True, address, (1, cols // 16, rows // 16, 16, 16), (0, len(tensor) * 16, 256, 16, 1))

    l1 = core.empty((SIDE, SIDE), F16, (32, 32), "Mat", "ColumnStrips")
    core.run("TLOAD", l1, g=(window := in_strips(weight, (16, 32), 32, 32)))
    left, sums = operand(core, "Left", in_l1(core, a), a.shape), accumulator(core, (32, 32), F16)
    core.run("TMATMUL", sums, left, operand(core, "Right", l1, (32, 32)))
    core.run("TSTORE", sums, g=in_strips(out, (0, 0), 32, 32))
    assert torch.equal(rows_of(out).float(), a.float() @ rows_of(weight)[16:, 32:].float())
    window.stride[1] = 70000 * 16
    core.refuses("limit", "NZ", "TLOAD", l1, g=window)


@on_a_core
def test_a_tile_is_spilled_from_l1_in_whole_blocks(core):
    x, out = core.map(numbers((16, 32), F16), torch.ones(16, 32, dtype=F16))
    core.run("TLOAD", l1 := core.empty((16, 32), F16, buffer="Mat"), g=core.window(x))
    assert torch.equal(stored(core, l1, out), x.double())
    l1.cols = 20
    core.refuses("limit", "whole blocks", "TSTORE", l1, g=core.window(out[:, :20]))


@on_a_core
def test_sizes_that_do_not_fit_their_fields(core):
    tall, wide = core.map(torch.ones(4096, 8), torch.ones(2, 65536, dtype=F16))
    core.refuses("limit", "4,095", "TLOAD", core.empty((4096, 8), F32), g=core.window(tall))
    l1 = core.empty((16, 16), F16, (2, 16), "Mat", "ColumnStrips")
    core.refuses("limit", "65,535", "TLOAD", l1, g=core.window(wide[:, :16]))
    left, right = core.empty((16, 16), I8, (16, 4096), "Left"), core.empty((16, 16), I8, (4096, 16), "Right")
    core.refuses("limit", "4,095", "TMATMUL", accumulator(core, (16, 16), I8), left, right)
