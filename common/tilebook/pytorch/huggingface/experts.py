"""Swaps the experts of a mixture for `ops.moe`. The router stays as it is, so the same experts are chosen."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from tilebook.environment.torch_private import has_global_hooks
from tilebook.errors import UnsupportedError
from tilebook.pytorch.huggingface.known import require_kernel, require_known, require_unmodified
from tilebook.pytorch.modules import is_plain
from tilebook.pytorch.registry import shipped

moe = shipped("moe", "moe")

# Those that keep each expert's gate above its up in `gate_up_proj`, and have no biases.
EXPERTS = frozenset(
    f"{model}Experts"
    for model in ("DeepseekV2", "DeepseekV3", "Glm4Moe", "Mixtral", "Olmoe", "Qwen2Moe", "Qwen3Moe", "Qwen3Next")
)


class FusedExperts(nn.Module):
    """Holds the original's own parameters under their own names, so checkpoints stay as they were."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        vars(self).update({key: value for key, value in vars(original).items() if not key.startswith("_")})
        self.gate_up_proj, self.down_proj, self.act_fn = original.gate_up_proj, original.down_proj, original.act_fn
        self.original_type, self.activation_type = type(original), type(original.act_fn)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if has_global_hooks() or not is_plain(self.act_fn, self.activation_type):
            if not torch.compiler.is_compiling():
                warnings.warn("act_fn has a hook or another forward, so its expert runs unfused.", stacklevel=1)
            return inspect.unwrap(self.original_type.forward)(self, hidden_states, top_k_index, top_k_weights)
        gate, up = self.gate_up_proj.chunk(2, 1)  # the kernel reads the halves where they lie
        y = moe(hidden_states, top_k_index.int(), top_k_weights, gate, up, self.down_proj)
        return y.to(hidden_states.dtype)  # as the original does under autocast


def is_experts(_name: str, module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def fused(original: Any, _model: nn.Module) -> FusedExperts:
    require_known(original, EXPERTS, "a set of experts")
    require_unmodified(original)
    if (activation := type(original.act_fn).__name__) not in ("SiLU", "SiLUActivation"):
        raise UnsupportedError(f"moe has no activation like {activation}")
    require_kernel(moe, original)
    return FusedExperts(original)
