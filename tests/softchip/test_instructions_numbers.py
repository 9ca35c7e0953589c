"""TCVT, which is every number format and every way of rounding."""

import itertools

import pytest
import torch

pytest.importorskip("pypto")

from softchip.one_core import (
    BF16,
    DTYPES,
    F16,
    F32,
    I16,
    I32,
    I64,
    ROUNDINGS,
    UNWRITTEN,
    expect,
    numbers,
    on_a_core,
    tail,
)
from tilebook.ascend import rules

NAMED = dict(
    zip(["fp32", "fp16", "bf16", "int64", "int32", "uint32", "int16", "uint16", "int8", "uint8"], DTYPES, strict=True)
)
PAIRS = [(NAMED[a], NAMED[b]) for a, targets in rules.CASTS.items() for b in targets if "bool" not in (a, b)]
TO_WHOLE = {
    "RINT": torch.round,
    "ROUND": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "FLOOR": torch.floor,
    "CEIL": torch.ceil,
    "TRUNC": torch.trunc,
}


def cast(core, values, dtype, mode="NONE"):
    parts = []
    for part in values.split(8192):
        core.reset()
        dst = core.result((1, len(part)), dtype, (1, 8224))
        core.run("TCVT", dst, core.holding(part[None], (1, 8224)), n=[ROUNDINGS.index(mode)])
        assert not dst.in_doubt.any()  # no NaN of the user's is taken for a doubt
        parts.append(dst.values[0])
    return torch.cat(parts)


def assert_identical(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), wanted.signbit() | wanted.isnan())


def every(dtype):
    return torch.arange(-(2**15), 2**15).to(I16).view(dtype)


@on_a_core
def test_every_16_bit_float_widens_and_comes_back(core):
    for dtype in F16, BF16:
        assert_identical(cast(core, every(dtype), F32), every(dtype).float())
        assert_identical(cast(core, every(dtype).float(), dtype), every(dtype))


@on_a_core
def test_each_mode_picks_its_neighbour_at_and_beside_every_tie(core):
    for dtype, sign in itertools.product([F16, BF16], [1, -1]):
        last = torch.tensor(torch.inf, dtype=dtype).view(I16).item()
        inner, outer = (torch.arange(start, start + last).to(I16).view(dtype) * sign for start in (0, 1))
        gaps = inner.double().diff()
        tie = (inner.double() + torch.cat([gaps, gaps[-1:]]) / 2).float()  # the last lies on the way to infinity
        inner_is_even = inner.view(I16) % 2 == 0
        even, odd = torch.where(inner_is_even, inner, outer), torch.where(inner_is_even, outer, inner)
        below, above = (inner, outer)[::sign]
        values = torch.cat([tie.nextafter(inner.float()), tie, tie.nextafter(outer.float()), inner.float()])
        for mode, wanted in {
            "NONE": (inner, even, outer),
            "RINT": (inner, even, outer),
            "ROUND": (inner, outer, outer),
            "FLOOR": [below] * 3,
            "CEIL": [above] * 3,
            "TRUNC": [inner] * 3,
            "ODD": [odd] * 3 if dtype == F16 else (inner, even, outer),
        }.items():
            assert_identical(cast(core, values, dtype, mode), torch.cat([*wanted, inner]))


@on_a_core
def test_far_past_the_largest_fp16(core):
    inf = torch.inf
    for mode, wanted in {"RINT": [inf, -inf], "TRUNC": [65504, -65504], "FLOOR": [65504, -inf]}.items():
        assert cast(core, torch.tensor([1e9, -1e9, inf]), F16, mode).tolist() == [*wanted, inf]


@on_a_core
def test_floats_become_integers_by_the_mode_and_always_saturate(core):
    for source, target in PAIRS:
        if source.is_floating_point and not target.is_floating_point:
            values = every(BF16 if source == F32 else source).to(source)
            low, high = torch.iinfo(target).min, torch.iinfo(target).max
            for mode, whole in {**TO_WHOLE, "NONE": torch.trunc}.items():
                exact = whole(values.double()).nan_to_num(0)
                wanted = torch.where(exact >= high, high, exact.clamp(low, 2.0**63 - 1024).long())
                assert torch.equal(cast(core, values, target, mode).long(), wanted), (source, target, mode)


@on_a_core
def test_fp32_to_fp32_rounds_to_a_whole_number(core):
    values = every(F16).float()
    for mode, whole in {**TO_WHOLE, "NONE": torch.round}.items():
        assert_identical(cast(core, values, F32, mode), whole(values.double()).float())


@on_a_core
def test_integers_saturate_and_round_once(core):
    wide = torch.tensor([2**31, -(2**31) - 1, 2**60 + 5, -(2**63), 2**60 + 2**36 + 1, 2**60 + 2**36, -7])
    assert torch.equal(cast(core, wide, I32), wide.clamp(-(2**31), 2**31 - 1).int())
    assert cast(core, wide, F32)[4:].tolist() == [2**60 + 2**37, 2**60, -7]
    words = torch.tensor([2**24 + 1, -(2**24) - 1, 40000, 2051], dtype=I32)
    assert cast(core, words, I16).tolist() == [32767, -32768, 32767, 2051]
    assert cast(core, words, F32, "CEIL").tolist() == [2**24 + 2, -(2**24), 40000, 2051]
    assert_identical(cast(core, words, F16, "FLOOR"), words.half())  # this one takes no mode
    assert_identical(cast(core, every(I16), F16), every(I16).half())
    assert torch.equal(cast(core, words, I64), words.long())


@on_a_core
def test_every_cast_of_the_chip_keeps_to_its_tail_and_follows_doubt(core):
    for source, target in PAIRS:
        for _ in core.seeds(3):
            x = numbers(tail(), I32, 0, 99).to(source)
            dst, src = core.result(x.shape, target), core.holding(x)
            core.run("TCVT", dst, src, n=[0])
            expect(dst, x)
            src.doubts[0, 0] = UNWRITTEN
            core.run("TCVT", dst, src, n=[0])
            assert dst.in_doubt.nonzero().tolist() == [[0, 0]]
