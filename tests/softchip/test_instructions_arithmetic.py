"""The vector instructions that compute, against PyTorch. An operand is undefined outside its valid shape."""

import itertools
import operator
import random

import pytest
import torch

pytest.importorskip("pypto")

from softchip.one_core import F16, F32, I16, I32, U8, UNWRITTEN, expect, numbers, on_a_core, tail, up

FLOATS, NUMBERS = [F32, F16], [F32, F16, I32, I16]


def in_steps(whole):
    """The chip's remainders are these steps in fp32, and not the exact ones of PyTorch."""
    return lambda a, b: a.float() - whole(a.float() / b.float()) * b.float()


def divide(a, b):
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def leaky(a, slope):
    return torch.where(a > 0, a, a * slope)


UNARY = {
    "TABS": (torch.abs, FLOATS, 0),
    "TEXP": (torch.exp, FLOATS, 1),
    "TLOG": (torch.log, FLOATS, 1),
    "TSQRT": (torch.sqrt, FLOATS, 0),
    "TRSQRT": (torch.rsqrt, FLOATS, 0),
    "TRECIP": (torch.reciprocal, FLOATS, 0),
    "TNOT": (torch.bitwise_not, [I16, U8], 0),
}
# The instruction on two tiles, the one on a tile and a scalar, and the range of the second operand.
BINARY = [
    ("TADD", "TADDS", torch.add, NUMBERS, -9, 9),
    ("TSUB", "TSUBS", torch.sub, NUMBERS, -9, 9),
    ("TMUL", "TMULS", torch.mul, NUMBERS, -9000, 9000),  # int16 wraps, and fp16 overflows
    ("TDIV", "TDIVS", divide, NUMBERS, 1, 9),
    ("TMAX", "TMAXS", torch.maximum, NUMBERS, -9, 9),
    ("TMIN", "TMINS", torch.minimum, NUMBERS, -9, 9),
    ("TREM", "TREMS", in_steps(torch.floor), [F32, I32], -5, -1),
    ("TFMOD", "TFMODS", in_steps(torch.trunc), [F32], 1, 5),
    ("TSHL", "TSHLS", torch.bitwise_left_shift, [I16, I32], 0, 15),
    ("TSHR", "TSHRS", torch.bitwise_right_shift, [I16, I32], 0, 15),
    ("TAND", "TANDS", torch.bitwise_and, [I16], -999, 999),
    ("TOR", "TORS", torch.bitwise_or, [I16], -999, 999),
    ("TXOR", "TXORS", torch.bitwise_xor, [I16], -999, 999),
    ("TPRELU", "TLRELU", leaky, FLOATS, -2, 2),
]
WITH_COLUMN = {
    "TROWEXPANDADD": torch.add,
    "TROWEXPANDSUB": torch.sub,
    "TROWEXPANDMUL": torch.mul,
    "TROWEXPANDDIV": torch.div,
    "TROWEXPANDMAX": torch.maximum,
    "TROWEXPANDMIN": torch.minimum,
    "TROWEXPANDEXPDIF": lambda a, b: (a - b).double().exp(),
}
PARTIAL = {"TPARTADD": torch.add, "TPARTMUL": torch.mul, "TPARTMAX": torch.maximum, "TPARTMIN": torch.minimum}
REDUCTIONS = [
    ("TROWSUM", "TCOLSUM", torch.sum),
    ("TROWPROD", "TCOLPROD", torch.prod),
    ("TROWMAX", "TCOLMAX", torch.amax),
    ("TROWMIN", "TCOLMIN", torch.amin),
]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def spoil_one(tile):
    """Make one valid element undefined, and return a mask of it."""
    mask = torch.zeros(tile.rows, tile.cols, dtype=torch.bool)
    mask[random.randrange(tile.rows), random.randrange(tile.cols)] = True
    tile.doubts[tile.valid][mask] = UNWRITTEN
    return mask


def assert_doubt_follows(core, name, tiles, where=lambda mask: mask, **arguments):
    wanted = where(spoil_one(tiles[1]))
    core.run(name, *tiles, **arguments)
    assert torch.equal(tiles[0].in_doubt[tiles[0].valid], wanted), name


@on_a_core
def test_an_operation_on_one_tile(core):
    for name, (formula, dtypes, ulps) in UNARY.items():
        for dtype, _ in ((dtype, seed) for dtype in dtypes for seed in core.seeds()):
            x = numbers(tail(), dtype)
            tiles = core.result(x.shape, dtype), core.holding(x)
            core.run(name, *tiles)
            expect(tiles[0], formula(x.double() if dtype in FLOATS else x), ulps)
            assert_doubt_follows(core, name, tiles)


