"""Kernels that are built by `with pypto.function(...)`, and run later on tensors from pypto.from_torch.

The block runs before there are any values, so it is only sketched: on zeros, with one iteration of each loop. When
the values arrive, its source runs again, with the variables that it began with.
"""

import ast
import contextlib
import copy
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pypto
import torch

from tilebook.ascend import private
from tilebook.emu import bodies, syntax
from tilebook.emu.call import Call, this_call
from tilebook.emu.faults import PYPTO_FOLDER, KernelFault, Site, fault, here
from tilebook.emu.launch import execute
from tilebook.emu.outputs import Written
from tilebook.emu.policy import Audience
from tilebook.emu.redirect import emulating
from tilebook.emu.scalar import Scalar
from tilebook.emu.tile import OPERATIONS, Tile, torch_dtype
from tilebook.errors import UnsupportedError

_CONTAINERS = (list, tuple, dict, set)
_RECORDER = range(1)  # what `as` binds. A block may loop over it, which runs the loop's body once.
Runner = Callable[["Graph", Sequence[Any]], None]  # takes torch tensors


class Graph:
    """One `with pypto.function(...)` block, as it was entered."""

    def __init__(self, name: str, arguments: Sequence[Any], frame: types.FrameType) -> None:
        self.name, self.site = name, Site(frame.f_code.co_filename, frame.f_lineno)
        variables = {**frame.f_globals, **frame.f_locals}
        self.variables = {key: _own_copy(value) for key, value in variables.items()}
        self.block = syntax.place(*self.site).statement
        for item in self.block.items[-1:] if isinstance(self.block, ast.With) else ():
            if isinstance(item.optional_vars, ast.Name):
                self.variables[item.optional_vars.id] = _RECORDER
        self.arguments = [argument for argument in arguments if isinstance(argument, pypto.Tensor)]
        tensors = [*self.arguments, *_tensors_in(list(variables.values()))]
        self.declared = {id(tensor): (tensor, private.as_annotation(tensor)) for tensor in tensors}
        names = {id(value): key for key, value in variables.items()}
        self.names = [names.get(id(tensor), f"argument {n}") for n, tensor in enumerate(self.arguments, 1)]

    @contextlib.contextmanager
    def sketching(self) -> Iterator[range]:
        """Lets the block set its variables, for later lines to look at. What depends on values is left to the run."""
        with emulating(Call(is_sketch=True)), self._as_tiles([_zeros(self._annotation(a)) for a in self.arguments]):
            try:
                yield _RECORDER
            except (KernelFault, ZeroDivisionError) as error:
                if getattr(error, "kind", None) == "symbolic":
                    raise
            left = [(tensor, tensor.static, tensor.dtype) for tensor in self.arguments if not tensor.dynamic]
        for tensor, shape, dtype in left:  # `out[:] = value` gives `out` the value's shape
            if list(shape) != tensor.shape:
                tensor.__dict__ = vars(pypto.Tensor(list(shape), dtype, tensor.name))

    def launch(self, tensors: Sequence[Any], audience: Audience) -> list[Written]:
        if len(tensors) != len(self.arguments):
            problem = f"{self.name} was built for {len(self.arguments)} tensors, and is run on {len(tensors)}."
            raise fault("argument", problem, f"pass one for each tensor that is named at {self.site}.")
        with contextlib.ExitStack() as until_the_end:

            def body(tiles: list[Tile], axes: Mapping[str, Scalar]) -> None:
                until_the_end.enter_context(self._as_tiles(tiles))
                this_call().arguments[:] = tiles[:] = self.arguments
                variables = {key: _own_copy(value) for key, value in self.variables.items()}
                parameters = [variables[name] for name in self._code.co_varnames[: self._code.co_argcount]]
                bodies.call(types.FunctionType(self._code, variables), parameters, axes, {}, parsed=False)

            annotations = [*map(self._annotation, self.arguments)]
            return execute(self.name, self.site, self.names, tensors, annotations, body, audience)

    def _annotation(self, tensor: Any) -> Any:
        return self.declared[id(tensor)][1]

    @contextlib.contextmanager
    def _as_tiles(self, tiles: Sequence[Tile]) -> Iterator[None]:
        """The block may reach its tensors through any variable, so each object itself becomes a tile."""
        given = {id(tensor): tile for tensor, tile in zip(self.arguments, tiles, strict=True)}
        saved = [(tensor, vars(tensor)) for tensor, _ in self.declared.values()]
        try:
            for key, (tensor, declared) in self.declared.items():
                if key in given or all(isinstance(n, int) for n in declared.shape):
                    tile = given.get(key) or OPERATIONS["tensor"](declared.shape, declared.dtype)
                    tensor.__class__, tensor.__dict__ = Tile, vars(tile)
            yield
        finally:
            for tensor, state in saved:
                tensor.__class__, tensor.__dict__ = pypto.Tensor, state

    @functools.cached_property
    def _code(self) -> types.CodeType:
        """The block as a function, whose parameters are the variables that it both finds and assigns."""
        block = self.block
        if not isinstance(block, ast.With) or any(isinstance(node, ast.Yield) for node in ast.walk(block)):
            raise UnsupportedError(
                f"{self.site}: emu needs the kernel's lines in a file, directly under `with pypto.function(...):`."
            )
        names = [node for node in ast.walk(block) if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)]
        parameters = [ast.arg(name) for name in sorted({node.id for node in names} & self.variables.keys())]
        signature = ast.arguments(posonlyargs=[], args=parameters, kwonlyargs=[], kw_defaults=[], defaults=[])
        function = ast.FunctionDef(name=self.name, args=signature, body=block.body, decorator_list=[])
        module = ast.fix_missing_locations(ast.Module([ast.copy_location(function, block)], []))
        return next(c for c in compile(module, self.site.file, "exec").co_consts if isinstance(c, types.CodeType))


