"""Counts what a launch function moves with PyTorch's own operators, which no model of its kernels can see."""

from typing import Any

import torch

from tilebook.contract.operator import stored_bytes
from tilebook.environment.torch_private import EagerDispatchMode, tree_leaves

# These take a tensor for its shape alone, or only to overwrite it.
_IGNORE_FIRST = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
# These read no more of their first operand than they write.
_PICK_FROM_FIRST = {"gather", "index", "index_select", "embedding", "take"}


class CopyCounter(EagerDispatchMode):
    """`bytes` grows by what each operator in the block reads and writes."""

    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.is_view or name == "_unsafe_view" or "empty" in name:
            return result
        operands = args, {key: value for key, value in (kwargs or {}).items() if key != "out"}
        read, written = (
            [stored_bytes(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
            for tree in (operands, result)
        )
        if name in _IGNORE_FIRST:
            read[0] = 0
        elif name in _PICK_FROM_FIRST:
            read[0] = min(read[0], sum(written))
        self.bytes += sum(read) + sum(written)
        return result
