"""An operator's contract: the one declaration that checks, benchmarks, the tuner and torch.ops all read."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import inspect
import math
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from tilebook.contract.bounds import Bound
from tilebook.contract.dtypes import FLOATS
from tilebook.contract.sharding import Sharding
from tilebook.errors import ArgumentTypeError, SetupError

Shape = tuple[int, ...]
Arguments = tuple[Any, ...]  # every argument of an operator, in order, with the defaults filled in
Launch = Callable[..., None]  # a sample's launch(*outputs, *arguments)
Example = Callable[..., dict[str, Any]]  # example(shape, dtype), which may have keyword parameters too
Autocast = Literal["lower", "lower_if_mixed", "widest", "fp32_weights", "fp32"]

SEED = contextvars.ContextVar("seed", default=0)  # of the random numbers in a case's arguments


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    token = SEED.set(seed)
    try:
        yield
    finally:
        SEED.reset(token)


class Case:
    """A named input: the operator's `example` at `shape`, with some arguments replaced.

    A list in `replace` becomes a tensor, and a function is applied to the example's argument. A name that the
    example takes as a keyword is passed to it. `quick` cases make the default run, in their first dtype; in sim, that
    run leaves those that are not `compiled` to emu. `only` limits a case to "ascend" or "cuda". `cann_us` is the
    measured time of CANN's own kernel, for `tilebook bench` to show.
    """

    CUSTOM = "custom"  # the name of a case that --shape makes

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
        compiled: bool = True,
        check_gradients: bool = True,
        cann_us: float | None = None,
        **replace: Any,
    ) -> None:
        self.name, self.shape, self.dtypes = name, tuple(shape), tuple(dtypes)
        self.quick, self.only, self.example, self.replace = quick, only, example, replace
        self.compiled, self.check_gradients, self.cann_us = compiled, check_gradients, cann_us

    def __repr__(self) -> str:
        return f"Case({self.name!r}, {self.shape})"

    def runs_on(self, cuda: bool) -> bool:
        return self.only in (None, "cuda" if cuda else "ascend")

    def with_settings(self, settings: Mapping[str, Any]) -> "Case":
        changed = copy.copy(self)
        if settings:
            changed.replace, changed.cann_us = {**self.replace, **settings}, None
        return changed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backward:
    """Says that NAME_backward.py has launch(*gradients, *grad_outputs, *kept, *arguments)."""

    # The arguments that get a gradient. In the launch, one that nobody needs is None.
    of: Sequence[str]
    # One bound, or one for each gradient. By default a gradient must pass `cancelling()` or `like_pytorch`.
    bound: Bound | Sequence[Bound] | None = None
    # Like `infer`, for tensors that the forward file's launch_keeping(*outputs, *kept, *arguments) fills too.
    keeps: Callable[..., Any] | None = None
    # Allocates an argument's gradient.
    empty: Callable[[torch.Tensor], torch.Tensor] = lambda argument: argument.new_empty(argument.shape)
    # reference(*grad_outputs, *arguments) gives the right gradients, where autograd of the forward's does not.
    reference: Callable[..., Any] | None = None
    # As the Operator's, and with its arguments, for a backward pass that does not read them all.
    least_bytes: Callable[..., int] | None = None


def _largest_tensor(**named: Any) -> int:
    return max((value.numel() for value in named.values() if isinstance(value, torch.Tensor)), default=0)


@dataclasses.dataclass(eq=False, kw_only=True)
class Operator:
    """What a sample's spec.py declares. `reference`, `eager` and `flops` take the same arguments as `infer`."""

    # Has the operator's signature. It checks the arguments and returns empty outputs: one tensor, or a tuple.
    # It must not read any tensor's values, as its answer is cached.
    infer: Callable[..., Any]
    # The right answer. Floating-point tensors arrive as fp64. If it must round as they were, it can take the optional
    # keyword `given_dtypes`, which is filled with their dtypes by name.
    reference: Callable[..., Any]
    # Says why an output is not close enough to the reference, or returns None. Or one such function for each output.
    bound: Bound | Sequence[Bound]
    # Random arguments, by name, for a shape and dtype.
    example: Example
    cases: Sequence[Case]
    benchmarks: Sequence[Case] = ()
    # PyTorch's own way, in the inputs' dtype: the peer for both error and speed. By default, the reference.
    eager: Callable[..., Any] = None  # type: ignore[assignment]
    flops: Callable[..., int] = _largest_tensor
    # The least bytes that a kernel must load and store, where that is not all of each tensor, as with a paged cache.
    least_bytes: Callable[..., int] | None = None
    # The outputs' names, for tables and for bounds that look at other outputs.
    outputs: Sequence[str] = ()
    # The arguments that it writes in place. `reference` and `eager` give their new values after the outputs.
    changes: Sequence[str] = ()
    # The `float | Tensor` arguments that are new on every call. torch.compile would make a graph for each float, so
    # under it they arrive as 0-d fp64 tensors on the CPU.
    varying: Sequence[str] = ()
    # A Backward for kernels, or a function: backward(*grad_outputs, *outputs, *arguments) gives a tuple with a
    # gradient, or None, for each argument. Without either, gradients come from differentiating `reference` in fp32.
    backward: Backward | Callable[..., Any] | None = None
    # How its floating-point tensors are cast under torch.autocast. By default they are not.
    autocast: Autocast | None = None
    # Which shards of DTensors it can work on alone. By default they are gathered first.
    sharding: Sharding | None = None
    # Checks what `infer` may not read, such as indices. Only for CPU tensors: on a device it would have to wait.
    check_values: Callable[..., None] | None = None
    # A sample with one operator leaves the name out and takes its folder's, so a copy is a new operator at once.
    name: str = ""
    folder: Path = dataclasses.field(default=Path(), init=False)
    file: Path | None = dataclasses.field(default=None, init=False)  # one that the user named, in place of the usual
    kept: int = dataclasses.field(default=0, init=False)  # how many outputs are there only for the backward pass

    entry: ClassVar[str] = "launch"  # the function in the sample's file
    is_backward: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.eager is None:
            self.eager = self.reference
        for field, names in ("changes", self.changes), ("varying", self.varying):
            if unknown := set(names) - set(self.parameters):
                raise SetupError(f"`{field}` names {min(unknown)!r}, which is none of {', '.join(self.parameters)}.")
        if self.autocast not in (None, *(rules := typing.get_args(Autocast))):
            raise SetupError(f"`autocast` is {self.autocast!r}, which is none of {', '.join(rules)}.")
        self.changed_places = tuple(map(self.parameters.index, self.changes))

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

    def run_reference(self, widened: dict[str, Any], given_dtypes: dict[str, torch.dtype]) -> Any:
        """The reference on `widened` arguments. It is told the dtypes that they came in, if it asks."""
        asks = "given_dtypes" in inspect.signature(self.reference).parameters
        return self.reference(**widened, **({"given_dtypes": given_dtypes} if asks else {}))

    def output_names(self, count: int) -> Sequence[str]:
        return self.outputs or (["out"] if count == 1 else [f"output {index}" for index in range(count)])

    def place(self, outputs: Sequence[torch.Tensor], arguments: Arguments) -> torch.Tensor:
        """A tensor that the operator writes. Its device is where the call runs."""
        return outputs[0] if outputs else arguments[self.changed_places[0]]

    def takes(self, name: str) -> bool:
        """Whether a case may set it."""
        return name in self.parameters or name in _keywords(self.example)

    def adapt(self, launch: Launch) -> Launch:
        """The sample's launch function, made to take (*outputs, *arguments)."""
        return launch

    def arguments(self, case: Case, dtype: torch.dtype, device: torch.device | str = "cpu") -> Arguments:
        """The case's arguments on `device`. They are the same on every call, and keep their strides."""
        device = torch.device(device)
        # A GPU draws its own numbers, since its cases run to gigabytes.
        source = device if device.type in ("cuda", "meta") else torch.device("cpu")
        with torch.random.fork_rng([source] if source.type == "cuda" else []), source:
            (torch.cuda.manual_seed if source.type == "cuda" else torch.default_generator.manual_seed)(SEED.get())
            example = case.example or self.example
            options = {k: v for k, v in case.replace.items() if k in _keywords(example) and not callable(v)}
            named = example(case.shape, dtype, **options)
            for name, value in case.replace.items():
                if name in options and (name in named or name not in self.parameters):
                    continue
                if isinstance(value, list):
                    is_integer = isinstance(old := named.get(name), torch.Tensor) and not old.is_floating_point()
                    own = named[name].dtype if is_integer else None
                    value = torch.tensor(value, dtype=own or torch.float64).to(own or dtype)
                named[name] = value(named[name]) if callable(value) else value
        if "device" in self.parameters:
            named["device"] = device
        return self.bind(**{name: _moved(value, device) for name, value in named.items()})

    def bytes_moved(self, arguments: Arguments, outputs: Sequence[torch.Tensor]) -> int:
        """The least traffic: by default, each input read once, and each output or changed argument written once."""
        if self.least_bytes:
            return int(self.least_bytes(**self.named(arguments)))
        values = (*arguments, *outputs, *(arguments[place] for place in self.changed_places))
        return sum(stored_bytes(value) for value in values if isinstance(value, torch.Tensor))


def stored_bytes(tensor: torch.Tensor) -> int:
    """An expanded axis repeats the same memory, so it counts once."""
    sizes = (size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return math.prod(sizes) * tensor.element_size()


def as_tuple(outputs: Any) -> tuple[torch.Tensor, ...]:
    return (outputs,) if isinstance(outputs, torch.Tensor) else () if outputs is None else tuple(outputs)


def output_count(infer: Callable[..., Any]) -> int:
    """How many tensors it returns, by its annotation."""
    hint = typing.get_type_hints(infer).get("return")
    return 0 if hint is type(None) else len(typing.get_args(hint)) if typing.get_origin(hint) is tuple else 1


def _keywords(example: Example) -> list[str]:
    return list(inspect.signature(example).parameters)[2:]


def _moved(value: Any, device: torch.device) -> Any:
    if not isinstance(value, torch.Tensor) or value.device.type == device.type:
        return value
    storage = value.as_strided((value.untyped_storage().nbytes() // value.element_size(),), (1,), 0)
    return storage.to(device).as_strided(value.shape, value.stride(), value.storage_offset())
