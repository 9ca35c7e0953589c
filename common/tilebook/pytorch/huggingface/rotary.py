"""Swaps the rotation of queries and keys for `ops.rope`.

transformers has no extension point there: attention calls a function of its own file. So that function is wrapped.
The wrapper knows a swapped model by its tables, which have one column for each pair, and passes all other calls on.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tilebook.environment.torch_private import has_hooks
from tilebook.errors import UnsupportedError
from tilebook.pytorch.huggingface.known import DECODERS, require_kernel, require_known
from tilebook.pytorch.registry import shipped

rope = shipped("rope")


def is_rotary(_name: str, module: nn.Module) -> bool:
    return type(module).__name__.endswith("RotaryEmbedding")


def swap(embedding: nn.Module, model: nn.Module) -> nn.Module:
    require_known(embedding, [f"{name}RotaryEmbedding" for name in DECODERS], "a rotary embedding")
    if has_hooks(embedding):
        raise UnsupportedError("it has a hook, or was swapped before")
    for part in model.modules():  # one of another make would not understand the narrower tables
        is_foreign = type(part).__module__ != type(embedding).__module__ or "forward" in vars(part)
        if is_foreign and type(part).__name__.endswith("Attention"):
            raise UnsupportedError(f"a {type(part).__name__} with a forward of its own may read its tables")
    require_kernel(rope, model)
    embedding.register_forward_hook(_OnePerPair(type(embedding).__module__))
    return embedding


class _OnePerPair:
    """A forward hook. transformers' tables hold each angle twice."""

    def __init__(self, file: str) -> None:
        self.file, holder, name = file, sys.modules[file], "apply_rotary_pos_emb"
        if isinstance(function := getattr(holder, name), nn.Module):  # as it is when `kernels` is installed
            holder, name = function, "forward"  # type: ignore[assignment]
        if not hasattr(getattr(holder, name), "tilebook"):
            setattr(holder, name, _wrapped(getattr(holder, name)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.file,)  # so that a pickled model wraps the function where it is loaded

    def __call__(self, _module: nn.Module, _inputs: Any, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        return tuple(table[..., : table.shape[-1] // 2].contiguous() for table in tables)


def _wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def apply(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if 2 * cos.shape[-1] != q.shape[-1]:
            return original(q, k, cos, sin, *args, **kwargs)
        if len(cos) == 1:  # the same positions for the whole batch
            cos, sin = cos[0], sin[0]
        q, k = rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        return q.transpose(1, 2), k.transpose(1, 2)

    vars(apply)["tilebook"] = True
    return apply
