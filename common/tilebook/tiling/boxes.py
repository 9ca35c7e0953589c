"""A tensor that is reduced along one axis, seen as a box of four axes: any axis, any length, most layouts."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from tilebook.tiling import chip
from tilebook.tiling.strides import enclosing, split_rows

AS_STORED = (0, 1, 2, 3)
# Each gives, for each of the output's axes, the input's. A core can swap a tile's last two axes, and a store can swap
# the two before the last. That covers transposed matrices, heads swapped with tokens, and channels_last.
ORDERS = (AS_STORED, (0, 1, 3, 2), (0, 2, 1, 3), (0, 3, 1, 2))


@dataclasses.dataclass(frozen=True)
class Box:
    """The input, with its axes in the order that they have in memory."""

    sizes: tuple[int, ...]
    axis: int  # the one that is reduced
    order: tuple[int, ...]  # one of ORDERS
    start: tuple[int, ...]  # its offsets in the contiguous tensor that holds it

    @property
    def is_rows(self) -> bool:
        """Whether this is a plain matrix that is reduced along its rows."""
        return self.axis == 3 and self.order == AS_STORED and self.sizes[:2] == (1, 1)


def as_boxes(
    dim: int, out: torch.Tensor, x: torch.Tensor, *others: torch.Tensor
) -> Iterator[tuple[Box, list[torch.Tensor]]]:
    """x's Box, and all the tensors with four axes. Usually this yields once.

    All but `x` must be contiguous. `x` is copied if its order is none of ORDERS, or differs from that of `others`.
    """
    length = x.shape[dim] if x.dim() else 1
    if length == 1:  # such an axis may have any stride
        dim, out, x = 1, out.view(-1, 1), x.contiguous().as_strided((x.numel(), 1), (1, 1))
    found = _as_stored(x, dim % x.dim(), [AS_STORED] if others else ORDERS)
    if not found:
        yield from as_boxes(dim, out, x.contiguous(), *others)
        return
    box, stored = found
    if stored.numel() <= chip.MAX_ELEMENTS:
        shape = [box.sizes[axis] for axis in box.order]
        yield box, [out.view(shape), stored, *(other.view(shape) for other in others)]
        return
    tensors = [tensor.view(x.shape).movedim(dim, -1) for tensor in (out, x, *others)]
    matrices = [tensor.contiguous().view(-1, length) for tensor in tensors]
    for pieces in split_rows(*matrices):
        yield from as_boxes(1, *pieces)
    if not tensors[0].is_contiguous():
        tensors[0].copy_(matrices[0].view(tensors[0].shape))


def _as_stored(x: torch.Tensor, dim: int, orders: Sequence[tuple[int, ...]]) -> tuple[Box, torch.Tensor] | None:
    """None if x's layout is beyond the kernels. A contiguous one never is."""
    sizes, steps, reduced = list[int](), list[int](), -1
    for axis, (size, step) in enumerate(zip(x.shape, x.stride(), strict=True)):
        if axis == dim:
            reduced = len(sizes)
        elif size == 1:
            continue
        elif len(sizes) - 1 > reduced and steps[-1] == size * step:  # neighbours in memory too, so they are one axis
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(step)
    in_memory = sorted(range(len(sizes)), key=steps.__getitem__, reverse=True)
    added = 4 - len(sizes)
    order = (*range(added), *(added + in_memory.index(axis) for axis in range(len(sizes))))
    if order not in orders or min(steps) != 1:
        return None
    ordered = x.as_strided(sizes, steps).permute(*in_memory)
    stored, start = enclosing(ordered)
    box = Box((1,) * added + tuple(ordered.shape), order[added + reduced], order, (0,) * added + start)
    return box, stored[(None,) * added]
