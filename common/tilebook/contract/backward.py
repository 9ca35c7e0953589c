"""An operator's backward pass as an operator of its own, so that all that checks, times and tunes one serves both."""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilebook.contract.bounds import like_a_gradient
from tilebook.contract.operator import SEED, Arguments, Backward, Case, Launch, Operator, as_tuple, output_count
from tilebook.errors import SetupError


@dataclasses.dataclass(eq=False, kw_only=True)
class Keeping(Operator):
    """The forward pass, with the tensors that the backward keeps as further outputs."""

    entry = "launch_keeping"


@dataclasses.dataclass(eq=False, kw_only=True)
class Gradients(Operator):
    """Takes (needed, *grad_outputs, *kept, *arguments), and gives a gradient for each name in `of`.

    `needed` has a bit for each of those names. A gradient that is not needed has no elements.
    """

    forward: Operator
    keeping: Keeping | None
    of: Sequence[str]
    is_backward = True

    def needed(self, arguments: Arguments, asked: Sequence[bool] | None = None) -> int:
        """The bits for the forward `arguments` that can have a gradient, and that autograd has `asked` for."""
        places = map(self.forward.parameters.index, self.of)
        return sum(
            1 << bit
            for bit, place in enumerate(places)
            if _is_float(arguments[place]) and (asked is None or (place < len(asked) and asked[place]))
        )

    def after(self, arguments: Arguments, outputs: Sequence[Tensor]) -> Arguments:
        """Its arguments, with random grad_outputs, after a forward pass that gave `outputs` and then what it keeps."""
        count, place = output_count(self.forward.infer), outputs[0].device
        source = torch.Generator(place if place.type == "cuda" else "cpu").manual_seed(SEED.get() + 1)
        grads = [torch.randn(out.shape, generator=source, device=source.device).to(out) for out in outputs[:count]]
        return (self.needed(arguments), *grads, *outputs[count:], *arguments)

    def arguments(self, case: Case, dtype: torch.dtype, device: torch.device | str = "cpu") -> Arguments:
        """What the forward pass keeps is left empty here."""
        arguments = self.forward.arguments(case, dtype, device)
        return self.after(arguments, as_tuple((self.keeping or self.forward).infer(**self.forward.named(arguments))))

    def takes(self, name: str) -> bool:
        return self.forward.takes(name)

    def adapt(self, launch: Launch) -> Launch:
        """A sample's backward launch sees None for what is not needed, and only the floating-point grad_outputs."""
        first, count = len(self.of) + 1, output_count(self.forward.infer)

        def adapted(*values: Any) -> None:
            gradients = [values[bit] if values[first - 1] >> bit & 1 else None for bit in range(first - 1)]
            grads = [grad for grad in values[first : first + count] if grad.is_floating_point()]
            if any(grad.numel() for grad in grads):
                launch(*gradients, *grads, *values[first + count :])
            else:
                for gradient in values[: first - 1]:
                    gradient.zero_()

        return adapted


