"""Which samples are tilebook's own. A user's may lie in the same folder."""

from pathlib import Path

from tilebook.contract import catalog

# Each sample, with its operators. They take their names in tilebook.ops first, so that no copy of a sample can.
SAMPLES = {
    "activation": ("silu", "gelu", "swiglu", "geglu"),
    "adamw": ("adamw",),
    "add_rms_norm_quant": ("add_rms_norm_quant",),
    "attention": ("attention",),
    "cross_entropy": ("cross_entropy",),
    "decoder": ("decoder",),
    "ffn": ("ffn",),
    "gated_delta_rule": ("gated_delta_rule",),
    "linear": ("linear", "quant_linear"),
    "linspace": ("linspace",),
    "moe": ("grouped_linear", "moe"),
    "moe_gate": ("moe_gate",),
    "paged_attention": ("paged_attention", "write_kv_cache"),
    "prelu": ("prelu",),
    "rms_norm": ("rms_norm",),
    "rope": ("rope",),
    "softmax": ("softmax",),
    "varlen_attention": ("varlen_attention",),
}


def holds(file: Path) -> bool:
    return any(folder.name in SAMPLES and folder.parent == catalog.shipped_folder() for folder in file.parents)
