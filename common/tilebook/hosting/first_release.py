"""Kernels in the style of PyPTO 0.1: a plain function with no annotations, called on tensors from pypto.from_torch."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import pypto

from tilebook.ascend import private
from tilebook.emu import bodies
from tilebook.emu.faults import fault
from tilebook.emu.launch import execute
from tilebook.emu.outputs import Written
from tilebook.emu.policy import Audience
from tilebook.emu.releases import FIRST
from tilebook.emu.scalar import Scalar
from tilebook.emu.tile import Tile
from tilebook.hosting import releases


def is_its_style(args: Sequence[Any]) -> bool:
    return any(isinstance(arg, pypto.Tensor) for arg in args)


class PlainCall:
    """That release had no parser. It recorded what the function did, as `with pypto.function` still does."""

    def __init__(self, kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.source = private.source_function(kernel)
        self.site = bodies.definition(self.source.__code__)
        bound = inspect.signature(self.source).bind(*args, **kwargs)
        bound.apply_defaults()
        self.arguments = bound.arguments
        self.converted = {name: value for name, value in self.arguments.items() if isinstance(value, pypto.Tensor)}
        for name, tensor in self.converted.items():
            if not hasattr(tensor, "torch_tensor"):
                problem = f"`{name}` is a pypto.Tensor with no values."
                raise fault("argument", problem, "pass a torch.Tensor, and annotate the parameter.", self.site)
        self.tensors = [tensor.torch_tensor for tensor in self.converted.values()]
        releases.note("a kernel that is called on tensors from pypto.from_torch", FIRST, self.site)

    def launch(self, tensors: Sequence[Any], audience: Audience) -> list[Written]:
        def body(tiles: list[Tile], axes: Mapping[str, Scalar]) -> None:
            given = self.arguments | dict(zip(self.converted, tiles, strict=True))
            bodies.call(self.source, [*given.values()], axes, {}, parsed=False)

        annotations = [*map(private.as_annotation, self.converted.values())]
        return execute(self.source.__name__, self.site, [*self.converted], tensors, annotations, body, audience)
