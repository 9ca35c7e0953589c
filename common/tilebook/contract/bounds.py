"""The ready-made bounds. Each says why an output is not close enough to the reference, or returns None."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from tilebook.contract.dtypes import dtype_name
from tilebook.contract.precision import FLUSH_BELOW, Comparison, ulp
from tilebook.errors import SetupError

Bound = Callable[[Comparison], str | None]

FP32_RELATIVE = 2e-5
_ENOUGH_FOR_STATISTICS = 64  # elements
_ROUNDING = 4 * torch.finfo(torch.float32).eps  # what a few operations in fp32 do to a value that they carry along


def last_place(c: Comparison) -> str | None:
    """1 ULP of the rounded reference in 16 bits, and 2e-5 relative in fp32."""
    allowed, name = ulp(c.rounded, c.dtype), "1 ULP"
    if c.dtype == torch.float32:
        # Only among subnormals is one ULP the larger of the two.
        allowed, name = torch.maximum(FP32_RELATIVE * c.rounded.abs(), allowed), "2e-5 relative"
    problem = c.within(allowed, name)
    if problem and c.peer is not None and not cancelling()(c) and (c.error(c.peer, c.rounded) > allowed).any():
        problem += ". PyTorch misses this bound too: if the formula's terms cancel, use bound=cancelling()"
    return problem or _missed_change(c, c.rounded) or _lost_change(c)


def ulps(n: float, *, fp32: float | None = None) -> Bound:
    """`n` ULP of the rounded reference, in the output's dtype. If `fp32` is given, an fp32 output gets that many."""
    for count in n, 0 if fp32 is None else fp32:
        if not (isinstance(count, int | float) and 0 <= count < math.inf):
            raise SetupError(f"ulps() takes numbers of 0 or more, as in bound=ulps(1, fp32=4), got {count!r}.")

    def bound(c: Comparison) -> str | None:
        count = fp32 if fp32 is not None and c.dtype == torch.float32 else n
        gap = ulp(c.rounded, c.dtype) if c.dtype.is_floating_point else 1.0
        return c.within(count * gap, f"{count:g} ULP") or _lost_change(c)

    return bound


def exact(c: Comparison) -> str | None:
    """The rounded reference itself, down to the sign of a zero."""
    got = c.got.double()
    same_zero = (c.rounded != 0) | (got.signbit() == c.rounded.signbit())
    return c.within(0.0, "the exact value") or c.everywhere(same_zero, "a zero has the wrong sign")


def cancelling(size: Callable[[Comparison], Tensor] | None = None) -> Bound:
    """For sums whose terms cancel: 1 ULP, plus 2e-5 of `size(c)`, which adds up the magnitudes of each one's terms.

    With no `size`, the largest result along the last axis stands in for it.
    """

    def bound(c: Comparison) -> str | None:
        if c.got.numel() == 0:
            return None
        terms = (size(c) if size else c.reference).double().abs().nan_to_num(0.0, 0.0)
        terms = terms if size else terms.amax(-1, keepdim=True)
        problem = c.within(ulp(c.rounded, c.dtype) + FP32_RELATIVE * terms, "1 ULP plus 2e-5 of its terms")
        return problem or _missed_change(c, terms, are_its_own=bool(size)) or _lost_change(c)

    return bound


def _missed_change(c: Comparison, terms: Tensor, are_its_own: bool = False) -> str | None:
    """A share of the whole value would hide a small change in place. So only the change gets 2e-5, the rest rounding.

    The change may cancel too. The largest in the row stands in for its terms, unless the spec has counted more.
    """
    if c.before is None or not c.got.numel() or not c.dtype.is_floating_point:
        return None
    terms, before = terms.abs().nan_to_num(0.0, 0.0), c.before.double()
    change = (c.reference - before).abs().nan_to_num(math.inf, math.inf).where(c.rounded.isfinite(), 0.0)
    change = change.amax(-1, keepdim=True)
    if are_its_own:
        change = torch.maximum(change, (terms - before.abs()).nan_to_num(0.0))
    allowed = ulp(c.rounded, c.dtype) + _ROUNDING * terms + FP32_RELATIVE * change
    problem = c.within(allowed, "rounding plus 2e-5 of its change")
    return problem and f"{problem}. Look for a small term that is missing. If it is only rounded often, use ulps(n)"


def _lost_change(c: Comparison) -> str | None:
    """In 16 bits a whole update may be a single ULP, which a kernel that does nothing would be allowed."""
    if c.before is None or c.got.element_size() > 2 or not c.dtype.is_floating_point:
        return None
    moves = (c.rounded != c.before) & c.rounded.isfinite() & (c.rounded.abs() >= FLUSH_BELOW)
    stayed = moves & (c.got == c.before)
    if stayed.sum() < max(8, int(moves.sum()) / 2):  # a few may lie near a tie
        return None
    return f"{c.everywhere(~stayed, 'the change is lost')}. Compute in fp32, and round once"


