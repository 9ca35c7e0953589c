"""The instructions that PyPTO 9.1 added, against PyTorch. The library has them whichever PyPTO is installed."""

import pytest
import torch

pytest.importorskip("pypto")

from softchip.one_core import F16, F32, I8, I16, I32, U8, expect, numbers, on_a_core, tail, up

WITH_ROW = {"ADD": torch.add, "SUB": torch.sub, "MUL": torch.mul, "DIV": torch.div}
WITH_ROW |= {"MAX": torch.maximum, "MIN": torch.minimum}
EXTREMES = {"MAX": torch.max, "MIN": torch.min}


def scratch(core):
    return core.empty((1, 64), F32)


@on_a_core
def test_one_row_for_all(core):
    for _ in core.seeds(3):
        for name, formula in WITH_ROW.items():
            rows, cols = tail()
            full, row = numbers((rows + 1, cols), F16, 1), numbers((1, cols), F16, 1)
            shape = rows + 1, up(cols, 16)
            for a, b in (full, row), (row, full):
                result = core.result(full.shape, F16, shape)
                core.run(f"TCOLEXPAND{name}", result, core.holding(a, shape), core.holding(b, shape))
                expect(result, formula(a, b))
            core.reset()


@on_a_core
def test_a_fixed_tile_takes_a_row_only_within_the_chips_steps(core):
    full, row = core.holding(torch.ones(2, 2048), (2, 2048)), core.holding(torch.ones(1, 2048))
    core.run("TCOLEXPANDADD", core.result((2, 2048), F32, (2, 2048)), full, row)
    core.refuses("limit", "8,160", "TCOLEXPANDADD", core.result((2, 2048), F32, (2, 2048), fixed=True), full, row)


@on_a_core
def test_arithmetic(core):
    for _ in core.seeds():
        a, b = numbers(shape := tail(), F32, 1), numbers(shape, F32, -3, 3)
        small, powers = numbers(shape, I32, -4, 4), numbers(shape, I32, 0, 9)
        for name, operands, wanted in (
            ("TNEG", [b], -b),
            ("TDIVS from", [a], (3 / a.double())),
            ("TPOW", [a, b], a.double() ** b.double()),
            ("TPOW", [small, powers], small**powers),
            ("TPOWS", [b], b.double() ** 3),
        ):
            result = core.result(shape, operands[0].dtype)
            core.run(name, result, *map(core.holding, operands), scratch(core), x=3)
            expect(result, wanted)
            core.reset()
        total = core.holding(a)
        core.run("TAXPY", total, core.holding(b), x=0.5)
        assert torch.equal(total.values, a + b * 0.5)


@on_a_core
def test_a_cast_with_scratch_wraps(core):
    values, result = torch.tensor([[1.9, -200.0, 300.0, 128.0]], dtype=F16), core.result((1, 4), I8)
    core.run("TCVT wrapping", result, core.holding(values), scratch(core))
    expect(result, values.to(I16).to(I8))


@on_a_core
def test_select_with_a_scalar(core):
    for _ in core.seeds():
        values = numbers(shape := tail(), F32)
        bits = torch.randint(256, (shape[0], up(shape[1], 8) // 8), dtype=U8)
        chosen = (bits[..., None] >> torch.arange(8) & 1).flatten(1)[:, : shape[1]].bool()
        result = core.result(shape, F32)
        core.run("TSELS", result, core.holding(bits), core.holding(values), scratch(core), x=-7)
        expect(result, values.where(chosen, -7))


@on_a_core
def test_the_first_of_equal_extremes_wins(core):
    for _ in core.seeds():
        for name, find in EXTREMES.items():
            values = numbers(tail(), I32, -3, 3).float()
            for way, dim in ("ROW", 1), ("COL", 0):
                wanted = find(values, dim, keepdim=True)
                best, places = (core.result(wanted.values.shape, dtype) for dtype in (F32, I32))
                core.run(f"T{way}ARG{name}", best, places, core.holding(values), scratch(core))
                expect(best, wanted.values), expect(places, wanted.indices)

            core.reset()
            pair = torch.stack([values, values.flip(1)])
            best, places = (core.result(values.shape, dtype) for dtype in (F32, I32))
            numbered = [core.holding(torch.full(values.shape, index, dtype=I32)) for index in (0, 1)]
            core.run(f"TPARTARG{name}", best, *map(core.holding, pair), places, *numbered)
            expect(best, find(pair, 0).values), expect(places, find(pair, 0).indices)
            core.reset()


@on_a_core
def test_to_int8_and_back(core):
    for seed in core.seeds():
        values = numbers(shape := tail(), F32)
        scales, offsets = numbers((shape[0], 1), F32, 1, 30), numbers((shape[0], 1), I32).float() * (seed % 2)
        columns = [core.holding(each) for each in (scales, offsets)]
        small, back, source = core.result(shape, I8), core.result(shape, F32), core.holding(values)
        core.run("TQUANT", small, source, columns[0], scratch(core), columns[1], n=[seed % 2])
        expect(small, wanted := (values * scales + offsets).round().clamp(-128, 127))
        assert source.in_doubt[source.valid].all()
        core.run("TDEQUANT", back, small, *columns)
        expect(back, (wanted - offsets) * scales)
