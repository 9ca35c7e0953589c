"""Whether a module is one that we know, as its makers wrote it, on a device that has our kernel."""

from collections.abc import Collection
from typing import Any

from torch import nn

from tilebook.contract import catalog
from tilebook.contract.dtypes import FLOATS
from tilebook.environment.torch_private import has_hooks
from tilebook.errors import UnsupportedError

# Their attention rotates whole heads by pairing the two halves, and then calls transformers' attention interface.
DECODERS = (
    "Gemma", "Gemma2", "Gemma3", "Granite", "Llama", "Ministral", "Mistral", "Mixtral", "Olmo2", "Qwen2", "Qwen2Moe",
    "Qwen3", "Qwen3Moe", "SmolLM3",
)  # fmt: skip


def require_known(module: nn.Module, names: Collection[str], kind: str) -> None:
    """Other classes have the same children and do more, such as clamp or scale, so a class is known by name alone."""
    found = type(module)
    if found.__module__.startswith("tilebook."):
        raise UnsupportedError("it was swapped before")
    if not found.__module__.startswith(("transformers.models.", "torch.nn.")) or found.__name__ not in names:
        raise UnsupportedError(f"{found.__module__}.{found.__name__} is not {kind} that tilebook knows")


def require_unmodified(module: nn.Module) -> None:
    """Its replacement calls none of its parts, so it would skip whatever has been attached to them."""
    for name, part in module.named_modules():
        where = name or "it"
        if has_hooks(part) or "forward" in vars(part):
            raise UnsupportedError(f"{where} has a hook or a replaced forward")
        if not type(part).__module__.startswith(("torch.nn.modules.", "transformers.")):
            raise UnsupportedError(f"{where} is a {type(part).__module__}.{type(part).__name__}, not a plain layer")
        if any(type(weight) is not nn.Parameter for weight in part.parameters(recurse=False)):
            raise UnsupportedError(f"{where} has quantised or sharded weights")


def require_kernel(function: Any, module: nn.Module) -> None:
    """For the device and dtype of the module's weights."""
    weight, operator = next(module.parameters()), function.operator
    if weight.device.type not in ("cpu", "npu", "cuda", "meta") or not catalog.kernel_file(
        operator.folder, weight.device.type == "cuda"
    ):
        raise UnsupportedError(f"{operator.name} has no kernel for {weight.device.type}")
    if weight.dtype not in FLOATS:
        raise UnsupportedError(f"{operator.name} has no kernel for {weight.dtype}")
