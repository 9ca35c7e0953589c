"""What PASS means: run an operator on one set of arguments and judge all that it did."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilebook.contract.operator import Arguments, Operator, as_tuple
from tilebook.contract.precision import Comparison
from tilebook.runtime import call

# Every output byte is set to one of these before each of the two runs. An element that keeps its prefill both
# times was never written. One run cannot show that, since any prefill, NaN included, may be the right answer.
PREFILLS = (0xFF, 0x5A)

_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclasses.dataclass
class Verdict:
    problem: str | None
    figures: dict[str, float | None]

    @property
    def passed(self) -> bool:
        return self.problem is None


def verify(
    operator: Operator,
    arguments: Arguments,
    mode: str | None = None,
    run: Callable[[Sequence[torch.Tensor]], None] | None = None,
) -> Verdict:
    """Check `operator` in `mode`. A `run(outputs)` function, if given, is checked in place of its kernel."""
    originals = [value.clone() if isinstance(value, torch.Tensor) else value for value in arguments]
    runs, untouched = [], []
    for byte in PREFILLS:
        outputs = call.allocate(operator, arguments)
        for output in outputs:
            _bits(output).fill_(_pattern(byte, output))
        if run:
            run(outputs)
        else:
            call.launch(operator, outputs, arguments, mode)
        runs.append([_comparable(output) for output in outputs])
        untouched.append([_bits(output) == _pattern(byte, output) for output in runs[-1]])

    problem = _changed_input(operator.named(arguments), originals)
    peers = _peer(operator, originals, on_npu=outputs[0].device.type == "npu")
    named = operator.named(tuple(map(_comparable, originals)))
    references = as_tuple(operator.reference(**{name: _as_fp64(value) for name, value in named.items()}))
    figures: dict[str, float | None] = {}
    for index, reference in enumerate(references):
        first, second = runs[0][index], runs[1][index]
        if reference.shape != first.shape:
            return Verdict(f"the output has shape {list(first.shape)}, the reference {list(reference.shape)}", {})
        comparison = Comparison(first, reference, peers[index] if peers else None, named)
        found = comparison.everywhere(~(untouched[0][index] & untouched[1][index]), "nothing was written")
        found = found or comparison.special_values() or operator.bound(comparison)
        if not found and not torch.equal(_bits(first), _bits(second)):
            again = dataclasses.replace(comparison, got=second)
            found = again.special_values() or operator.bound(again)
        if found and not problem:
            problem = f"output {index}: {found}" if len(references) > 1 else found
        for name, value in comparison.figures().items():
            worst = figures.get(name, 0.0)
            figures[name] = None if value is None or worst is None else max(worst, value)
    return Verdict(problem, figures)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_SAME_SIZE_INTEGER[tensor.element_size()])


def _pattern(byte: int, tensor: torch.Tensor) -> int:
    return int.from_bytes(bytes([byte]) * tensor.element_size(), "little", signed=tensor.element_size() > 1)


def _comparable(value: Any) -> Any:
    """An NPU has no fp64, so its results are compared on the host, once the device has finished."""
    if isinstance(value, torch.Tensor | torch.device):
        device = value if isinstance(value, torch.device) else value.device
        if device.type == "npu":
            from tilebook.ascend import npu

            npu.synchronize(device)
            return torch.device("cpu") if value is device else value.cpu()  # type: ignore[union-attr]
    return value


def _as_fp64(value: Any) -> Any:
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _changed_input(named: dict[str, Any], originals: list[Any]) -> str | None:
    for (name, value), original in zip(named.items(), originals, strict=True):
        if isinstance(value, torch.Tensor) and not torch.equal(_bits(value), _bits(original)):
            return f"the kernel changed its input `{name}`"
    return None


def _peer(operator: Operator, arguments: list[Any], on_npu: bool) -> list[torch.Tensor] | None:
    try:
        outputs = as_tuple(operator.eager(**operator.named(tuple(arguments))))
    except RuntimeError as error:
        # PyTorch has no kernel for this dtype. torch_npu says so with a plain RuntimeError.
        if isinstance(error, NotImplementedError) or on_npu:
            return None
        raise
    return [_comparable(output) for output in outputs]