@on_a_core
def test_an_operation_on_two_tiles_or_with_a_scalar(core):
    for name, with_scalar, formula, dtypes, low, high in BINARY:
        for dtype, _ in ((dtype, seed) for dtype in dtypes for seed in core.seeds(4)):
            a = numbers(tail(), dtype, -99, 99)
            b, scalar = numbers(a.shape, dtype, low, high), numbers((), F32 if dtype in FLOATS else dtype, low, high)
            dst, scratch = core.result(a.shape, dtype), core.empty((11, 320), dtype, a.shape)
            core.run(name, dst, core.holding(a), core.holding(b), scratch)
            expect(dst, formula(a, b))
            core.run(with_scalar, dst, core.holding(a), scratch, x=scalar.item())
            expect(dst, formula(a, scalar.to(dtype).expand_as(a)))
            assert_doubt_follows(core, name, [dst, core.holding(a), core.holding(b), scratch])
            assert_doubt_follows(core, with_scalar, [dst, core.holding(a), scratch], x=scalar.item())


@on_a_core
def test_the_results_valid_shape_decides_and_a_shorter_operand_leaves_doubt(core):
    dst, a, b = core.result((2, 8), F32), core.holding(torch.ones(2, 8)), core.holding(torch.ones(1, 5), (2, 8))
    core.run("TADD", dst, a, b)
    assert (~dst.in_doubt[dst.valid]).sum(1).tolist() == [5, 0]
    for name in "TADDS", "TMULS", "TDIVS", "TMINS", "TRECIP":
        core.refuses("shapes", "skips", name, dst, b, x=2)
    core.run("TMAXS", dst, b, x=2)


@on_a_core
def test_what_the_chip_does_in_place(core):
    x = numbers((4, 64), F32)
    tile = core.holding(x)
    core.run("TDIVS", tile, tile, x=3)
    assert torch.equal(tile.values, x * torch.tensor(1 / 3)) and not torch.equal(tile.values, x / torch.tensor([3.0]))
    other = core.holding(x)
    for name in "TRECIP", "TREM", "TREMS", "TFMOD", "TFMODS", "TPRELU":
        core.refuses("hazard", "where an operand", name, tile, tile, other, other, x=3)
    undefined = core.empty((1, 16), I16)
    core.run("TORS", undefined, undefined, x=6)  # the scalar is written there first
    expect(undefined, torch.full((1, 16), 6))


@on_a_core
def test_a_remainder_rounds_its_int32_operand_to_fp32_where_it_lies(core):
    large = core.holding(torch.tensor([[2**24 + 1, 7]], dtype=I32))
    core.run("TREMS", dst := core.result((1, 2), I32), large, x=2)
    assert dst.values.tolist() == [[0, 1]] and large.values.tolist() == [[2**24, 7]]


@on_a_core
def test_an_operation_with_a_column_on_either_side(core):
    for (name, formula), dtype in itertools.product(WITH_COLUMN.items(), FLOATS):
        for seed in core.seeds(4):
            rows, block = random.randint(1, 9), 32 // dtype.itemsize
            x, column = numbers((rows, random.randint(17, 99)), dtype, -4, 4), numbers((rows, 1), dtype, -4, 4)
            if seed % 2:
                narrow = core.holding(column, (16, 1), order="Columns")
            else:
                narrow = core.holding(column.expand(-1, block), (rows, block))
            side, dst = (1 if seed < 2 else -1), core.result(x.shape, dtype)
            core.run(name, dst, *[core.holding(x), narrow][::side])
            expect(dst, formula(*[x, column][::side]), ulps=name.endswith("DIF"))


@on_a_core
def test_a_packed_column_is_spread_over_the_end_of_the_buffer(core):
    bystander, ones = core.result((9, 8), F32, (9, 8), at=184 << 10), torch.ones(8, 8)
    core.run("TROWEXPANDADD", core.result((8, 8), F32), core.holding(ones), core.holding(ones[:, :1], order="Columns"))
    assert bystander.in_doubt.all(1).tolist() == [True] * 8 + [False]


