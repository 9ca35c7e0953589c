"""The vector instructions that fill, move and sort, against PyTorch."""

import itertools
import random

import pytest
import torch

pytest.importorskip("pypto")

from softchip.one_core import BF16, F16, F32, I16, I32, U8, UNWRITTEN, expect, numbers, on_a_core, tail, up

WORDS = [F32, F16, I32, I16]


def samples(core, dtypes=(*WORDS, BF16, U8)):
    for dtype in dtypes:
        for _ in core.seeds():
            yield numbers(tail(), dtype, 0, 70)


def check_move(core, name, x, formula, *more, shape=None, whole_blocks=False):
    """The instruction rearranges the values of x as `formula` does, and their doubts with them."""
    wanted, src = formula(x), core.holding(x)
    core.run(name, dst := core.result(wanted.shape, x.dtype, shape), src, *more)
    expect(dst, wanted, whole_blocks=whole_blocks)
    spoiled = torch.rand(x.shape) < 0.3
    src.doubts[src.valid][spoiled] = UNWRITTEN
    core.run(name, dst, src, *more)
    assert torch.equal(dst.in_doubt[dst.valid], formula(spoiled))


@on_a_core
def test_fills(core):
    for x in samples(core, WORDS):
        (rows, cols), dtype = x.shape, x.dtype
        core.run("TEXPANDS", dst := core.result(x.shape, dtype), x=-3.3)
        expect(dst, torch.full(x.shape, -3.3))
        for upper, formula in enumerate([torch.tril, torch.triu]):
            core.run("TTRI", dst, n=[upper, diagonal := random.randint(-rows, cols)])
            expect(dst, formula(torch.ones(x.shape), diagonal))
        for down, step in enumerate([1, -1]):
            core.run("TCI", line := core.result((1, cols), dtype), x=5, n=[down])
            expect(line, 5 + step * torch.arange(cols)[None])


@on_a_core
def test_a_move_takes_the_smaller_shape_in_whole_blocks(core):
    for x in samples(core):
        check_move(core, "TMOV", x, torch.clone, whole_blocks=True)
    x = numbers((3, 16), F32)
    core.run("TMOV", dst := core.result((4, 3), F32, (4, 16)), src := core.holding(x))
    expect(dst, x[:, :8])
    core.run("TASSIGN", core.empty(src.data.shape, F32, x.shape), src, dst := core.result(x.shape, F32))
    expect(dst, x)


