"""An operator's gradients: its backward kernels, its spec's formula, or else autograd through its reference."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilebook.contract import catalog
from tilebook.contract.backward import differentiate, gradients_of
from tilebook.contract.operator import Arguments, Backward, Operator, as_tuple, output_count
from tilebook.environment.torch_private import without_autocast
from tilebook.errors import UnsupportedError
from tilebook.pytorch.shortcut import needs_dispatcher
from tilebook.runtime.call import call


class SlowGradientWarning(UserWarning):
    """An operator has no backward kernel, so its gradients come from its reference."""


class Autograd:
    """What torch.library calls for one operator. `backward_op` and `keeping_op` run its backward's launches."""

    backward_op: Callable[..., Any]
    keeping_op: Callable[..., Any] | None = None

    def __init__(self, operator: Operator) -> None:
        self.operator, self.count = operator, output_count(operator.infer)
        self.gradients = gradients_of(operator) if isinstance(operator.backward, Backward) else None
        # The device types that have backward kernels.
        self.devices = tuple(
            device
            for cuda, devices in ((False, ("cpu", "npu", "meta")), (True, ("cuda",)))
            if self.gradients and catalog.kernel_file(operator.folder, cuda, backward=True)
            for device in devices
        )
        # For calls in which only autograd has a stake: the forward pass, and the one that keeps tensors.
        keeping = self.gradients and self.gradients.keeping
        self.direct = [self._function(forward) for forward in (operator, keeping) if forward]

    def _function(self, forward: Operator) -> Callable[..., Any]:
        def run(ctx: Any, *arguments: Any) -> Any:
            self.save(ctx, arguments, outputs := call(forward, arguments))
            return outputs

        methods = {"forward": staticmethod(run), "backward": staticmethod(self.backward)}
        function: Any = type(f"tilebook_{forward.name}_", (torch.autograd.Function,), methods)
        return function.apply

    def wants_keeping(self, arguments: Arguments) -> bool:
        if self.keeping_op is None or not torch.is_grad_enabled():
            return False
        return any(isinstance(v, Tensor) and v.requires_grad and v.device.type in self.devices for v in arguments)

    def save(self, ctx: Any, inputs: Arguments, output: Any) -> None:
        outputs, kept = as_tuple(output)[: self.count], as_tuple(output)[self.count :]
        if kept:
            ctx.mark_non_differentiable(*kept)
            ctx.set_materialize_grads(False)  # or each would cost a tensor of zeros
            ctx.layouts = [(out.shape, out.dtype, out.device) for out in outputs]
        # Only a formula gets the floating-point outputs. Otherwise the caller stays free to change them in place.
        is_formula = callable(self.operator.backward)
        values = (*(out if is_formula or not out.is_floating_point() else None for out in outputs), *inputs, *kept)
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
        ctx.others = [None if isinstance(value, Tensor) else value for value in values]

    def backward(self, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        operator, count = self.operator, self.count
        saved = [other if one is None else one for one, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        end = count + len(operator.parameters)
        outputs, arguments, kept = saved[:count], tuple(saved[count:end]), saved[end:]
        if kept:
            grads = tuple(
                torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
                for grad, (shape, dtype, device) in zip(grads, ctx.layouts, strict=False)
            )
        # The dispatcher drops trailing arguments that have their default value, and wants no gradients for them.
        asked = ctx.needs_input_grad
        with without_autocast():
            if callable(operator.backward):
                return tuple(operator.backward(*grads, *outputs, *arguments))[: len(asked)]
            has_kernels = grads[0].device.type in self.devices
            if has_kernels and not torch.is_grad_enabled():  # a kernel's result cannot be differentiated again
                found = self._by_kernels(arguments, grads, kept, asked)
            else:
                found = {}
                if not has_kernels:
                    _warn_once(operator, grads[0].device.type)
            if rest := [place for place, need in enumerate(asked) if need and place not in found]:
                found |= _through_reference(operator, arguments, outputs, grads, rest)
        return tuple(found.get(place) for place in range(len(asked)))

    def _by_kernels(
        self, arguments: Arguments, grads: Sequence[Tensor], kept: Sequence[Tensor], asked: Sequence[bool]
    ) -> dict[int, Tensor]:
        assert self.gradients
        if self.keeping_op and not kept:  # the forward op was called directly
            kept = self.keeping_op(*arguments)[self.count :]
        needed = self.gradients.needed(arguments, asked)
        if not needed:
            return {}
        values = (needed, *grads, *kept, *arguments)
        is_plain = not torch.compiler.is_dynamo_compiling() and not needs_dispatcher(values)
        results = as_tuple(call(self.gradients, values) if is_plain else self.backward_op(*values))
        places = map(self.operator.parameters.index, self.gradients.of)
        return {place: results[bit] for bit, place in enumerate(places) if needed >> bit & 1}


@functools.cache
def _warn_once(operator: Operator, device_type: str) -> None:
    warnings.warn(
        f"{operator.name} has no backward kernel for {device_type} tensors. Its gradients come from running its "
        "PyTorch reference again in fp32, which is right but slow.",
        SlowGradientWarning,
        stacklevel=2,
    )


def _through_reference(
    operator: Operator, arguments: Arguments, ours: Sequence[Any], grads: Sequence[Tensor], wanted: Sequence[int]
) -> dict[int, Tensor]:
    """The gradients of the arguments at the `wanted` places, computed in fp32 and rounded once."""
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        wide = [_in_fp32(value) for value in arguments]
        for index in wanted:
            # A node of its own for each argument, or a tensor that is passed twice would be counted four times.
            keep_history = higher_order and wide[index].requires_grad
            wide[index] = wide[index].view_as(wide[index]) if keep_history else wide[index].detach().requires_grad_()
        # A reference that rounds on the way must do so here too, or it is another function than the kernel's.
        dtypes = {name: value.dtype for name, value in operator.named(arguments).items() if isinstance(value, Tensor)}
        outputs = as_tuple(operator.run_reference(operator.named(tuple(wide)), dtypes))
    found = differentiate(outputs, grads, [wide[index] for index in wanted], higher_order)
    if found is None:
        raise UnsupportedError(
            f"{operator.name} has no gradient, as autograd cannot follow its reference. "
            f"Give the Operator in {operator.folder / 'spec.py'} a `backward`."
        )
    for mine, theirs in zip(ours, outputs, strict=True):
        if mine is not None and not theirs.is_floating_point():
            one = _one_if_equal(mine, theirs, operator.name)
            found = [grad * one for grad in found]
    return {index: grad.to(arguments[index].dtype) for index, grad in zip(wanted, found, strict=True)}


@torch.library.custom_op("tilebook::_one_if_equal", mutates_args=())
def _one_if_equal(ours: Tensor, theirs: Tensor, name: str) -> Tensor:
    """An op whose result is used, so that torch.compile neither has to trace the comparison nor drops it."""
    if not torch.equal(ours.long(), theirs.long()):
        raise UnsupportedError(
            f"{name}: its reference picks other indices than its kernel did, as happens among ties, so the reference's "
            "gradient would be wrong. Give its Operator a `backward` that follows the kernel's outputs."
        )
    return ours.new_ones((), dtype=torch.float32)


_one_if_equal.register_fake(lambda ours, theirs, name: ours.new_empty((), dtype=torch.float32))


def _in_fp32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4 else value