@on_a_core
def test_exp_of_the_difference_from_a_row_on_either_side(core):
    for seed in core.seeds():
        x, row, side = numbers((5, 21), FLOATS[seed // 3], -4, 4), numbers((1, 21), FLOATS[seed // 3]), (-1) ** seed
        dst = core.result(x.shape, x.dtype, (6, 32))
        core.run("TCOLEXPANDEXPDIF", dst, *[core.holding(x, (6, 32)), core.holding(row / 4)][::side])
        expect(dst, torch.sub(*[x, row / 4][::side]).double().exp(), ulps=1)


@on_a_core
def test_an_operation_whose_other_operand_falls_short(core):
    for (name, formula), dtype in itertools.product(PARTIAL.items(), NUMBERS):
        for seed in core.seeds(4):
            full = numbers(tail(), dtype)
            rows, cols = (random.randint(1, size) for size in full.shape)
            part, wanted, dst = numbers((rows, cols), dtype), full.clone(), core.result(full.shape, dtype)
            wanted[:rows, :cols] = formula(full[:rows, :cols], part)
            core.run(name, dst, *[core.holding(full), core.holding(part)][:: (-1) ** seed])
            expect(dst, wanted)
    dst, wider = core.result((2, 8), F32), core.holding(torch.ones(1, 9))
    core.refuses("shapes", "skips", "TPARTADD", dst, core.holding(torch.ones(2, 8)), wider)


@on_a_core
def test_reductions(core):
    for (of_rows, of_columns, formula), dtype in itertools.product(REDUCTIONS, NUMBERS):
        for seed in core.seeds(4):
            x = numbers(tail(), I32, -3, 3).to(dtype)  # so that any order gives one answer
            if formula is torch.prod:
                x = torch.where(torch.rand(x.shape) < 0.02, 2, x.sign() * 2 - 1).clamp(min=-1).to(dtype)
            rows, cols, scratch = *x.shape, core.empty((9, 320), dtype)
            dst = core.result((rows, 1), dtype, *([(16, 1)] * (seed % 2)), order="Columns" if seed % 2 else "Rows")
            core.run(of_rows, dst, core.holding(x), scratch)
            expect(dst, formula(x.double(), 1, True))
            assert_doubt_follows(core, of_rows, [dst, core.holding(x), scratch], lambda mask: mask.any(1, True))
            core.run(of_columns, dst := core.result((1, cols), dtype), core.holding(x), scratch)
            expect(dst, formula(x.double(), 0, True), whole_blocks=True)
            assert_doubt_follows(core, of_columns, [dst, core.holding(x), scratch], lambda mask: mask.any(0, True))


@on_a_core
def test_a_sum_is_kept_in_its_own_type_and_overwrites_its_scratch_tile(core):
    x, scratch = torch.full((2, 512), 200.0, dtype=F16), core.result((3, 384), F16, (3, 384))
    x[1, 0] = -60000
    core.run("TROWSUM", dst := core.result((2, 1), F16), core.holding(x), scratch)
    assert dst.values[0].isinf() and abs(dst.values[1].item() - 42200) < 200
    assert scratch.in_doubt.sum(1).tolist() == [256, 256, 0]
    core.refuses("limit", "scratch", "TROWMAX", dst, core.holding(x[:, :200]), core.empty((2, 16), F16))


@on_a_core
def test_comparisons_give_bits_that_select(core):
    for (mode, formula), dtype in itertools.product(enumerate(COMPARISONS), [F32, F16, I32]):
        for seed in core.seeds(4):
            a, b = numbers((2, *tail()), I32, -2, 2).to(dtype)
            a[0, 0] = torch.nan if dtype in FLOATS else 0
            b, shape = b if seed % 2 else torch.ones_like(b), (9, 320)
            bits, left, right = core.empty((9, 64), U8), core.holding(a, shape), core.holding(b, shape)
            core.run("TCMP" if seed % 2 else "TCMPS", bits, left, right, x=1, n=[mode])
            wanted, (rows, cols) = (operator.eq if dtype == I32 else formula)(a, b), a.shape
            assert torch.equal((bits.data[:rows, :, None] >> torch.arange(8) & 1).flatten(1)[:, :cols].bool(), wanted)
            assert bits.in_doubt[:rows, cols // 8 : up(cols, 64) // 8].all()  # what is compared past the valid part

            selection = core.result(a.shape, dtype), bits, core.holding(a), core.holding(b), core.empty((1, 32), U8)
            core.run("TSEL", *selection)
            expect(selection[0], torch.where(wanted, a, b))
            unchosen = spoil_one(selection[2]) & wanted
            uncompared = spoil_one(left)
            core.run("TCMP", bits, left, right, n=[mode])
            core.run("TSEL", *selection)
            assert torch.equal(selection[0].in_doubt[:rows, :cols], unchosen | uncompared)


@on_a_core
def test_shapes_whose_repeats_the_chip_cannot_count(core):
    def tiles(dst, src, valid):
        core.reset()
        return core.empty(dst, F32, valid), core.empty(src, F32, valid, at=0 if dst == src else None)

    for name in "TEXP", "TMULS":
        core.refuses("limit", "first 256 bytes", name, *tiles((4, 128), (4, 2048), (4, 128)), x=2)
        core.run(name, *tiles((4, 128), (4, 2040), (4, 128)), x=2)
        core.run(name, *tiles((4, 128), (4, 2048), (4, 64)), x=2)
        core.run(name, *tiles((4, 256), (4, 2048), (4, 256)), x=2)
    core.refuses("limit", "first 256 bytes", "TEXP", *tiles((4, 128), (256, 128), (4, 128)))
    for name in "TMULS", "TEXPANDS":
        core.refuses("limit", "65,280", name, *tiles((2, 16384), (2, 16384), (2, 16384)), x=2)
        core.run(name, *tiles((2, 16320), (2, 16320), (2, 16320)), x=2)
        core.run(name, *tiles((1, 16384), (1, 16384), (1, 16384)), x=2)
