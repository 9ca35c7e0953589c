"""The same tests run on a GPU where there is one, and under Triton's interpreter where there is not."""

import pytest
import torch

from tilebook.check.verify import verify
from tilebook.contract import catalog
from tilebook.runtime import call

ACTIVATIONS = ("silu", "gelu", "swiglu", "geglu")


class Kernels:
    """The shipped operators in cuda mode."""

    def __init__(self, device):
        self.device = device

    def operator(self, name):
        return catalog.shipped("activation" if name in ACTIVATIONS else name, name)

    def module(self, sample):
        return catalog.import_file(catalog.kernel_file(catalog.shipped_folder() / sample, cuda=True))

    def randn(self, *shape, dtype=torch.float32, scale=3.0):
        return (scale * torch.randn(shape, device=self.device)).to(dtype)

    def run(self, name, *args, **kwargs):
        operator = self.operator(name)
        return call.call(operator, operator.bind(*args, **kwargs), "cuda")

    def check(self, name, *args, **kwargs):
        operator = self.operator(name)
        assert verify(operator, operator.bind(*args, **kwargs), "cuda").problem is None


@pytest.fixture(scope="session")
def cuda():
    pytest.importorskip("triton", reason="the CUDA kernels need Triton")
    from tilebook.runtime import cuda as backend

    return Kernels(backend.device())


@pytest.fixture
def gpu(cuda):
    if cuda.device.type != "cuda":
        pytest.skip("needs a GPU")
    yield cuda
    torch.cuda.empty_cache()


@pytest.fixture
def launches(cuda, monkeypatch):
    """Each launch from now on, as (kernel name, the call's arguments, the fixed arguments)."""
    from tilebook.cuda.launch import Launch

    seen, start = [], Launch.__call__

    def watched(launch, *arguments):
        seen.append((launch.kernel.__name__, arguments, launch.fixed))
        start(launch, *arguments)

    monkeypatch.setattr(Launch, "__call__", watched)
    return seen