def _zeros(annotation: Any) -> Tile:
    shape = [size if isinstance(size, int) else 1 for size in annotation.shape]
    tile = Tile(torch.zeros((), dtype=torch_dtype(annotation.dtype), device="cpu").expand(shape)).numbered()
    tile.dynamic = [axis for axis, size in enumerate(annotation.shape) if not isinstance(size, int)]
    return tile


def _own_copy(value: Any) -> Any:
    """A list that the block appends to must start afresh in each run."""
    return copy.copy(value) if type(value) in _CONTAINERS else value


def _tensors_in(value: Any, depth: int = 3) -> Iterator[Any]:
    if type(value) is pypto.Tensor:
        yield value
    elif depth and type(value) in _CONTAINERS:
        for item in value.values() if type(value) is dict else value:
            yield from _tensors_in(item, depth - 1)


def patches(runners: list[Runner]) -> Iterator[tuple[Any, str, Any]]:
    """Each object, the attribute to set on it, and the value. The last of `runners` gets each call."""
    theirs, from_torch, built = pypto.function, pypto.from_torch, list[Graph]()

    def function(name: str, *args: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_filename.startswith(PYPTO_FOLDER):  # its parser, compiling a jit kernel
            return theirs(name, *args)
        built[:] = [Graph(name, args, caller)]
        return built[0].sketching()

    def remembering(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        converted = from_torch(tensor, *args, **kwargs)
        converted.torch_tensor = tensor
        return converted

    def run_once(*tensors: Any) -> None:
        if not built or not all(hasattr(tensor, "torch_tensor") for tensor in tensors):
            raise UnsupportedError(
                f"{here()}: emu runs the last kernel that `with pypto.function(...)` built, on tensors from "
                "pypto.from_torch. Both must be called by those names, inside `tilebook run` or host_kernels."
            )
        runners[-1](built[0], [tensor.torch_tensor for tensor in tensors])

    yield pypto, "function", function
    yield pypto, "from_torch", remembering
    yield pypto.runtime, private.RUN_LAST_FUNCTION, run_once
