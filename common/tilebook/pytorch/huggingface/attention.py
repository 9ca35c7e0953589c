"""Registers our attention kernels with transformers' attention interface, under the name "tilebook"."""

import sys
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from tilebook.environment.torch_private import version_of
from tilebook.errors import UnsupportedError
from tilebook.pytorch.huggingface.known import DECODERS, require_kernel, require_known
from tilebook.pytorch.huggingface.masks import Layout, layout_of
from tilebook.pytorch.registry import shipped

NAME = "tilebook"
attention, varlen_attention = shipped("attention"), shipped("varlen_attention")
LARGE = 6e4  # fp16 holds it, and a score of minus its square has no weight


_layouts = WeakTensorKeyDictionary()  # every layer gets the same mask, and reading it waits for the device


def is_attention(_name: str, module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention")


def swap(module: Any, _model: nn.Module) -> nn.Module:
    require_known(module, [f"{name}Attention" for name in DECODERS], "an attention")
    config = module.config
    if getattr(config, "attn_logit_softcapping", None):
        raise UnsupportedError("attention has no soft cap")
    if config._attn_implementation not in ("eager", "sdpa", NAME):
        raise UnsupportedError(f"the model was told to use {config._attn_implementation}")
    attention(*[torch.empty(1, 1, 1, module.head_dim, device="meta")] * 3)  # only the spec's checks run
    require_kernel(attention, module)
    if not isinstance(config, _Config):
        module.config = _Config(config, config._attn_implementation)
    return module


class _Config:
    """The model's config as a swapped attention sees it. That itself is not changed, as other models may share it."""

    def __init__(self, config: Any, replaced: str) -> None:
        try:
            from transformers import AttentionInterface, AttentionMaskInterface
        except ImportError:
            raise UnsupportedError("that needs transformers 4.53 or later") from None
        AttentionInterface.register(NAME, attend)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        vars(self).update(shared=config, replaced=replaced)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.shared, self.replaced)  # so that a pickled model registers where it is loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self.shared, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.shared, name, value)

    @property
    def _attn_implementation(self) -> str:
        """One that the model is given later, as by set_attn_implementation, takes over."""
        chosen = self.shared._attn_implementation
        return NAME if chosen == self.replaced else chosen


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """The tensors are [batch, heads, seq, dim], and the mask is as PyTorch's own attention takes it."""
    if options.get("output_attentions", module.config.output_attentions):
        if getattr(module.config, "replaced", None) != "eager":
            raise UnsupportedError(
                'attention stores no weights to output. Call model.set_attn_implementation("eager").'
            )
        _warn("output_attentions")
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, attention_mask, **options)
    asked = [
        name for name in ("dropout", "softcap", "s_aux", "position_bias", "head_mask") if _is_set(options.get(name))
    ]
    layout = None if attention_mask is None else _layout(attention_mask, query, key, module.layer_idx or 0)
    if asked or (attention_mask is not None and layout is None):
        from transformers import AttentionInterface

        _warn(asked[0] if asked else "a mask that is not made of padding, documents and a causal window")
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)

    q, k, v, scale = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), options.get("scaling")
    queries = q.shape[1]
    if layout is None:
        causal = queries > 1 and (module.is_causal if options.get("is_causal") is None else options["is_causal"])
        if causal:  # with no mask, any further keys are the empty slots of a static cache
            k, v = k[:, :queries], v[:, :queries]
        return attention(q, k, v, bool(causal), scale), None
    if layout.shared is not None:
        return attention(q, k[:, layout.shared], v[:, layout.shared], layout.causal, scale, layout.window), None
    return _packed(q, k, v, layout, q.shape[3] ** -0.5 if scale is None else scale), None


def _packed(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float) -> Tensor:
    """The batch as one run of tokens. A key that is padding, but lies before a query, is hidden by one more column."""
    shape = q.shape
    if layout.hidden is not None:
        hidden = layout.hidden[:, :, None, None].expand(*k.shape[:3], 1)
        q, k = F.pad(q, (0, 1), value=LARGE), torch.cat([k, hidden.to(k.dtype) * -LARGE], -1)
        v = F.pad(v, (0, 1)).masked_fill(hidden, 0.0)
    tokens = (x.flatten(0, 1) for x in (q, k, v))
    out = varlen_attention(*tokens, *layout.offsets, layout.causal, scale, layout.window)
    return out[..., : shape[3]].unflatten(0, shape[:2])


def _is_set(option: Any) -> bool:
    return isinstance(option, Tensor) or bool(option)


def _warn(what: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"tilebook's attention cannot honour {what}, so PyTorch's runs in its place.", stacklevel=3)


def _layout(mask: Tensor, query: Tensor, key: Tensor, layer: int) -> Layout | None:
    if torch.compiler.is_compiling() or mask.requires_grad or mask.dim() != 4:
        return None
    if mask.shape[1:] != (1, query.shape[2], key.shape[2]):
        return None
    # A write through NumPy or .data is not counted, so what was read serves only the later layers of one pass.
    version, last_layer, layout = _layouts.get(mask, (None, 0, None))
    if version is None or version != version_of(mask) or layer <= last_layer:
        layout = layout_of(mask[:, 0].expand(len(query), -1, -1))
    _layouts[mask] = version_of(mask), layer, layout
    return layout
