"""The npu mode: PyPTO's own launch on the chip."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilebook.ascend import cache_key, compiles, npu, npu_formats, private
from tilebook.contract.operator import Arguments, Launch, Operator
from tilebook.runtime import call
from tilebook.runtime.pypto_backend import PyptoBackend
from tilebook.tiling import chip


class Npu(PyptoBackend):
    name, fragile = "npu", True

    def prepare(self) -> tuple[torch.device, str]:
        return npu.device(), npu.describe()

    def device_count(self) -> int:
        return npu.device_count()

    def is_spoiled(self) -> bool:
        return npu.is_spoiled()

    def launch(self, operator: Operator, kernel: Launch, place: torch.Tensor, values: Sequence[Any]) -> None:
        outputs = len(values) - len(operator.parameters)
        written = {*range(outputs), *(outputs + place for place in operator.changed_places)}
        super().launch(operator, functools.partial(npu_formats.call_plain, kernel, written), place, values)

    @contextlib.contextmanager
    def scope(self, device: torch.device) -> Iterator[None]:
        with npu.scope(device), chip.using(npu.chip_of(device)), private.intercept(self._call_kernel):
            yield

    def _call_kernel(self, kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (blame := compiles.ON_CHIP.add(cache_key.key_of(kernel, args, kwargs))) and self.serves_programs:
            code = private.source_function(kernel).__code__
            message = "{} [recompile]\nFix: {}".format(*blame)
            warnings.warn_explicit(message, compiles.RecompileWarning, code.co_filename, code.co_firstlineno)
        npu.launch(kernel, args, kwargs)

    def synchronize(self, device: torch.device) -> None:
        npu.synchronize(device)

    def for_reference(self, value: Any) -> Any:
        """An NPU has no fp64, so its results are compared on the host."""
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            self.synchronize(value.device)
            return value.cpu()
        return value

    def measure(self, operator: Operator, arguments: Arguments, at_length: bool) -> dict[str, Any]:
        named, peers = operator.named(arguments), {}
        ours = npu.time_us(lambda: call.call(operator, arguments, self.name))
        with contextlib.suppress(RuntimeError):  # torch_npu lacks some operators in some dtypes
            peers["torch_npu"] = npu.time_us(lambda: operator.eager(**named))
        return {"time_us": ours, "peers_us": peers}


BACKEND = Npu()