@functools.cache
def gradients_of(forward: Operator) -> Gradients | None:
    """None if the operator has no `backward` of its own."""
    if forward.backward is None:
        return None
    hints = typing.get_type_hints(forward.infer)
    tensors = [name for name in forward.parameters if Tensor in (hints.get(name), *typing.get_args(hints.get(name)))]
    declared = forward.backward if isinstance(forward.backward, Backward) else Backward(of=tensors)
    if unknown := set(declared.of) - set(forward.parameters):
        raise SetupError(f"{forward.name} has no parameter {min(unknown)!r}, which its Backward(of=...) names.")
    count, kept = output_count(forward.infer), output_count(declared.keeps) if declared.keeps else 0
    grad_names = [f"grad_{name}".replace(" ", "_") for name in forward.output_names(count)]
    leading = {"needed": int} | dict.fromkeys([*grad_names, *(f"kept_{index}" for index in range(kept))], Tensor)

    def own(named: dict[str, Any]) -> dict[str, Any]:
        return {name: named[name] for name in forward.parameters}

    def wanted(named: dict[str, Any]) -> list[str]:
        return [name for bit, name in enumerate(declared.of) if named["needed"] >> bit & 1]

    def in_order(found: dict[str, Tensor], named: dict[str, Any]) -> tuple[Tensor, ...]:
        return tuple(found[name] if name in found else named[grad_names[0]].new_empty(0) for name in declared.of)

    def infer(**named: Any) -> tuple[Tensor, ...]:
        return in_order({name: declared.empty(named[name]) for name in wanted(named)}, named)

    def by_autograd(formula: Callable[..., Any], **named: Any) -> tuple[Tensor, ...]:
        leaves = {name: named[name].detach().requires_grad_() for name in wanted(named)}
        with torch.enable_grad():
            outputs = as_tuple(formula(**own(named) | leaves))
        found = differentiate(outputs, [named[name] for name in grad_names], list(leaves.values()))
        return in_order(dict(zip(leaves, found or map(torch.zeros_like, leaves.values()), strict=True)), named)

    def reference(given_dtypes: dict[str, torch.dtype] | None = None, **named: Any) -> tuple[Tensor, ...]:
        if declared.reference is None:
            dtypes = given_dtypes or {name: value.dtype for name, value in named.items() if isinstance(value, Tensor)}
            return by_autograd(lambda **widened: forward.run_reference(widened, dtypes), **named)
        grads = [named[name] for name in grad_names if named[name].is_floating_point()]
        found = dict(zip(declared.of, as_tuple(declared.reference(*grads, *own(named).values())), strict=True))
        return in_order({name: found[name] for name in wanted(named)}, named)

    gradients = Gradients(
        infer=_declare(infer, forward, leading, len(declared.of)),
        reference=reference,
        eager=functools.partial(by_autograd, forward.eager),
        bound=declared.bound or like_a_gradient,
        outputs=[f"grad_{name}" for name in declared.of],
        example=forward.example,
        cases=[case for case in forward.cases if case.check_gradients],
        benchmarks=forward.benchmarks,
        flops=lambda **named: 2 * forward.flops(**own(named)),
        least_bytes=(lambda **named: least_bytes(**own(named))) if (least_bytes := declared.least_bytes) else None,
        name=f"{forward.name}_backward",
        forward=forward,
        keeping=_keeping(forward, declared.keeps, count, kept) if declared.keeps else None,
        of=tuple(declared.of),
    )
    gradients.folder, gradients.file = forward.folder, forward.file
    return gradients


def differentiate(
    outputs: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor], create_graph: bool = False
) -> Sequence[Tensor] | None:
    """The gradients of `inputs`, or None if no floating-point output depends on any."""
    pairs = [(out, g) for out, g in zip(outputs, grads, strict=True) if out.requires_grad and g.is_floating_point()]
    if not pairs or not inputs:
        return None
    upstream = [grad.to(out.dtype) for out, grad in pairs]
    return torch.autograd.grad(
        [out for out, _ in pairs], inputs, upstream, create_graph=create_graph, materialize_grads=True
    )


def _keeping(forward: Operator, keeps: Callable[..., Any], count: int, kept: int) -> Keeping:
    def infer(**named: Any) -> tuple[Tensor, ...]:
        return (*as_tuple(forward.infer(**named)), *as_tuple(keeps(**named)))

    fields: dict[str, Any] = {
        field.name: getattr(forward, field.name) for field in dataclasses.fields(forward) if field.init
    }
    fields["infer"] = _declare(infer, forward, {}, count + kept)
    keeping = Keeping(**fields)
    keeping.folder, keeping.file, keeping.kept = forward.folder, forward.file, kept
    return keeping


def _declare(infer: Any, forward: Operator, leading: dict[str, Any], outputs: int) -> Callable[..., Any]:
    """Give `infer` the forward's annotated signature, behind the `leading` parameters."""
    first = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in leading]
    infer.__signature__ = inspect.Signature([*first, *forward.signature.parameters.values()])
    returns = types.GenericAlias(tuple, (Tensor,) * outputs)
    infer.__annotations__ = leading | typing.get_type_hints(forward.infer) | {"return": returns}
    return infer


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
