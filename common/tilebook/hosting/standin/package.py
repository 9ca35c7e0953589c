"""Puts the stand-in where `import torch_npu` and PyTorch look for the real thing."""

import contextlib
import functools
import importlib.machinery
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils import backend_registration

from tilebook.emu.syntax import instruction_of
from tilebook.environment.imports import STAND_IN_VERSION
from tilebook.errors import ArgumentError, SetupError
from tilebook.hosting.standin import compiler, operators, tensor
from tilebook.hosting.standin.npu import Npu, missing

_libraries: list[torch.library.Library] = []


def why_unavailable() -> str | None:
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        return f"it needs torch 2.10 or later, and this is {torch.__version__}. Run `pip install --upgrade torch`."
    if not _libraries and (owner := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        return f"PyTorch has loaded another `{owner}` device already. Set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
    return None


def install(npu: Npu, torch_npu: types.ModuleType) -> None:
    """Make `npu` the process's `torch.npu`, and fill in the module `torch_npu`. PyTorch cannot forget a device."""
    if reason := why_unavailable():
        raise SetupError(f"There is no stand-in NPU: {reason}")
    if not _libraries:
        backend_registration._setup_privateuseone_for_python_backend("npu", backend_module=npu)
        _libraries.extend(tensor.register_factories())
    torch.autograd.set_multithreading_enabled(False)  # autograd would start a thread for device 0 alone
    torch.npu = sys.modules["torch.npu"] = sys.modules["torch_npu.npu"] = npu  # type: ignore[attr-defined]
    vars(torch_npu).update({name: getattr(operators, name) for name in operators.__all__}, npu=npu, __getattr__=_lacks)


def _lacks(name: str) -> Any:
    """A name that is imported is refused only when it is called: libraries import operators that they never use."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise AttributeError(name) if name.startswith("__") else missing(f"torch_npu.{name}")

    return refuse if instruction_of(sys._getframe(1)) == "IMPORT_FROM" else refuse()


def is_filled(host: torch.Tensor) -> bool:
    """Whether these are the values of a tensor on the stand-in that the script has set, as torch.empty does not."""
    npu = getattr(torch, "npu", None)
    return isinstance(npu, Npu) and host.untyped_storage() in npu.filled


@tensor.untraced
def submit(launch: Callable[[tuple[Any, ...]], None], args: Sequence[Any]) -> None:
    """Call `launch` with the host tensors behind a kernel's `args`: now, or at each replay of a graph in capture."""
    if not any(isinstance(arg, tensor.NpuTensor) for arg in args):
        return launch(tuple(args))
    if len(devices := {str(arg.device) for arg in args if isinstance(arg, torch.Tensor)}) > 1:
        found = " and ".join(sorted(devices))
        raise ArgumentError(
            f"a kernel's tensors must be on one device, and these are on {found}. Move them with `.to`."
        )
    hosts = tuple(arg.host if isinstance(arg, tensor.NpuTensor) else arg for arg in args)
    torch.npu.submit(functools.partial(launch, hosts))  # type: ignore[attr-defined]


@contextlib.contextmanager
def stand_in(devices: int = 1) -> Iterator[None]:
    """In the block, `import torch_npu` gives the stand-in. Afterwards it fails again, and `torch.npu` has no device."""
    npu, torch_npu = Npu(devices), types.ModuleType("torch_npu")
    torch_npu.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None, is_package=True)
    vars(torch_npu).update(__path__=[], __version__=STAND_IN_VERSION)
    install(npu, torch_npu)
    sys.modules.update(modules := {"torch_npu": torch_npu, **compiler.torchair_modules()})
    try:
        with (
            mock.patch.object(torch.Tensor, "pin_memory", lambda self, device=None: self.clone()),  # for DataLoader
            mock.patch.object(torch, "compile", compiler.compile_to_itself),
        ):
            yield
    finally:
        npu.count = 0
        for name in (*modules, "torch_npu.npu"):
            sys.modules.pop(name, None)
