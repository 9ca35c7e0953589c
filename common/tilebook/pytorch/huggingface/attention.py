"""Registers `ops.attention` with transformers' attention interface, under the name "tilebook"."""

import sys
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from tilebook.environment.torch_private import version_of
from tilebook.errors import UnsupportedError
from tilebook.pytorch.huggingface.known import DECODERS, require_kernel, require_known
from tilebook.pytorch.registry import shipped

NAME = "tilebook"
attention = shipped("attention")


class Span(NamedTuple):
    """One sequence of a padded batch. It has the keys from `first` up to `end`; later queries see them all."""

    first: int
    end: int
    causal_queries: int


_spans = WeakTensorKeyDictionary()  # every layer gets the same mask, and reading it waits for the device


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
    spans = (
        None if attention_mask is None else _spans_of(attention_mask, len(query), key.shape[2], module.layer_idx or 0)
    )
    if asked or (attention_mask is not None and spans is None):
        from transformers import AttentionInterface

        _warn(asked[0] if asked else "a mask that is not causal with padding")
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)

    q, k, v, scale = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), options.get("scaling")
    queries = q.shape[1]
    if spans is None:
        causal = queries > 1 and (module.is_causal if options.get("is_causal") is None else options["is_causal"])
        if causal:  # with no mask, any further keys are the empty slots of a static cache
            k, v = k[:, :queries], v[:, :queries]
        return attention(q, k, v, bool(causal), scale), None

    def part(rows: slice, span: Span) -> Tensor:
        keys, values = k[rows, span.first : span.end], v[rows, span.first : span.end]
        out = attention(q[rows, : span.causal_queries], keys, values, True, scale)
        if span.causal_queries == queries:
            return out
        return torch.cat([out, attention(q[rows, span.causal_queries :], keys, values, False, scale)], 1)

    if len(set(spans)) == 1:
        return part(slice(None), spans[0]), None
    return torch.cat([part(slice(row, row + 1), span) for row, span in enumerate(spans)]), None


def _is_set(option: Any) -> bool:
    return isinstance(option, Tensor) or bool(option)


def _warn(what: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"tilebook's attention cannot honour {what}, so PyTorch's runs in its place.", stacklevel=3)


def _spans_of(mask: Tensor, batch: int, keys: int, layer: int) -> list[Span] | None:
    """None unless the mask says exactly that."""
    if torch.compiler.is_compiling() or mask.requires_grad or mask.dim() != 4 or mask.shape[1] != 1:
        return None
    if mask.shape[-1] != keys:
        return None
    # A write through NumPy or .data is not counted, so what was read serves only the later layers of one pass.
    version, last_layer, spans = _spans.get(mask, (None, 0, []))
    if version is None or version != version_of(mask) or layer <= last_layer:
        spans = [_span(sees) for sees in mask[:, 0].cpu()]
    _spans[mask] = version_of(mask), layer, spans
    return None if None in spans else spans * (batch // len(spans))


def _span(sees: Tensor) -> Span | None:
    """`sees` is [queries, keys]. An "eager" model's mask is added to the scores."""
    if sees.dtype != torch.bool:
        is_plain = sees.is_floating_point() and ((sees == 0) | (sees <= torch.finfo(sees.dtype).min)).all()
        return _span(sees == 0) if is_plain else None
    seen = sees.any(0).nonzero()
    if not len(seen):
        return Span(0, 0, len(sees))
    first, last = int(seen[0]), int(seen[-1])
    span = Span(first, last + 1, int(sees[:, last].nonzero()[0]) + 1)
    key, query = torch.arange(sees.shape[1]), torch.arange(len(sees))[:, None]
    meant = (key >= first) & (key <= last) & (key - last <= query - (span.causal_queries - 1))
    return span if torch.equal(sees, meant) else None
