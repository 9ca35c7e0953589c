"""Swaps the rotation of queries and keys for `ops.rope`.

transformers has no extension point there: attention calls a function of its own file. So that function is wrapped.
The wrapper knows a swapped model by a mark on its tables, and passes all other calls on.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilebook.environment.torch_private import has_hooks, version_of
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
    require_kernel(rope, model)
    embedding.register_forward_hook(_OnePerPair(type(embedding).__module__))
    return embedding


class _OnePerPair:
    """A forward hook. transformers' tables hold each angle twice, so it attaches to each the half that rope takes."""

    def __init__(self, file: str) -> None:
        self.file, holder, name = file, sys.modules[file], "apply_rotary_pos_emb"
        if isinstance(function := getattr(holder, name), nn.Module):  # as it is when `kernels` is installed
            holder, name = function, "forward"  # type: ignore[assignment]
        if not hasattr(getattr(holder, name), "tilebook"):
            setattr(holder, name, _wrapped(getattr(holder, name)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.file,)  # so that a pickled model wraps the function where it is loaded

    def __call__(self, _module: nn.Module, _inputs: Any, tables: tuple[Any, Any]) -> None:
        for table in tables:
            table.one_per_pair = _version(table), table[..., : table.shape[-1] // 2].contiguous()


def _version(table: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() else version_of(table)


def _half(table: Tensor) -> Tensor | None:
    """None for another model's table, and for one that has been replaced or changed since."""
    version, half = getattr(table, "one_per_pair", (None, None))
    return half if version is None or _version(table) in (None, version) else None


def _wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def apply(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        half_cos, half_sin = _half(cos), _half(sin)
        if half_cos is None or half_sin is None or args or kwargs:
            return original(q, k, cos, sin, *args, **kwargs)
        cos, sin = (half if half.dtype == q.dtype else half.float() for half in (half_cos, half_sin))
        if len(cos) == 1:  # the same positions for the whole batch
            cos, sin = cos[0], sin[0]
        q, k = rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        return q.transpose(1, 2), k.transpose(1, 2)

    vars(apply)["tilebook"] = True
    return apply
