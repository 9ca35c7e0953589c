"""Run every MLP of a pretrained language model through our PyPTO ffn kernel, and compare with the untouched model.

    pip install transformers
    python3 examples/pretrained_model.py

On the CPU the kernel runs in emu. That checks it, and says nothing about its speed.
"""

import argparse
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilebook import ops
from tilebook.nn import swap_mlps

# Of the largest logit. fp32 sums in another order differ by about 1e-6, and the wrong form of GELU by 5e-4.
TOLERANCE = 5e-5


def greedy(model: Any, prompt: Any, tokens: int) -> tuple[list[int], torch.Tensor]:
    """The new tokens, and the logits that chose them."""
    result = model.generate(
        **prompt,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=model.config.eos_token_id,
    )
    return result.sequences[0, prompt.input_ids.shape[1] :].tolist(), torch.cat(result.logits).cpu()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate")
    parser.add_argument("--device", default="cpu", help="cpu (PyPTO in emu), npu (PyPTO) or cuda (Triton)")
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(args.device, torch.float32)
    prompt = tokenizer(args.prompt, return_tensors="pt").to(args.device)
    wanted_tokens, wanted_logits = greedy(model, prompt, args.tokens)

    report = swap_mlps(model)
    print(report)
    with ops.track() as calls:
        tokens, logits = greedy(model, prompt, args.tokens)

    steps = min(len(tokens), len(wanted_tokens))
    error = float((logits[:steps] - wanted_logits[:steps]).abs().max() / wanted_logits.abs().max())
    expected_calls = model.config.num_hidden_layers * len(tokens)
    print(f"untouched: {args.prompt + tokenizer.decode(wanted_tokens)!r}")
    print(f"tilebook:  {args.prompt + tokenizer.decode(tokens)!r}")
    print(f"ffn calls on {args.device}: {len(calls)}, of {expected_calls} MLP calls")
    print(f"largest difference in a logit: {error:.1e} of the largest logit (limit {TOLERANCE:.0e})")
    passed = tokens == wanted_tokens and error <= TOLERANCE and len(calls) == expected_calls
    print("PASS" if passed else "FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