def like_pytorch(c: Comparison) -> str | None:
    """For long sums, whose order is free: RMS error within 1.5 times PyTorch's own, and the largest within 5 times."""
    if (problem := _as_good_as_pytorch(c)) or c.got.numel() < _ENOUGH_FOR_STATISTICS:
        return problem
    # PyTorch may have lost the result altogether, as its LayerNorm does at 1e20. That excuses nothing.
    ours, tenth = c.error(c.got, c.reference), _rms(c.rounded.nan_to_num(0.0, 0.0, 0.0)) / 10
    if 0 < tenth < _rms(ours):
        return c.everywhere(ours <= tenth, "as wrong as PyTorch, by over a tenth of the result's RMS", ours)
    return None


def _as_good_as_pytorch(c: Comparison) -> str | None:
    if c.got.numel() == 0:
        return None
    # Where PyTorch overflows or has no result, it counts as one ULP off, so that it excuses nothing.
    theirs = ulp(c.rounded, c.dtype)
    if c.peer is not None:
        theirs = torch.where(c.peer.isfinite(), c.error(c.peer, c.reference), theirs)
    ours = c.error(c.got, c.reference)
    size = c.rounded.abs().nan_to_num(0.0, 0.0)
    floor = 4 * torch.finfo(c.dtype).eps if c.dtype == torch.float32 else 0.0
    if c.got.numel() < _ENOUGH_FOR_STATISTICS:  # PyTorch may hit a few values exactly, by luck
        floor = max(floor, torch.finfo(c.dtype).eps)

    largest = max(5 * float(theirs.max()), floor * float(size.max()))
    rms_limit = max(1.5 * _rms(theirs), floor * _rms(size))
    problem = c.everywhere(ours <= largest, f"beyond 5x PyTorch's largest error ({largest:.3g})", ours)
    if problem or _rms(ours) <= rms_limit:
        return problem
    return c.everywhere(ours <= rms_limit, f"RMS error {_rms(ours):.3g} is over 1.5x PyTorch's ({rms_limit:.3g})", ours)


def nearest_integer(c: Comparison) -> str | None:
    """For integers made by rounding. The reference gives the unrounded value, which is saturated to the dtype.

    Within fp32's noise of a tie either neighbour passes, but an exact tie goes to even. NaN has no right integer.
    """
    limits, got = torch.iinfo(c.dtype), c.got.double()
    wanted = c.reference.double().clamp(limits.min, limits.max)
    off = (got - wanted).abs()
    is_near_tie = (off > 0.5) & (off <= 0.5 + FP32_RELATIVE * wanted.abs())
    return c.everywhere((got == wanted.round()) | is_near_tie | wanted.isnan(), "not the nearest integer", off)


def any_order_among_ties(scores: Callable[[Comparison], Tensor]) -> Bound:
    """For indices into the last axis of `scores(c)`: each is used once, and picks the reference's score."""

    def bound(c: Comparison) -> str | None:
        table = scores(c)
        if problem := c.everywhere((c.got >= 0) & (c.got < table.shape[-1]), "an index out of range"):
            return problem
        got, wanted = (index.long().reshape(*table.shape[:-1], -1) for index in (c.got, c.reference))
        ours, theirs = table.gather(-1, got), table.gather(-1, wanted)
        agree = (ours == theirs) | (ours.isnan() & theirs.isnan())
        uses = torch.zeros_like(table, dtype=torch.long).scatter_add(-1, got, torch.ones_like(got)).gather(-1, got)
        return c.everywhere(agree.view(c.got.shape), "an index of another score") or c.everywhere(
            (uses == 1).view(c.got.shape), "a repeated index"
        )

    return lambda c: bound(c) if c.got.numel() else None


def like_a_gradient(c: Comparison) -> str | None:
    """Right but for cancellation, or else as good as PyTorch's own gradient, which may rightly be all noise."""
    return cancelling()(c) and _as_good_as_pytorch(c)


def way_out(c: Comparison, bound: Bound) -> str:
    """To add to a failure. If PyTorch's own result is no closer and fails too, the bound or the case may be wrong."""
    if c.peer is None or c.peer.shape != c.got.shape or not c.dtype.is_floating_point or not c.got.numel():
        return ""
    peer = c.peer.to(c.dtype)
    ours, theirs = (float(c.error(each, c.reference).nan_to_num(math.inf, math.inf).max()) for each in (c.got, peer))
    if ours > theirs or not bound(dataclasses.replace(c, got=peer)):
        return ""
    looser = {"cancelling()": cancelling(), "like_pytorch": like_pytorch}
    if passing := [name for name, other in looser.items() if not other(c)]:
        advice = f"If that is close enough, the spec can give it the bound {' or '.join(passing)}, which it passes."
    else:
        advice = (
            "If its terms cancel, give cancelling(size) the sum of their magnitudes. If not, the formula loses this "
            f"case in {dtype_name(c.dtype)}: compute it in a steadier form, or change the case."
        )
    return f"\nPyTorch's result fails too, and is no closer: {theirs:.2g} off, against {ours:.2g}. {advice}"


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
