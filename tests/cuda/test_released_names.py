"""What copies of the first release's samples import from tilebook.cuda."""

import importlib

import pytest
import torch
import torch.nn.functional as F

triton = pytest.importorskip("triton")

from tilebook.cuda.formulas import activate  # noqa: E402

from tilebook.cuda.blocks import load_block, store_block  # noqa: E402
from tilebook.cuda.toolchain import tl  # noqa: E402

NAMES = {
    "formulas": "LOG2_E exp reciprocal times_sigmoid silu gelu_tanh gelu gelu_bf16 relu activate",
    "launch": "Launch cdiv gpu index_type laid_out_like next_power_of_2 planned scratch",
    "overlap": "can_overlap let_next_kernel_start wait_for_previous_kernel",
    "toolchain": "INTERPRETED TensorDescriptor tl triton",
}


@pytest.mark.parametrize("module", NAMES)
def test_every_name_is_there(module):
    assert set(NAMES[module].split()) <= set(vars(importlib.import_module(f"tilebook.cuda.{module}")))


@triton.jit
def copied_kernel(out, x, size, NAME: tl.constexpr):
    at = tl.arange(0, 64)
    store_block(out + at, activate(load_block(x + at, at < size, size >= 64), NAME), at < size, size >= 64)


@pytest.mark.parametrize(("name", "formula"), [("relu", F.relu), ("silu", F.silu), ("gelu", F.gelu)])
def test_activate_by_name(cuda, name, formula):
    x, out = cuda.randn(50), cuda.randn(50)
    copied_kernel[(1,)](out, x, 50, name)
    torch.testing.assert_close(out, formula(x))
