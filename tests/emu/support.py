"""Kernels from source text, and running one both in emu and as device code."""

import runpy
import warnings

import torch

from tilebook import emu
from tilebook.ascend.compiler import KernelCall
from tilebook.softchip import launch

ROWS = "pypto.Tensor([pypto.DYNAMIC, pypto.STATIC])"


def load(folder, source):
    """The `kernel` that `source` defines. PyPTO's parser needs it in a file."""
    path = folder / f"kernel_{len(list(folder.iterdir()))}.py"
    path.write_text(source)
    return runpy.run_path(str(path))["kernel"]


def run(kernel, *args, **kwargs):
    """Run in emu, and return the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        emu.run_kernel(kernel, args, kwargs)
    return [warning.message for warning in caught]


def on_chip(kernel, *args, **kwargs):
    """Run the device code alone, without emu's checks."""
    return launch.run(KernelCall(kernel, args, kwargs))


def run_both(kernel, tensors):
    """The tensors after a call in emu, and after one on the software chip."""
    ours, theirs = (tuple(tensor.clone() for tensor in tensors) for _ in range(2))
    run(kernel, *ours)
    on_chip(kernel, *theirs)
    return ours, theirs


def assert_same(ours, theirs, what, atol=0.0):
    """Only the order of a sum or the last bit of a library function may differ."""
    ulps = 4 if ours.dtype == torch.float32 else 0
    rtol = ulps * torch.finfo(torch.float32).eps
    atol += rtol * float(theirs.double().nan_to_num(0, 0, 0).abs().median()) if ulps else 0
    torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{what}: {text}")
