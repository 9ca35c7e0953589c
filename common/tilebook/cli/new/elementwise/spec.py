import torch
from torch import Tensor

from tilebook.spec import FLOATS, Case, Operator, last_place, require_tensor


def infer(x: Tensor) -> Tensor:
    require_tensor("x", x)
    return x.new_empty(x.shape)


OPERATOR = Operator(
    infer=infer,
    reference=lambda x: x / (1 + x.abs()),  # EDIT: the right answer, in PyTorch.
    bound=last_place,
    example=lambda shape, dtype: {"x": (5 * torch.randn(shape)).to(dtype)},
    cases=[Case("awkward", (37, 1001), dtypes=[dtype], quick=True) for dtype in FLOATS],
)
