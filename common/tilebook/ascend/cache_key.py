"""What PyPTO's cache of compiled kernels goes by."""

import weakref
from typing import Any

from tilebook.ascend import private
from tilebook.ascend.compiles import Key, Part
from tilebook.ascend.private import pypto

# For each tensor of a kernel: its name and its dynamic axes.
_declared: weakref.WeakKeyDictionary[private.Kernel, list[tuple[str, list[int]]]] = weakref.WeakKeyDictionary()


def dynamic_axes(annotation: Any) -> list[int]:
    return [
        axis
        for axis, size in enumerate(annotation.shape)
        if isinstance(size, pypto.SymbolicScalar) or size in (pypto.DYNAMIC, pypto.DYN, -1)
    ]


def key_of(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Key:
    """The text of each argument that is no tensor, and each tensor's dtype, rank and sizes that are not dynamic."""
    tensors, options, annotations = private.split_arguments(kernel, args, kwargs)
    if (declared := _declared.get(kernel)) is None:
        names = private.source_function(kernel).__code__.co_varnames
        declared = _declared[kernel] = [
            (name, dynamic_axes(annotation)) for name, annotation in zip(names, annotations, strict=False)
        ]
    parts = []
    for tensor, (name, dynamic) in zip(tensors, declared, strict=True):
        parts.append(Part(name, None, (tensor.dtype, tensor.dim())))
        parts += [Part(name, axis, size) for axis, size in enumerate(tensor.shape) if axis not in dynamic]
    identity, texts = private.module_key(kernel, options)
    parts += [Part(name, None, texts[name], isinstance(value, float)) for name, value in options.items()]
    return Key(identity, tuple(parts))
