"""Runs an operator on DTensors: each process runs the kernel on its own shards.

Where the shards are not independent, or the operator is not listed here, the tensors are gathered first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tilebook.contract.operator import Arguments, Operator, as_tuple
from tilebook.errors import ArgumentError, UnsupportedError

Named = dict[str, Any]


def _rows(*names: str) -> Callable[[int, Named], Sequence[str]]:
    return lambda axis, named: names if axis < named[names[0]].dim() - 1 else ()


# The arguments that are cut along `axis` when the first one is. The outputs are then cut there too.
_CUT_TOGETHER: dict[str, Callable[[int, Named], Sequence[str]]] = {
    **dict.fromkeys(("silu", "gelu"), lambda axis, named: ["x"]),
    **dict.fromkeys(("swiglu", "geglu"), lambda axis, named: ["gate", "up"]),
    **dict.fromkeys(("rms_norm", "linear"), _rows("x")),
    "softmax": lambda axis, named: ["x"] * (axis != named["dim"] % named["x"].dim()),
    "prelu": lambda axis, named: ["x"] * (named["weight"].numel() == 1 or axis != min(1, named["x"].dim() - 1)),
    "ffn": _rows("input"),
    "quant_linear": _rows("x", "x_scale"),
    "add_rms_norm_quant": _rows("x", "residual"),
    "moe_gate": _rows("logits"),
    "cross_entropy": _rows("logits", "target"),
    "rope": lambda axis, named: ["q", "k", *["cos", "sin"] * (named["cos"].dim() == 3)] * (axis == 0),
    "attention": lambda axis, named: ["q", "k", "v"] * (axis == 0),
    "paged_attention": lambda axis, named: ["q", "page_table", "lengths"] * (axis == 0),
}
# Tensor parallelism cuts ffn's inner axis, which leaves each process with a part of the sum.
_INNER_AXIS = {
    "up_fc_weight": 0,
    "up_fc_bias": 0,
    "gate_up_proj_weight": 0,
    "gate_up_proj_bias": 0,
    "down_proj_weight": 1,
}


def call(function: Callable[..., Any], name: str, operator: Operator, arguments: Arguments) -> Any:
    """`function` is the operator's, for plain tensors. Any of those among the arguments count as replicated."""
    if operator.changes:
        raise UnsupportedError(f"{name} writes in place, so it takes no DTensor. Pass each one's .to_local().")
    named = operator.named(arguments)
    mesh = next(value.device_mesh for value in arguments if isinstance(value, DTensor))
    tensors = {key: _on_mesh(key, value, mesh) for key, value in named.items() if isinstance(value, Tensor)}
    # On meta tensors only the spec's checks run, so every process refuses alike, and before any waits for another.
    on_meta = {k: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for k, t in tensors.items()}
    wholes = as_tuple(operator.infer(**named | on_meta))

    cuts, results = zip(*(_plan(name, named | tensors, along) for along in range(mesh.ndim)), strict=True)
    if name == "cross_entropy" and named["reduction"] != "none" and any(cuts):
        total = call(function, name, operator, tuple((named | {"reduction": "none"}).values())).float().sum()
        counted = (tensors["target"] != named["ignore_index"]).sum().redistribute(mesh, [Replicate()] * mesh.ndim)
        total = total.redistribute(mesh, [Replicate()] * mesh.ndim)
        return (total / counted if named["reduction"] == "mean" else total).to(wholes[0].dtype)

    for key, tensor in tensors.items():
        placements = [Shard(cut[key]) if key in cut else Replicate() for cut in cuts]
        # A tensor that every process has whole gets a part of its gradient from each that does a part of the work.
        gradients = [Partial() if cut and key not in cut else p for cut, p in zip(cuts, placements, strict=True)]
        named[key] = tensor.redistribute(mesh, placements).to_local(grad_placements=gradients)
    if any(result.is_partial() and mesh.get_local_rank(along) for along, result in enumerate(results)):
        bias = named["down_proj_bias"]  # the first process adds the bias and the residual for all
        named |= {"beta": 0.0, "down_proj_bias": None if bias is None else bias * 0}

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


def _plan(name: str, named: Named, along: int) -> tuple[dict[str, int], Placement]:
    """Along one axis of the mesh: the axis at which each argument is cut, and how the outputs then lie."""
    inner = [named[key].placements[along] for key in ("up_fc_weight", "down_proj_weight") if name == "ffn"]
    if inner == [Shard(0), Shard(1)]:
        return _INNER_AXIS, Partial()
    first = next(value for value in named.values() if isinstance(value, Tensor))
    placement = first.placements[along]  # type: ignore[attr-defined]
    if type(placement) is Shard and name in _CUT_TOGETHER:
        axis = placement.dim % first.dim()
        if names := _CUT_TOGETHER[name](axis, named):
            return dict.fromkeys(names, axis), Shard(axis)
    return {}, Replicate()
