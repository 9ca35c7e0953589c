"""The stand-in NPU, with the habits of a real box. FAKE_NPU_* variables describe the box."""

import os
import sys

import torch

if missing := os.environ.get("FAKE_NPU_MISSING_LIBRARY"):
    raise ImportError(f"{missing}: cannot open shared object file: No such file or directory")

from tilebook.hosting import standin

from .habits import Box

__version__ = os.environ.get("FAKE_NPU_VERSION") or torch.__version__.partition("+")[0] + ".post1"

standin.install(Box(), sys.modules[__name__])
