"""A matrix product as the cube unit sums it. Kernels and the stand-in NPU share it, so they give equal bits."""

import torch

_ELEMENTS_AT_ONCE = 2**17
_LEAST_COLUMNS = 128


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """In fp32; or for int8 in fp64, which holds every int32 sum exactly."""
    a = a.to(torch.float64 if a.dtype == torch.int8 else torch.float32)
    if b.dtype == a.dtype or b.numel() <= _ELEMENTS_AT_ONCE:
        return a @ b.to(a.dtype)
    # Widening all of a large weight costs more in fresh pages than the product does.
    columns = max(_LEAST_COLUMNS, _ELEMENTS_AT_ONCE * b.shape[-1] // b.numel())
    return torch.cat([a @ part.to(a.dtype) for part in b.split(columns, -1)], -1)
