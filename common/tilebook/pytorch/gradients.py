"""An operator's gradients: its spec's `backward`, or else autograd through the spec's reference formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilebook.contract.operator import Arguments, Operator, as_tuple
from tilebook.environment.torch_private import without_autocast
from tilebook.errors import UnsupportedError


def save(operator: Operator, ctx: Any, inputs: Arguments, output: Any) -> None:
    # The reference is run again, so it needs no outputs, and the caller stays free to change them in place.
    values = (*as_tuple(output), *inputs) if operator.backward else inputs
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
    ctx.others = [None if isinstance(value, Tensor) else value for value in values]


def backward(operator: Operator, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    saved = [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
    # The dispatcher drops trailing arguments that have their default value, and wants no gradients for them.
    needed = ctx.needs_input_grad
    with without_autocast():
        if operator.backward:
            return tuple(operator.backward(*grads, *saved))[: len(needed)]
        found = _through_reference(operator, saved, grads, [index for index, need in enumerate(needed) if need])
    return tuple(found.get(index) for index in range(len(needed)))


def _through_reference(
    operator: Operator, arguments: Sequence[Any], grads: Sequence[Tensor], wanted: Sequence[int]
) -> dict[int, Tensor]:
    """The gradients of the arguments at the `wanted` places, computed in fp32 and rounded once."""
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        wide = [_in_fp32(value) for value in arguments]
        for index in wanted:
            # A node of its own for each argument, or a tensor that is passed twice would be counted four times.
            keep_history = higher_order and wide[index].requires_grad
            wide[index] = wide[index].view_as(wide[index]) if keep_history else wide[index].detach().requires_grad_()
        outputs = as_tuple(operator.reference(**operator.named(tuple(wide))))
    pairs = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
    if not pairs:
        raise UnsupportedError(
            f"{operator.name} has no gradient, as autograd cannot follow its reference. "
            f"Give the Operator in {operator.folder / 'spec.py'} a `backward`."
        )
    found = torch.autograd.grad(
        [output for output, _ in pairs],
        [wide[index] for index in wanted],
        [grad.to(output.dtype) for output, grad in pairs],
        create_graph=higher_order,
        allow_unused=True,
    )
    return {
        index: grad.to(arguments[index].dtype) for index, grad in zip(wanted, found, strict=True) if grad is not None
    }


def _in_fp32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4 else value
