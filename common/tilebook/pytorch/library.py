"""Registers an operator as torch.ops.tilebook.<name>, with its fake implementation and its gradients."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tilebook.contract.operator import Launch, Operator
from tilebook.environment.torch_private import without_autocast
from tilebook.pytorch import gradients, schema
from tilebook.pytorch.binding import binder
from tilebook.runtime import call

NAMESPACE = "tilebook"

_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def register(operator: Operator, name: str, kernel_map: Mapping[str, Launch] | None = None) -> Callable[..., Any]:
    """Define the op and return it. `kernel_map` replaces the sample's kernel on the device types that it names."""
    bind = binder(operator)  # the dispatcher leaves out arguments that have their default value

    def run(*args: Any) -> Any:
        with torch.no_grad(), without_autocast():
            return call.call(operator, bind(args, {}), kernel_map=kernel_map)

    def infer(*args: Any) -> Any:
        return operator.infer(**operator.named(bind(args, {})))

    schemas = schema.schemas(operator)
    for choice, text in schemas.items():
        overload = name + _overload_suffix(choice, list(schemas))
        qualified = f"{NAMESPACE}::{overload}"
        _library.define(overload + text, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(overload, run, "CompositeExplicitAutograd")
        torch.library.register_fake(qualified, infer, lib=_library)
        if is_factory(operator):
            _library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
        else:
            backward, save = (functools.partial(step, operator) for step in (gradients.backward, gradients.save))
            torch.library.register_autograd(qualified, backward, setup_context=save, lib=_library)
    packet = getattr(getattr(torch.ops, NAMESPACE), name)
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
