"""Registers an operator as torch.ops.tilebook.<name>, with its fake implementation and its gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tilebook.contract.operator import Launch, Operator, as_tuple
from tilebook.environment.torch_private import call_through, without_autocast
from tilebook.pytorch import schema
from tilebook.pytorch.binding import binder
from tilebook.pytorch.gradients import Autograd
from tilebook.pytorch.screening import screened
from tilebook.runtime import call

NAMESPACE = "tilebook"

_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def register(
    operator: Operator, name: str, kernel_map: Mapping[str, Launch] | None = None
) -> tuple[Callable[..., Any], Autograd]:
    """Define the op and those of its backward. `kernel_map` replaces the sample's kernel on the devices it names."""
    schema.schemas(operator)  # refuses a signature before anything is defined
    autograd = Autograd(operator)
    if autograd.gradients:  # no sample's op can have these names, as theirs never hold two underscores in a row
        autograd.backward_op = _define(autograd.gradients, f"{name}__backward")
        if autograd.gradients.keeping:
            autograd.keeping_op = _define(autograd.gradients.keeping, f"{name}__keeping", autograd)
    return _define(operator, name, autograd, kernel_map), autograd


def _define(
    operator: Operator, name: str, autograd: Autograd | None = None, kernel_map: Mapping[str, Launch] | None = None
) -> Callable[..., Any]:
    bind = binder(operator)  # the dispatcher leaves out arguments that have their default value

    def run(*args: Any) -> Any:
        with torch.no_grad(), without_autocast():
            return call.call(operator, bind(args, {}), kernel_map=kernel_map)

    def infer(*args: Any) -> Any:
        outputs = as_tuple(operator.infer(**operator.named(bind(args, {}))))
        return outputs[0] if len(outputs) == 1 else outputs or None

    schemas = schema.schemas(operator)
    for choice, text in schemas.items():
        overload = name + _overload_suffix(choice, list(schemas))
        qualified = f"{NAMESPACE}::{overload}"
        _library.define(overload + text, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(overload, run, "CompositeExplicitAutograd")
        torch.library.register_fake(qualified, infer, lib=_library)
        if autograd is None or operator.changes or is_factory(operator):
            _library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
        else:
            torch.library.register_autograd(qualified, autograd.backward, setup_context=autograd.save, lib=_library)
    packet = getattr(getattr(torch.ops, NAMESPACE), name)
    if autograd:
        screen = screened(operator, has_gradients=not is_factory(operator))
        for op in packet, *(getattr(packet, overload) for overload in packet.overloads()):
            call_through(op, screen)
    return packet if len(schemas) > 1 else packet.default


def is_factory(operator: Operator) -> bool:
    """Whether no argument has to be a tensor. As in PyTorch, no gradient flows through a factory."""
    return not any(types[0].startswith("Tensor") for types in schema.parameter_types(operator).values())


def _overload_suffix(choice: tuple[str, ...], choices: list[tuple[str, ...]]) -> str:
    """ATen's names: linspace, linspace.Scalar_Tensor, linspace.Tensor_Scalar, linspace.Tensor_Tensor."""
    if choice == choices[0]:
        return ""
    varying = [mine for mine, first, last in zip(choice, choices[0], choices[-1], strict=True) if first != last]
    return "." + "_".join(varying).replace("?", "")
