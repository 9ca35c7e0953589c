"""Where PyTorch's operators answer differently on an NPU than on the host, in ways that scripts rely on."""

from typing import Any

import torch

from tilebook.emu import cube

aten = torch.ops.aten


def compute(op: Any, args: Any, kwargs: dict[str, Any], generator: torch.Generator) -> Any:
    """Run `op` on host tensors. Random numbers come from the device's `generator`, and leave the host's as it was."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return _OWN.get(op, op)(*args, **kwargs)
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return _OWN.get(op, op)(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """On a chip, torch's matmul and a kernel's share the cube unit and give equal bits."""
    if a.dtype == b.dtype and a.dtype in (torch.float16, torch.bfloat16):
        return cube.product(a, b).to(a.dtype)
    return a @ b


def _topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The chip sorts, whether it is asked to or not."""
    return tuple(part.narrow(dim, 0, k).contiguous() for part in x.sort(dim=dim, descending=largest, stable=True))


def _uniform(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """torch_npu's torch.rand takes an integer dtype too."""
    return x.uniform_(*args, **kwargs) if x.is_floating_point() else x.copy_(x.float().uniform_(*args, **kwargs))


_OWN: dict[Any, Any] = {
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.topk.default: _topk,
    aten.uniform_.default: _uniform,
}
