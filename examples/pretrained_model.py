"""Run a pretrained language model on our PyPTO kernels, and compare it with the untouched model.

    pip install transformers
    python3 examples/pretrained_model.py

It decodes a padded batch with the model's cache. On the CPU the kernels run in emu, which checks them and says
nothing about their speed.
"""

import argparse
import collections
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilebook import ops
from tilebook.nn import swap_all, swap_mlps

# Of the largest logit. fp32 sums in another order differ by about 1e-6, and the wrong form of GELU by 5e-4.
TOLERANCE = 5e-5
PROMPTS = ["The capital of France is", "Water boils"]


def greedy(model: Any, prompt: Any, tokens: int) -> tuple[list[list[int]], torch.Tensor]:
    """The tokens, and the logits that chose them."""
    result = model.generate(
        **prompt,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=model.config.eos_token_id,
    )
    return result.sequences.tolist(), torch.stack(result.logits).cpu()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--prompt", action="append", help="may be repeated (default: two of different lengths)")
    parser.add_argument("--mlps-only", action="store_true", help="swap nothing but the MLPs")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate")
    parser.add_argument("--device", default="cpu", help="cpu (PyPTO in emu), npu (PyPTO) or cuda (Triton)")
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model).to(args.device, torch.float32)
    prompt = tokenizer(args.prompt or PROMPTS, padding=True, return_tensors="pt").to(args.device)
    wanted_tokens, wanted_logits = greedy(model, prompt, args.tokens)

    report = (swap_mlps if args.mlps_only else swap_all)(model)
    print(report)
    with ops.track() as calls:
        tokens, logits = greedy(model, prompt, args.tokens)

    steps = min(len(logits), len(wanted_logits))
    error = float((logits[:steps] - wanted_logits[:steps]).abs().max() / wanted_logits.abs().max())
    for name, sequences in ("untouched:", wanted_tokens), ("tilebook: ", tokens):
        print(name, *map(repr, tokenizer.batch_decode(sequences, skip_special_tokens=True)))
    counts = collections.Counter(call.operator for call in calls)
    print(f"calls on {args.device}:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    print(f"largest difference in a logit: {error:.1e} of the largest logit (limit {TOLERANCE:.0e})")
    passed = (
        tokens == wanted_tokens and error <= TOLERANCE and counts["ffn"] == model.config.num_hidden_layers * len(logits)
    )
    print("PASS" if passed else "FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
