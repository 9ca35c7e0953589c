"""A stand-in for torch_npu: real "npu" tensors whose values live on the host. FAKE_NPU_* variables describe the box."""

import os

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

if missing := os.environ.get("FAKE_NPU_MISSING_LIBRARY"):
    raise ImportError(f"{missing}: cannot open shared object file: No such file or directory")

from torch_npu import npu

__version__ = os.environ.get("FAKE_NPU_VERSION") or torch.__version__.partition("+")[0] + ".post1"

_setup_privateuseone_for_python_backend("npu", backend_module=npu)

from torch_npu import tensor  # noqa: E402, F401  (it registers kernels for the back end just named)
