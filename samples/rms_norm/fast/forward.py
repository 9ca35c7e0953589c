"""RMSNorm with no copy of a sliced or transposed input, and no spill on long rows."""

import torch

from tilebook.tiles import as_boxes

from .. import rms_norm as plain
from .any_layout import in_any_layout


def launch(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    if x.is_contiguous() and len(weight) <= plain.tile_elements(x.dtype):  # the usual case
        return plain.launch(out, x, weight, eps)
    for box, (out_box, x_box) in as_boxes(-1, out, x):  # these are views: `x` is read where it lies
        in_any_layout(out_box, x_box, weight.contiguous(), float(eps), box)
