"""A user's sample with a backward kernel: y = x² * w, on matrices of one shape. It has a sibling file."""

SPEC = """\
import torch
from torch import Tensor

from tilebook.spec import *


def infer(x: Tensor, w: Tensor, power: int = 2) -> Tensor:
    return x.new_empty(x.shape)


def keeps(x: Tensor, **_) -> tuple[Tensor]:
    return (x.new_empty(x.shape),)


def example(shape, dtype, spread=1.0):
    return {{"x": spread * torch.randn(shape).to(dtype), "w": torch.randn(shape).to(dtype)}}


OPERATOR = Operator(
    infer=infer, reference=lambda x, w, power: x**power * w, bound=last_place, example=example,
    cases=[Case("matrix", (8, 32), dtypes=[torch.float32], quick=True)], backward={backward},
)
"""

PRODUCT = """\
import pypto


@pypto.frontend.jit(runtime_options={{"run_mode": pypto.RunMode.NPU}})
def product(a: pypto.Tensor([pypto.STATIC] * 2), b: pypto.Tensor([pypto.STATIC] * 2),
            out: pypto.Tensor([pypto.STATIC] * 2)):
    pypto.set_vec_tile_shapes(8, 32)
    out[:] = a * b
"""

FORWARD = """\
import tilebook

from .products import product


def launch_keeping(out, square, x, w, power):
    product(x.contiguous(), x.contiguous(), square)
    product(square, w.contiguous(), out)


def launch(out, x, w, power):
    x, w = x.contiguous(), w.contiguous()
    {launch}


if __name__ == "__main__":
    tilebook.main(__file__)
"""

BACKWARD = """\
from .products import product


def launch(grad_x, grad_w, grad_out, square, x, w, power):
    x, w = x.contiguous(), w.contiguous()
    if grad_x is not None:
        product(grad_out.contiguous(), {slope}, grad_x)
    if grad_w is not None:
        product(grad_out.contiguous(), square, grad_w)
"""

PARTS = {
    "backward": "Backward(of=('x', 'w'), keeps=keeps)",
    "slope": "2 * x * w",
    "launch": "product(x * x, w, out)",
}


def write_scaled(folder, file=None, **parts):
    folder.mkdir(parents=True, exist_ok=True)
    name = folder.name
    files = {"spec.py": SPEC, "products.py": PRODUCT, file or f"{name}.py": FORWARD, f"{name}_backward.py": BACKWARD}
    for path, text in files.items():
        (folder / path).write_text(text.format_map(PARTS | parts))
    return folder
