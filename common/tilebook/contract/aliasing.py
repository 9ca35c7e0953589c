"""What an operator that writes in place must know of its tensors: whether any of them share memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tilebook.errors import ArgumentError, UnsupportedError


class SharedMemoryError(ArgumentError, UnsupportedError):
    """Two arguments that are written in place overlap. Callers may catch it as either kind."""


def unaliased(named: Mapping[str, Any], changes: Sequence[str]) -> tuple[Any, ...]:
    """The arguments, with a copy of any input that lies in a changed one's memory. Changed ones may not overlap."""
    spans = {name: _span(value) for name, value in named.items() if isinstance(value, Tensor) and value.numel()}
    changed = [name for name in changes if name in spans]
    for name in changed:
        if not named[name].is_contiguous() and repeats(named[name]):
            raise ArgumentError(
                f"{name}: expected a tensor to write in place, got one whose elements share memory, as they do after "
                ".expand(). Pass a .clone() of it."
            )
    near = [
        (a, b) for a in changed for b in spans if a != b and spans[a][0] < spans[b][1] and spans[b][0] < spans[a][1]
    ]
    for name, other in near:
        if other in changed and overlap(named[name], named[other]):
            raise SharedMemoryError(f"{name} and {other} share memory, and both are written. Give each its own.")
    copied = {other for _, other in near if other not in changed}
    return tuple(value.clone() if name in copied else value for name, value in named.items())


def overlap(a: Tensor, b: Tensor) -> bool:
    """Exact, since two caches are often interleaved in one allocation."""
    steps = Counter({1: a.itemsize + b.itemsize - 2})
    for tensor in a, b:
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            steps[stride * tensor.itemsize] += size - 1
    # Going forwards from a's first byte and backwards from b's last, the two meet.
    return _reaches(_span(b)[1] - 1 - a.data_ptr(), sorted(steps.items(), reverse=True))


def repeats(tensor: Tensor) -> bool:
    """Whether two of its elements lie at one address."""
    for axis, size in enumerate(tensor.shape):
        rest = tensor[(0,) * axis]
        if size > 1 and overlap(rest[:1], rest[1:]):
            return True
    return False


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _reaches(distance: int, steps: Sequence[tuple[int, int]]) -> bool:
    """Whether steps add up to `distance`. Each is a length and how often it may be taken, and the longest is first."""
    if not steps or not steps[0][0]:
        return distance == 0
    (length, most), rest = steps[0], steps[1:]
    fewest = -((sum(each * times for each, times in rest) - distance) // length)
    return any(_reaches(distance - n * length, rest) for n in range(max(fewest, 0), min(most, distance // length) + 1))
