"""Swaps a Hugging Face model's MLPs for `ops.ffn`. It goes by class names, and never imports transformers."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from tilebook.environment.torch_private import has_hooks
from tilebook.errors import ArgumentError, UnsupportedError
from tilebook.pytorch.modules import autocast, ffn, parameters_of

# Those whose forward is down_proj(act_fn(gate_proj(x)) * up_proj(x)). Others have the same children and do more,
# such as clamp or scale, so a class is known by its name and never by its looks.
LLAMA_FAMILY = frozenset(
    f"{model}MLP"
    for model in (
        "Cohere", "Gemma", "Gemma2", "Gemma3", "Granite", "Helium", "Llama", "Ministral", "Mistral", "Olmo", "Olmo2",
        "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "SmolLM3", "StableLm",
    )
)  # fmt: skip

_ACT_MODES = {
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
}


@dataclasses.dataclass
class SwapReport:
    """What `swap_mlps` did, by module name."""

    swapped: list[str] = dataclasses.field(default_factory=list)
    left_alone: dict[str, str] = dataclasses.field(default_factory=dict)  # each with the reason

    def __str__(self) -> str:
        names = self.swapped if len(self.swapped) <= 3 else [self.swapped[0], "...", self.swapped[-1]]
        lines = [f"Swapped {len(self.swapped)} MLP(s){': ' if names else ''}{', '.join(names)}"]
        return "\n".join(lines + [f"Left {name} alone: {reason}" for name, reason in self.left_alone.items()])


class FusedMLP(nn.Module):
    """Holds the original's own children under their own names, so weights and checkpoints stay as they were."""

    def __init__(self, original: nn.Module, activation: Any) -> None:
        super().__init__()
        name = type(activation).__name__
        if name not in _ACT_MODES or not type(activation).__module__.startswith(("torch.", "transformers.")):
            raise UnsupportedError(f"ffn has no activation like {name}")
        self.act_mode, self.training = _ACT_MODES[name], original.training
        for child_name, child in original.named_children():
            self.add_module(child_name, child)

    def weights(self) -> tuple[Any, ...]:
        """The tensors that follow `input` in the arguments of `ops.ffn`."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return ffn(*autocast(x, *self.weights()), act_mode=self.act_mode)


class FusedLlamaMLP(FusedMLP):
    def __init__(self, original: Any) -> None:
        super().__init__(original, original.act_fn)

    def weights(self) -> tuple[Any, ...]:
        # Llama activates gate_proj, so that is our `up`, and its up_proj is our gate.
        return (*parameters_of(self.gate_proj), *parameters_of(self.down_proj), *parameters_of(self.up_proj))


class FusedGPT2MLP(FusedMLP):
    dropout: nn.Dropout

    def __init__(self, original: Any) -> None:
        super().__init__(original, original.act)
        self.conv1d = type(original.c_fc)
        if self.conv1d.__name__ != "Conv1D":
            raise UnsupportedError(f"c_fc is a {self.conv1d.__name__}, not a Conv1D")

    def weights(self) -> tuple[Any, ...]:
        # Conv1D is a Linear with its weight transposed.
        up, up_bias = parameters_of(self.c_fc, self.conv1d)
        down, down_bias = parameters_of(self.c_proj, self.conv1d)
        return up.t(), up_bias, down.t(), down_bias

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(super().forward(x))


def swap_mlps(model: nn.Module) -> SwapReport:
    """Replace, in place, each MLP of a Llama-family or GPT-2 model by one that runs `ops.ffn` on the same weights.

    An MLP that would not compute the same is left alone, and the report says why.
    """
    report = SwapReport()
    for name, module in list(model.named_modules(remove_duplicate=False)):
        parent, _, child = name.rpartition(".")
        if name and (type(module).__name__.endswith("MLP") or child in ("mlp", "feed_forward", "ffn")):
            try:
                fused = _fused(module)
            except (UnsupportedError, ArgumentError) as reason:
                report.left_alone[name] = str(reason)
            else:
                model.get_submodule(parent).add_module(child, fused)
                report.swapped.append(name)
    return report


def _fused(mlp: nn.Module) -> FusedMLP:
    kind = type(mlp)
    if isinstance(mlp, FusedMLP):
        raise UnsupportedError("it was swapped before")
    if not kind.__module__.startswith("transformers.models.") or kind.__name__ not in LLAMA_FAMILY | {"GPT2MLP"}:
        raise UnsupportedError(f"{kind.__module__}.{kind.__name__} is not an MLP that tilebook knows")
    _require_unmodified(mlp)
    fused = FusedGPT2MLP(mlp) if kind.__name__ == "GPT2MLP" else FusedLlamaMLP(mlp)
    # On meta tensors only the spec's checks run: it says whether ffn takes these dtypes, shapes and activation.
    up, *others = (None if t is None else torch.empty_like(t, device="meta") for t in fused.weights())
    assert up is not None
    ffn(up.new_empty(1, up.shape[-1]), up, *others, act_mode=fused.act_mode)
    return fused


def _require_unmodified(mlp: nn.Module) -> None:
    """The fused kernel calls none of the MLP's parts, so it would skip whatever has been attached to them."""
    for name, part in mlp.named_modules():
        where = name or "it"
        if has_hooks(part) or "forward" in vars(part):
            raise UnsupportedError(f"{where} has a hook or a replaced forward")
        if not type(part).__module__.startswith(("torch.nn.modules.", "transformers.")):
            raise UnsupportedError(f"{where} is a {type(part).__module__}.{type(part).__name__}, not a plain layer")
        if any(type(weight) is not nn.Parameter for weight in part.parameters(recurse=False)):
            raise UnsupportedError(f"{where} has quantised or sharded weights")
