"""Puts a Hugging Face model on our kernels, in place. Its weights keep their names, so checkpoints carry on."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from torch import nn

from tilebook.errors import ArgumentError, SetupError, UnsupportedError
from tilebook.pytorch.huggingface import attention, experts, layers, mlp, rotary
from tilebook.pytorch.huggingface.mlp import LLAMA_FAMILY, FusedGPT2MLP, FusedLlamaMLP, FusedMLP

__all__ = ["LLAMA_FAMILY", "FusedGPT2MLP", "FusedLlamaMLP", "FusedMLP", "SwapReport", "swap_all", "swap_mlps"]

# What a kind of part is called, whether a module is one, and what takes its place. That raises to leave it alone.
Part = tuple[str, Callable[[str, nn.Module], bool], Callable[[nn.Module, nn.Module], nn.Module]]

_MLP: Part = ("MLP", mlp.is_mlp, mlp.fused)
_OTHERS: list[Part] = [
    ("mixture", experts.is_experts, experts.fused),
    ("norm", layers.is_norm, layers.norm),
    ("projection", layers.is_projection, layers.projection),
    ("rotary embedding", rotary.is_rotary, rotary.swap),
    ("attention", attention.is_attention, attention.swap),
]


@dataclasses.dataclass
class SwapReport:
    """What a swap did, by module name."""

    swapped: list[str] = dataclasses.field(default_factory=list)
    left_alone: dict[str, str] = dataclasses.field(default_factory=dict)  # each with the reason
    kinds: dict[str, str] = dataclasses.field(default_factory=dict)  # of the swapped: "MLP", "norm" and so on

    def __str__(self) -> str:
        by_kind = _grouped((name, self.kinds.get(name, "MLP")) for name in self.swapped)
        lines = [f"Swapped {len(names)} {kind}(s): {_few(names)}" for kind, names in by_kind.items()]
        left = [f"Left {_few(names)} alone: {reason}" for reason, names in _grouped(self.left_alone.items()).items()]
        return "\n".join((lines or ["Swapped 0 MLP(s)"]) + left)


def swap_mlps(model: nn.Module) -> SwapReport:
    """Replace each MLP of a Llama-family or GPT-2 model by one that runs `ops.ffn` on the same weights.

    An MLP that would not compute the same is left alone, and the report says why.
    """
    return _swap(model, [_MLP])


def swap_all(model: nn.Module) -> SwapReport:
    """As `swap_mlps`, and also the routed experts, norms, projections, rotary embedding and attention.

    Move the model to its device first: a part that has no kernel there is left alone.
    """
    report = _swap(model, [_MLP, *_OTHERS])
    for name, kind in report.kinds.items():
        if kind == "mixture":  # the block around the experts is called `mlp`, but was not left alone
            report.left_alone.pop(name.rpartition(".")[0], None)
    return report


def _swap(model: nn.Module, parts: Sequence[Part]) -> SwapReport:
    report = SwapReport()
    for kind, is_one, replacement in parts:
        for name, module in list(model.named_modules(remove_duplicate=False)):
            path, _, child = name.rpartition(".")
            if name and is_one(child, module) and not isinstance(parent := model.get_submodule(path), FusedMLP):
                try:
                    parent.add_module(child, replacement(module, model))
                except (UnsupportedError, ArgumentError, SetupError) as reason:
                    report.left_alone[name] = str(reason)
                else:
                    report.swapped.append(name)
                    report.kinds[name] = kind
    return report


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, key in pairs:
        groups.setdefault(key, []).append(name)
    return groups


def _few(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 3 else [names[0], "...", names[-1]])
