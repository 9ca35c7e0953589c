"""pypto.Tensor with values in it."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pypto
import torch

from tilebook.emu import releases
from tilebook.emu.faults import Site, here
from tilebook.emu.scalar import Scalar
from tilebook.emu.state import Loop, current
from tilebook.emu.trace import Step
from tilebook.emu.writes import Box, WriteLog
from tilebook.errors import UnsupportedError

_TORCH_DTYPES = {
    pypto.DT_FP32: torch.float32,
    pypto.DT_FP16: torch.float16,
    pypto.DT_BF16: torch.bfloat16,
    pypto.DT_DOUBLE: torch.float64,
    pypto.DT_BOOL: torch.bool,
    pypto.DT_FP8E4M3: torch.float8_e4m3fn,
    pypto.DT_FP8E5M2: torch.float8_e5m2,
    **{
        getattr(pypto, f"DT_{kind.upper()}{bits}"): getattr(torch, f"{kind}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
PYPTO_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()}

OPERATIONS: dict[str, Callable[..., Any]] = {}  # by their names under `pypto`; the `ops` package fills it


def torch_dtype(dtype: Any) -> torch.dtype:
    if dtype not in _TORCH_DTYPES:
        advice = "Test the kernel with a dtype that PyTorch computes in, such as int8, fp16 or fp32."
        raise UnsupportedError(f"{here()}: emu has no {dtype!r}. {advice}")
    return _TORCH_DTYPES[dtype]


class Junk(NamedTuple):
    """Elements inside a valid shape that come from padding or from memory that nothing wrote.

    They are harmless until they reach an output, so they are followed through each operation, not refused.
    """

    mask: torch.Tensor
    kind: str
    cause: str
    fix: str
    site: Site | None  # None until something reads the unwritten elements
    narrowable: bool = False  # a later pass of PyPTO's may shrink the valid shape to leave them out

    def at(self, mask: torch.Tensor) -> Junk | None:
        return self._replace(mask=mask, site=self.site or here()) if mask.any() else None


class Tile(pypto.Tensor):
    """`data` has the valid shape and `static` is the declared one, so padding is neither stored nor computed.

    The operators, methods and slicing are PyPTO's own: they end in calls of pypto.add and the like.
    """

    name = ""
    format = pypto.TileOpFormat.TILEOP_ND
    cache_policies: frozenset[Any] = frozenset()
    dynamic: Sequence[int] = ()  # the axes whose size is symbolic
    home: torch.Tensor | None = None  # for a kernel's argument: the caller's memory
    reshaped_in_place = False
    blank = False  # declared by pypto.tensor, and not written yet
    declared_in = -1  # the graph, for one that pypto.tensor made
    view_of: Tile | None = None
    window: tuple[Tile, Box] | None = None  # for a view of an argument: the part that each use of the view loads anew
    origin = 0  # in the call's dataflow, the operation that gave it its values
    last_reader = 0  # likewise
    viewed: tuple[int, Site] | None = None  # the last graph that read it as a tensor, and the first line there
    unrounded: torch.Tensor | None = None  # for a bf16 result: the fp32 that the chip passes to the next operation
    is_widened = False  # the fp32 copy of a bf16 operand
    history: WriteLog | None = None
    shared = True  # another tile may hold this memory, so a write must copy it first
    last_read = -1  # a reading of Run.clock
    used = False  # whether anything has read what it now holds
    is_written = False  # in place, through this tile or an alias of it
    scattered = False  # written at places that a tensor's values chose, so the rest is meant to stay
    assigned_in = -1  # the graph of the last `tile[:] = ...`
    carried_by: frozenset[Loop] = frozenset()  # the loops in which it waits for a value from an earlier iteration

    def __init__(self, data: torch.Tensor, static: Sequence[int] | None = None, junk: Junk | None = None) -> None:
        self.data, self.junk = data, junk
        self.static = tuple(data.shape if static is None else static)
        self.born = current.run.iteration
        self.graph = current.run.graph  # the one that last gave it values
        self.step = -1  # the number of the step of the trace that made it

    def numbered(self, step: Step | None = None) -> Tile:
        if self.step < 0:
            self.step = (step or Step()).number
        return self

    @property
    def form(self) -> tuple[int, int | None]:
        """Which tensor of PyPTO's record this is. It records each path through a loop's body apart."""
        return self.step, self.born.path

    id = property(lambda self: self.step)
    dtype = property(lambda self: PYPTO_DTYPES[self.data.dtype])
    nbytes = property(lambda self: math.prod(self.static) * self.data.element_size())
    dim = property(lambda self: len(self.static))

    @property
    def shape(self) -> list[Any]:
        return [Scalar(n, hash((self.step, axis))) if axis in self.dynamic else n for axis, n in enumerate(self.static)]

    @property
    def valid_shape(self) -> list[Scalar]:
        return [Scalar(n, hash((self.step, axis)), strict=False) for axis, n in enumerate(self.data.shape)]

    @property
    def label(self) -> str:
        return f"`{self.name}`" if self.name else "the tensor"

    def __repr__(self) -> str:
        head = f"Tensor(shape={list(self.static)}, valid_shape={list(self.data.shape)}, dtype={self.dtype.name})"
        if self.blank:
            return f"{head}, not written yet"
        spoilt = int(self.junk.mask.sum()) if self.junk else 0
        return head + (f", of which {spoilt} elements are padding or unwritten" if spoilt else "") + f"\n{self.data}"

    def __getitem__(self, key: Any, **options: Any) -> Any:
        if self._names_one_element(key):
            return OPERATIONS["Tensor.__getitem__"](self, key if isinstance(key, tuple) else (key,))
        return _get_slice(self, key, **options)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._names_one_element(key):
            OPERATIONS["Tensor.__setitem__"](self, key if isinstance(key, tuple) else (key,), value)
        else:
            _set_slice(self, key, value)

    def _names_one_element(self, key: Any) -> bool:
        key = key if isinstance(key, tuple) else (key,)
        return len(key) == self.dim and all(isinstance(part, int | pypto.SymbolicScalar) for part in key)

    def __getattr__(self, name: str) -> Any:
        if name in releases.NAMES:
            return functools.partial(getattr(pypto, name), self)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def move(self, other: Tile) -> None:
        OPERATIONS["Tensor.move"](self, other)

    def set_cache_policy(self, policy: Any, value: bool) -> None:
        self.cache_policies = self.cache_policies | {policy} if value else self.cache_policies - {policy}

    def get_cache_policy(self, policy: Any) -> bool:
        return policy in self.cache_policies


# PyPTO wraps each method to note its line in state that all threads share, and that an exception leaves spoilt.
for _name, _method in vars(pypto.Tensor).items():
    if inspect.isfunction(_method) and hasattr(_method, "__wrapped__") and _name not in vars(Tile):
        setattr(Tile, _name, inspect.unwrap(_method))
for _name in ("div", "fmod", "exp", "log", "log2", "log10", "sqrt", "rsqrt", "reciprocal", "remainder"):
    setattr(Tile, _name, getattr(pypto, _name))  # so that they take the `precision_type` of later releases
_get_slice = inspect.unwrap(pypto.Tensor.__getitem__)
_set_slice = inspect.unwrap(pypto.Tensor.__setitem__)
