"""Sees to it that a write in place reaches a strided argument, even if the launch makes it to a `.contiguous()` copy.

The check fails such a launch, but nothing says that a user's sample has been checked.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilebook.contract.operator import Launch, Operator
from tilebook.environment.torch_private import tree_leaves
from tilebook.runtime import backend_for
from tilebook.runtime.limits import on_meta


def guarded(operator: Operator, kernel: Launch, values: Sequence[Any], can_rehearse: bool) -> Launch:
    """`kernel`, or if it might lose a write to one of `values`, a launch that gives it a copy and copies that back."""
    first = len(values) - len(operator.parameters)
    places = [first + place for place in operator.changed_places if not values[first + place].is_contiguous()]
    if places and can_rehearse:
        places = _in_doubt(operator, kernel, values, places)
    if not places:
        return kernel

    def launch(*given: Any) -> None:
        dense = [value.contiguous() if place in places else value for place, value in enumerate(given)]
        kernel(*dense)
        for place in places:
            given[place].copy_(dense[place])

    return launch


def _in_doubt(operator: Operator, kernel: Launch, values: Sequence[Any], places: list[int]) -> list[int]:
    """Those that the launch copies and does not write afterwards, as a run with no memory and no kernels shows."""
    shadows = [v.clone() if isinstance(v, Tensor) and v.is_cpu and not v.dim() else on_meta(v) for v in values]
    watch = _Copies({place: shadows[place] for place in places})
    emu = backend_for("emu")
    try:
        with emu.kernels_off(), watch:
            emu.launch(operator, kernel, torch.empty(0, device="meta"), shadows)
    except Exception:  # it reads a value, say
        return places
    return sorted(watch.copied)


class _Copies(TorchFunctionMode):
    """`copied` has the keys of the tensors that PyTorch has read into other memory since it last wrote to them."""

    def __init__(self, watched: dict[int, Tensor]) -> None:
        super().__init__()
        self.watched, self.copied = watched, set[int]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if made and not (name.startswith("new_") or name.endswith("_like")):
            self.copied |= self._keys((args, kwargs)) - self._keys(made)
        if name in ("copy_", "__setitem__"):
            self.copied -= self._keys(args[0])
        return result

    def _keys(self, tree: Any) -> set[int]:
        memory = [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
        return {key for key, tensor in self.watched.items() if any(tensor.untyped_storage() is m for m in memory)}
