"""The same tests run on a GPU where there is one, and under Triton's interpreter where there is not."""

import pytest
import torch

from tilebook.check.verify import verify
from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.contract.operator import as_tuple
from tilebook.runtime import call

ACTIVATIONS = ("silu", "gelu", "swiglu", "geglu")


class Kernels:
    """The shipped operators in cuda mode."""

    def __init__(self, device):
        self.device = device

    def operator(self, name):
        return catalog.shipped("activation" if name in ACTIVATIONS else name, name)

    def module(self, sample, file=None):
        folder = catalog.shipped_folder() / sample
        return catalog.import_file(folder / "cuda" / f"{file}.py" if file else folder / f"{sample}_cuda.py")

    def randn(self, *shape, dtype=torch.float32, scale=3.0):
        return (scale * torch.randn(shape, device=self.device)).to(dtype)

    def run(self, name, *args, **kwargs):
        operator = self.operator(name)
        return call.call(operator, operator.bind(*args, **kwargs), "cuda")

    def check(self, name, *args, **kwargs):
        operator = self.operator(name)
        assert verify(operator, operator.bind(*args, **kwargs), "cuda").problem is None

    def backward(self, name, *args, only=None, upstream=lambda grad: grad, **kwargs):
        """The backward operator and its arguments. `only` names the gradients wanted; `upstream` changes grad_out."""
        operator = self.operator(name)
        arguments, backward = operator.bind(*args, **kwargs), gradients_of(operator)
        outputs = as_tuple(call.call(backward.keeping or operator, arguments, "cuda"))
        needed, grad_out, *rest = backward.after(arguments, outputs)
        if only:
            needed = sum(1 << backward.of.index(wanted) for wanted in only)
        return backward, (needed, upstream(grad_out), *rest)

    def gradients(self, *args, **kwargs):
        return as_tuple(call.call(*self.backward(*args, **kwargs), "cuda"))

    def check_gradients(self, *args, **kwargs):
        assert verify(*self.backward(*args, **kwargs), "cuda").problem is None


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


@pytest.fixture
def small_gpu(cuda, monkeypatch):
    """small_gpu(sample, file) gives that file three multiprocessors, so that small inputs take large ones' paths."""
    plans = []

    def shrink(sample, file):
        module, *_ = modules = [cuda.module(sample, name) for name in (file, "forward", "backward")]
        small = module.gpu(cuda.device)._replace(multiprocessors=3)
        monkeypatch.setattr(module, "gpu", lambda device: small)
        plans.extend(value for one in modules for value in vars(one).values() if hasattr(value, "cache_clear"))
        for plan in plans:
            plan.cache_clear()

    yield shrink
    for plan in plans:
        plan.cache_clear()
