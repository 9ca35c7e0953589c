"""Tests that take `device` run the PyPTO kernels in emu, and the Triton kernels too where there is a GPU."""

import importlib.util

import pytest
import torch


def require(device_type):
    if device_type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if device_type == "cpu" and not importlib.util.find_spec("pypto"):
        pytest.skip("CPU tensors run the PyPTO kernel, and pypto is not installed")
    return torch.empty(0, device=device_type).device


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return require(request.param)


@pytest.fixture
def cpu():
    return require("cpu")


@pytest.fixture
def gpu():
    return require("cuda")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
