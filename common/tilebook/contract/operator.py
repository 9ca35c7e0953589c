"""An operator's contract: the one declaration that checks, benchmarks, the tuner and torch.ops all read."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from tilebook.contract.dtypes import FLOATS
from tilebook.contract.precision import Comparison
from tilebook.errors import ArgumentTypeError

Shape = tuple[int, ...]
Arguments = tuple[Any, ...]  # every argument of an operator, in order, with the defaults filled in
Launch = Callable[..., None]  # a sample's launch(*outputs, *arguments)
Example = Callable[[Shape, torch.dtype], dict[str, Any]]


class Case:
    """A named input: the operator's `example` at `shape`, with some arguments replaced.

    A list in `replace` becomes a tensor in the case's dtype, and a function is applied to the example's argument.
    `quick` cases make the default run, in their first dtype. `only` limits a case to "ascend" or "cuda".
    """

    def __init__(
        self,
        name: str,
        shape: Shape,
        /,
        *,
        dtypes: Sequence[torch.dtype] = FLOATS,
        quick: bool = False,
        only: str | None = None,
        example: Example | None = None,
        **replace: Any,
    ) -> None:
        self.name, self.shape, self.dtypes = name, tuple(shape), tuple(dtypes)
        self.quick, self.only, self.example, self.replace = quick, only, example, replace

    def __repr__(self) -> str:
        return f"Case({self.name!r}, {self.shape})"

    def runs_on(self, cuda: bool) -> bool:
        return self.only in (None, "cuda" if cuda else "ascend")


@dataclasses.dataclass(eq=False, kw_only=True)
class Operator:
    """What a sample's spec.py declares. `reference`, `eager` and `flops` take the same arguments as `infer`."""

    # Has the operator's signature. It checks the arguments and returns empty outputs: one tensor, or a tuple.
    # It must not read any tensor's values, as its answer is cached.
    infer: Callable[..., Any]
    # The right answer. Floating-point tensors arrive as fp64.
    reference: Callable[..., Any]
    # PyTorch's own way, in the inputs' dtype: the peer for both error and speed.
    eager: Callable[..., Any]
    # Says why an output is not close enough to the reference, or returns None.
    bound: Callable[[Comparison], str | None]
    # Random arguments, by name, for a shape and dtype.
    example: Example
    cases: Sequence[Case]
    flops: Callable[..., int]
    benchmarks: Sequence[Case] = ()
    # backward(*grad_outputs, *outputs, *arguments) gives a tuple with a gradient, or None, for each argument.
    # Without one, gradients come from differentiating `reference` in fp32.
    backward: Callable[..., Any] | None = None
    # A sample with one operator leaves the name out and takes its folder's, so a copy is a new operator at once.
    name: str = ""
    folder: Path = dataclasses.field(default=Path(), init=False)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.infer)

    @functools.cached_property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.signature.parameters)

    def bind(self, *args: Any, **kwargs: Any) -> Arguments:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{self.name}({', '.join(self.parameters)}): {error}") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def named(self, arguments: Arguments) -> dict[str, Any]:
        return dict(zip(self.parameters, arguments, strict=True))

    def arguments(self, case: Case, dtype: torch.dtype, device: torch.device | str = "cpu") -> Arguments:
        """The case's arguments on `device`. They are the same on every call, and keep their strides."""
        device = torch.device(device)
        # A GPU draws its own numbers, since its cases run to gigabytes.
        source = device if device.type == "cuda" else torch.device("cpu")
        with torch.random.fork_rng([source] if source.type == "cuda" else []), source:
            (torch.cuda.manual_seed if source.type == "cuda" else torch.default_generator.manual_seed)(0)
            named = (case.example or self.example)(case.shape, dtype)
            for name, value in case.replace.items():
                if isinstance(value, list):
                    value = torch.tensor(value, dtype=torch.float64).to(dtype)
                named[name] = value(named[name]) if callable(value) else value
        if "device" in self.parameters:
            named["device"] = device
        return self.bind(**{name: _moved(value, device) for name, value in named.items()})

    def bytes_moved(self, arguments: Arguments, outputs: Sequence[torch.Tensor]) -> int:
        """The least traffic: each input read once and each output written once."""
        return sum(t.numel() * t.element_size() for t in (*arguments, *outputs) if isinstance(t, torch.Tensor))


def as_tuple(outputs: Any) -> tuple[torch.Tensor, ...]:
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def _moved(value: Any, device: torch.device) -> Any:
    if not isinstance(value, torch.Tensor) or value.device.type == device.type:
        return value
    storage = value.as_strided((value.untyped_storage().nbytes() // value.element_size(),), (1,), 0)
    return storage.to(device).as_strided(value.shape, value.stride(), value.storage_offset())
