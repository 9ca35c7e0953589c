"""Swaps MLPs for `ops.ffn`."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from tilebook.environment.torch_private import has_global_hooks
from tilebook.errors import UnsupportedError
from tilebook.pytorch.huggingface.known import require_known, require_unmodified
from tilebook.pytorch.modules import ffn, is_plain, run_ffn

# Those whose forward is down_proj(act_fn(gate_proj(x)) * up_proj(x)).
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


class FusedMLP(nn.Module):
    """Holds the original's own children under their own names, so weights and checkpoints stay as they were."""

    def __init__(self, original: nn.Module, activation: Any) -> None:
        super().__init__()
        name = type(activation).__name__
        if name not in _ACT_MODES or not type(activation).__module__.startswith(("torch.", "transformers.")):
            raise UnsupportedError(f"ffn has no activation like {name}")
        self.act_mode, self.training = _ACT_MODES[name], original.training
        vars(self).update({key: value for key, value in vars(original).items() if not key.startswith("_")})
        for child_name, child in original.named_children():
            self.add_module(child_name, child)
        self.child_types = {child_name: type(child) for child_name, child in original.named_children()}

    def weights(self) -> tuple[Any, ...]:
        """The tensors that follow `input` in the arguments of `ops.ffn`."""
        raise NotImplementedError

    def fused(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def unfused(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        for name, child in self.named_children():
            if has_global_hooks() or not is_plain(child, self.child_types.get(name, nn.Module)):
                if not torch.compiler.is_compiling():
                    message = f"{name} has a hook, an adapter or another forward, so its MLP runs unfused, in PyTorch."
                    warnings.warn(message, stacklevel=1)
                return self.unfused(x)
        return self.fused(x)


class FusedLlamaMLP(FusedMLP):
    gate_proj: Any
    up_proj: Any
    down_proj: Any
    act_fn: Any

    def __init__(self, original: Any) -> None:
        super().__init__(original, original.act_fn)

    def weights(self) -> tuple[Any, ...]:
        # Llama activates gate_proj, so that is our `up`, and its up_proj is our gate.
        up, down, gate = self.gate_proj, self.down_proj, self.up_proj
        return up.weight, up.bias, down.weight, down.bias, gate.weight, gate.bias

    def fused(self, x: Tensor) -> Tensor:
        return run_ffn(x, self.gate_proj, self.down_proj, self.weights(), act_mode=self.act_mode)

    def unfused(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class FusedGPT2MLP(FusedMLP):
    c_fc: Any
    c_proj: Any
    act: Any
    dropout: nn.Dropout

    def __init__(self, original: Any) -> None:
        super().__init__(original, original.act)
        if type(original.c_fc).__name__ != "Conv1D":
            raise UnsupportedError(f"c_fc is a {type(original.c_fc).__name__}, not a Conv1D")

    def weights(self) -> tuple[Any, ...]:
        # Conv1D is a Linear with its weight transposed.
        return self.c_fc.weight.t(), self.c_fc.bias, self.c_proj.weight.t(), self.c_proj.bias

    def fused(self, x: Tensor) -> Tensor:
        return self.dropout(run_ffn(x, self.c_fc, self.c_proj, self.weights(), act_mode=self.act_mode))

    def unfused(self, x: Tensor) -> Tensor:
        return self.dropout(self.c_proj(self.act(self.c_fc(x))))


def is_mlp(name: str, module: nn.Module) -> bool:
    return type(module).__name__.endswith("MLP") or name in ("mlp", "feed_forward", "ffn")


def fused(mlp: nn.Module, _model: nn.Module) -> FusedMLP:
    require_known(mlp, LLAMA_FAMILY | {"GPT2MLP"}, "an MLP")
    require_unmodified(mlp)
    ours = FusedGPT2MLP(mlp) if type(mlp).__name__ == "GPT2MLP" else FusedLlamaMLP(mlp)
    # On meta tensors only the spec's checks run: it says whether ffn takes these dtypes, shapes and activation.
    up, *others = (None if t is None else torch.empty_like(t, device="meta") for t in ours.weights())
    assert up is not None
    ffn(up.new_empty(1, up.shape[-1]), up, *others, act_mode=ours.act_mode)
    return ours
