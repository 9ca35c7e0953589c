"""Turns a call's torch tensors into tiles, checking what PyPTO takes on trust."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import pypto
import torch

from tilebook.ascend import private
from tilebook.ascend.cache_key import dynamic_axes
from tilebook.emu.faults import Site, fault
from tilebook.emu.scalar import Scalar
from tilebook.emu.state import warn
from tilebook.emu.tile import PYPTO_DTYPES, Tile, torch_dtype
from tilebook.errors import UnsupportedError
from tilebook.tiling import chip

_MAX_RANK = 5  # the size of the chip's descriptor of a tensor


def as_tiles(
    names: Sequence[str], tensors: Sequence[Any], annotations: Sequence[Any], site: Site
) -> tuple[list[Tile], dict[str, Scalar]]:
    """The tiles, and the size of each axis that the annotations name with pypto.frontend.dynamic."""
    # PyPTO takes every shape from the tensors if any annotation leaves one open, and else from the annotations.
    trusts_annotations = all(
        a.shape and all(isinstance(n, int | pypto.SymbolicScalar) for n in a.shape) for a in annotations
    )
    tiles, named = [], dict[str, Scalar]()
    for name, tensor, annotation in zip(names, tensors, annotations, strict=False):
        data = _shaped(
            name, _typed(name, _checked(name, tensor, site), annotation, site), annotation, site, trusts_annotations
        )
        tile = Tile(data).numbered()
        tile.name, tile.home, tile.format, tile.shared = name, data, annotation.format, False
        declared = list(enumerate(annotation.shape[: data.dim()]))
        tile.dynamic = [axis for axis in dynamic_axes(annotation) if axis < data.dim()]
        for axis, symbol in declared:
            if isinstance(symbol, pypto.SymbolicScalar):
                size = named.setdefault(str(symbol), tile.shape[axis]).value
                if size != data.shape[axis]:
                    problem = f"the axis {symbol} is {data.shape[axis]} in `{name}`, but {size} in an earlier argument."
                    warn("argument", problem, "pass tensors that agree, or give the axes two names.", site)
        tiles.append(tile)
    for first, second in overlapping(tiles):
        first.shared = second.shared = True
    return tiles, named


def check_empty(tiles: Sequence[Tile], site: Site) -> None:
    """After the kernel has run. An empty tensor does no harm while the kernel works on the others alone."""
    is_idle = not any(tile.history for tile in tiles)
    for tile in tiles:
        if tile.home is not None and not tile.home.numel() and (is_idle or tile.used or tile.history):
            problem = f"{tile.label} is empty, which no PyPTO operation supports."
            warn("argument", problem, "return before the call.", site)


def overlapping(tiles: Sequence[Tile]) -> list[tuple[Tile, Tile]]:
    spans = [(t.home.data_ptr(), t.home.data_ptr() + t.home.nbytes, t) for t in tiles if t.home is not None]
    return [(a[2], b[2]) for a, b in itertools.combinations(spans, 2) if a[0] < b[1] and b[0] < a[1]]


def publish(tiles: Sequence[Tile], since: int) -> None:
    """At a barrier, what was written through one argument can be read through another that shares its memory."""
    if not any(tile.history and tile.data is not tile.home for tile in tiles):
        return
    for tile in {id(tile): tile for pair in overlapping(tiles) for tile in pair}.values():
        if is_published(tile) and tile.history and tile.home is not None:
            for time in itertools.takewhile(lambda time: time > since, reversed(tile.history.writes)):
                box = tile.history.writes[time].box
                tile.home[box] = tile.data[box]


def is_published(tile: Tile) -> bool:
    return type(tile) is Tile and tile.home is not None and tile.data.shape == tile.home.shape


def _checked(name: str, tensor: Any, site: Site) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise fault("argument", f"`{name}` is a {type(tensor).__name__}.", "pass a torch.Tensor itself.", site)
    if tensor.device.type != "cpu" or tensor.dtype not in PYPTO_DTYPES:
        advice = "Pass CPU tensors of dtypes that Atlas A2 and A3 compute in; `tilebook run` takes npu tensors too."
        raise UnsupportedError(
            f"{site}: emu cannot take `{name}`, a {tensor.dtype} tensor on {tensor.device}. {advice}"
        )
    if tensor.numel() > chip.MAX_ELEMENTS:
        problem = f"`{name}` has {tensor.numel():,} elements, and PyPTO counts them in 32 bits."
        raise fault("argument", problem, "split it over several calls.", site)
    if not tensor.is_contiguous():
        problem = f"`{name}` is not contiguous. Once a kernel is compiled, PyPTO ignores strides without a word."
        raise fault("argument", problem, "pass `.contiguous()` inputs, and copy an output back afterwards.", site)
    if not 0 < tensor.dim() <= _MAX_RANK:
        problem = f"`{name}` has {tensor.dim()} axes, but a launch takes 1 to {_MAX_RANK}."
        warn("argument", problem, "reshape it before the call.", site)
    return torch.atleast_1d(tensor.detach())


def _typed(name: str, data: torch.Tensor, annotation: Any, site: Site) -> torch.Tensor:
    if not private.declares_dtype(annotation) or (dtype := torch_dtype(annotation.dtype)) == data.dtype:
        return data
    problem = f"`{name}` is {data.dtype}, but its annotation makes PyPTO read the bytes as {annotation.dtype.name}."
    fix = "convert the tensor, or leave the dtype out of the annotation."
    if dtype.itemsize != data.element_size() or dtype.is_floating_point or data.is_floating_point():
        raise fault("argument", problem, fix, site)
    warn("argument", problem, fix, site)
    return data.view(dtype)


def _shaped(name: str, data: torch.Tensor, annotation: Any, site: Site, trusted: bool) -> torch.Tensor:
    declared = annotation.shape
    fixed = [n if isinstance(n, int) and n >= 0 else size for n, size in zip(declared, data.shape, strict=False)]
    if fixed == list(data.shape[: len(fixed)]) and (not trusted or len(declared) == data.dim()):
        return data
    problem = f"`{name}` has the shape {list(data.shape)}, but its annotation says {declared}."
    fix = "pass that shape, or annotate the axes that vary as pypto.STATIC or pypto.DYNAMIC."
    same_size = all(isinstance(n, int) for n in declared) and math.prod(declared) == data.numel()
    if trusted and not same_size:
        raise fault("argument", f"{problem} PyPTO believes the annotation.", fix, site)
    warn("argument", problem, fix, site)
    return data.view(declared) if trusted else data