@on_a_core
def test_a_column_or_a_row_is_repeated(core):
    for x in samples(core):
        rows, cols = x.shape
        check_move(core, "TROWEXPAND", x, lambda x, cols=cols: x[:, :1].expand(-1, cols))
        check_move(core, "TCOLEXPAND", x[:1], lambda x, rows=rows: x.expand(rows, -1), whole_blocks=True)
    for dtype in WORDS:  # a fixed column becomes blocks, eight at a time
        column, shape = numbers((20, 1), dtype), (20, 32 // dtype.itemsize)
        dst = core.result(shape, dtype, shape, fixed=True)
        core.run("TROWEXPAND", dst, core.holding(column, (20, 1), order="Columns", fixed=True))
        expect(dst, column[:16].expand(-1, shape[1]))


@on_a_core
def test_transposes(core):
    for x in samples(core):
        scratch, block = core.empty((320, 32), x.dtype), 32 // x.dtype.itemsize
        for pitch in up(len(x), block), 32:
            check_move(core, "TTRANS", x, torch.t, scratch, shape=(x.shape[1] + 1, pitch), whole_blocks=True)


@on_a_core
def test_padding(core):
    for x in samples(core, [F32, F16, BF16, I32, I16]):
        pad, name = random.choice([0.0, torch.inf, -torch.inf]), random.choice(["TFILLPAD", "TFILLPAD_EXPAND"])
        rows, cols = x.shape[0] + random.randint(0, 2), up(x.shape[1], 16) + 16
        core.run(name, dst := core.result((rows, cols - 3), x.dtype, (rows + 1, cols), pad=pad), core.holding(x))
        if pad and not x.is_floating_point():
            pad = torch.iinfo(x.dtype).max if pad > 0 else torch.iinfo(x.dtype).min
        wanted = torch.full((rows, cols), pad, dtype=torch.float64)
        wanted[: x.shape[0], : x.shape[1]] = x
        expect(dst, wanted)


@on_a_core
def test_padding_that_the_chip_gets_wrong_is_a_finding(core):
    def tiles(shape, valid, dtype=F32):
        core.reset()
        return core.empty(shape, dtype, pad=0.0), core.empty(shape, dtype, valid)

    core.refuses("limit", "one-byte", "TFILLPAD_EXPAND", *tiles((2, 64), (2, 33), U8))
    core.run("TFILLPAD_EXPAND", *tiles((2, 64), (2, 31), U8))
    for shape, valid in ((256, 8), (100, 5)), ((512, 8), (512, 5)):
        core.refuses("limit", "over 255", "TFILLPAD_EXPAND", *tiles(shape, valid))
    for shape, valid in ((255, 8), (100, 5)), ((256, 16), (100, 8)), ((512, 8), (510, 5)):
        core.run("TFILLPAD_EXPAND", *tiles(shape, valid))


@on_a_core
def test_picks_by_a_pattern(core):
    for pattern, dtype in itertools.product(["0101", "1010", "0001", "0010", "0100", "1000", "1111"], WORDS):
        core.reset()
        x, kept = numbers((3, 64), dtype), torch.tensor([bit == "1" for bit in pattern[::-1]] * 16)
        check_move(core, f"TGATHER {pattern}", x, lambda x, kept=kept: x[:, kept], shape=(4, int(kept.sum())))


@on_a_core
def test_gathers_and_scatters_by_index(core):
    for x in samples(core, WORDS):
        table, scratch = numbers((1, 4096), x.dtype), core.empty((11, 352), I32)
        places = torch.randperm(4096)[: x.numel()].view(x.shape)
        index = core.holding(places.int())
        check_move(core, "TGATHER", table, lambda table, places=places: table[0, places], index, scratch)
        core.run("TSCATTER", dst := core.holding(table, table.shape), core.holding(x), index)
        expect(dst, table.scatter(1, places.view(1, -1), x.view(1, -1)))
        index.doubts[0, 0] = UNWRITTEN
        core.run("TGATHER", picked := core.result(x.shape, x.dtype), dst, index, scratch)
        assert picked.in_doubt.nonzero().tolist() == [[0, 0]]
        core.refuses("unwritten", "index", "TSCATTER", dst, picked, index)


def records(values, indices):
    """Each value, padded to 4 bytes, and then its index."""
    padded = torch.nn.functional.pad(values[..., None], [0, 4 // values.itemsize - 1])
    return torch.cat([padded, indices.int()[..., None].view(values.dtype)], -1).flatten(-2)


def sorted_runs(values, run):
    parts = [part.sort(descending=True, stable=True) for part in values.split(run, -1)]
    indices = [part.indices + run * number for number, part in enumerate(parts)]
    return records(torch.cat([part.values for part in parts], -1), torch.cat(indices, -1))


def assert_starts_with(tile, wanted):
    rows, cols = wanted.shape
    assert not tile.in_doubt[:rows, :cols].any()
    assert torch.equal(tile.data[:rows, :cols].view(I16), wanted.view(I16))


@on_a_core
def test_each_32_values_are_sorted_with_ties_in_order(core):
    for x in samples(core, [F32, F16]):
        x = x.round() - 35.5
        x[0, 0], (rows, cols) = -torch.inf, x.shape
        dst, scratch = core.empty((rows, up(cols, 32) * 8 // x.itemsize), x.dtype), core.empty((1, 320), x.dtype)
        tiles = dst, core.holding(x), core.holding(torch.arange(cols, dtype=I32)[None]), scratch
        core.run("TSORT32", *tiles)
        assert_starts_with(dst, sorted_runs(x, 32))
        tiles[1].doubts[0, 0] = UNWRITTEN  # it could come anywhere in its group
        core.run("TSORT32", *tiles)
        group = 256 // x.itemsize
        assert dst.in_doubt[0, :group].all() and not dst.in_doubt[0, group : cols * 8 // x.itemsize].any()


@on_a_core
def test_merges(core):
    for dtype in F32, F16:
        for seed in core.seeds():
            x, width = numbers((1, 256), I32, -50, 50).to(dtype) + 0.5, 8 // dtype.itemsize
            dst, scratch = (core.empty((1, 256 * width), dtype) for _ in range(2))
            core.run("TMRGSORT", dst, core.holding(sorted_runs(x, 32)), n=[32 * width])
            assert_starts_with(dst, sorted_runs(x, 128))

            count = 2 + seed % 3
            x = x[:, : 40 * count - random.randrange(39)]
            lists = [core.holding(part) for part in sorted_runs(x, 40).split(40 * width, 1)]
            core.run(f"TMRGSORT {count}", head := core.result((1, 24 * width), dtype), scratch, *lists)
            assert_starts_with(head, sorted_runs(x, 256)[:, : 24 * width])
