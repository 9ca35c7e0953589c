"""Runs an operator on DTensors: each process runs the kernel on its own shards.

Where the shards are not independent, or the spec has no `sharding`, the tensors are gathered first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tilebook.contract.operator import Arguments, Operator, as_tuple
from tilebook.errors import ArgumentError, SetupError, UnsupportedError

Named = dict[str, Any]


def call(function: Callable[..., Any], operator: Operator, arguments: Arguments) -> Any:
    """`function` is the operator's, for plain tensors. Any of those among the arguments count as replicated."""
    if operator.changes:
        raise UnsupportedError(f"{operator.name} writes in place, so it takes no DTensor. Pass each one's .to_local().")
    named = operator.named(arguments)
    mesh = next(value.device_mesh for value in arguments if isinstance(value, DTensor))
    tensors = {key: _on_mesh(key, value, mesh) for key, value in named.items() if isinstance(value, Tensor)}
    # On meta tensors only the spec's checks run, so every process refuses alike, and before any waits for another.
    on_meta = {k: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for k, t in tensors.items()}
    wholes = as_tuple(operator.infer(**named | on_meta))

    cuts, results = zip(*(_plan(operator, named | tensors, along) for along in range(mesh.ndim)), strict=True)
    rule = operator.sharding
    if rule and rule.counted and named["reduction"] != "none" and any(cuts):
        total = call(function, operator, tuple((named | {"reduction": "none"}).values())).float().sum()
        counted = rule.counted(**named | tensors).sum().redistribute(mesh, [Replicate()] * mesh.ndim)
        total = total.redistribute(mesh, [Replicate()] * mesh.ndim)
        return (total / counted if named["reduction"] == "mean" else total).to(wholes[0].dtype)

    for key, tensor in tensors.items():
        placements = [Shard(cut[key]) if key in cut else Replicate() for cut in cuts]
        # A tensor that every process has whole gets a part of its gradient from each that does a part of the work.
        gradients = [Partial() if cut and key not in cut else p for cut, p in zip(cuts, placements, strict=True)]
        named[key] = tensor.redistribute(mesh, placements).to_local(grad_placements=gradients)
    if rule and rule.once and any(out.is_partial() and mesh.get_local_rank(at) for at, out in enumerate(results)):
        named |= rule.once(**named)

    summed = [Replicate() if result.is_partial() else result for result in results]
    outputs = [
        DTensor.from_local(out, mesh, results, shape=whole.shape, stride=whole.stride()).redistribute(mesh, summed)
        for out, whole in zip(as_tuple(function(**named)), wholes, strict=True)
    ]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _on_mesh(name: str, tensor: Tensor, mesh: Any) -> DTensor:
    if not isinstance(tensor, DTensor):
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    if tensor.device_mesh != mesh:
        raise ArgumentError(f"{name}: expected the first DTensor's mesh {mesh}, got {tensor.device_mesh}")
    return tensor


def _plan(operator: Operator, named: Named, along: int) -> tuple[dict[str, int], Placement]:
    """Along one axis of the mesh: the axis at which each argument is cut, and how the outputs then lie."""
    if (rule := operator.sharding) is None:
        return {}, Replicate()
    first = next(value for value in named.values() if isinstance(value, DTensor))
    try:
        matrices = {key: axis for key, axis in rule.summed.items() if named[key] is not None and named[key].dim() > 1}
        if matrices and all(named[key].placements[along] == Shard(axis) for key, axis in matrices.items()):
            return dict(rule.summed), Partial()
        if type(placement := first.placements[along]) is Shard:
            axis = placement.dim % first.dim()
            if names := [key for key in rule.cut(axis, **named) if named[key] is not None]:
                return dict.fromkeys(names, axis), Shard(axis)
    except KeyError as error:
        raise SetupError(f"{operator.name} has no parameter {error}, which its `sharding` names.") from None
    return {}, Replicate()
