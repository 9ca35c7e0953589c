"""Train a small Llama from the same start twice, untouched and on our kernels, and compare the losses.

    python3 examples/train_llama.py                  # tiny, with the PyPTO kernels in emu
    python3 examples/train_llama.py --device cuda    # a real width, with the Triton kernels

It learns to count in steps of any size, so it downloads nothing. On a GPU it reports step time and peak memory.
"""

import argparse
import collections
import contextlib
import statistics
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tilebook import ops
from tilebook.contract.dtypes import parse_dtype
from tilebook.nn import swap_all

SMALL = {"hidden": 64, "inner": 176, "layers": 2, "vocabulary": 64, "batch": 4, "length": 16, "dtype": "fp32"}
REAL = {"hidden": 4096, "inner": 14336, "layers": 4, "vocabulary": 4096, "batch": 4, "length": 2048, "dtype": "bf16"}
# Of the first loss. Rounding sends the two runs apart a little more with each step.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 1e-2}


def build(args: argparse.Namespace) -> Any:
    heads = max(args.hidden // 128, 2)
    config = LlamaConfig(
        hidden_size=args.hidden,
        intermediate_size=args.inner,
        num_hidden_layers=args.layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        vocab_size=args.vocabulary,
        use_cache=False,
    )
    torch.manual_seed(0)
    with args.device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32 if args.autocast else args.dtype).train()


def train(model: Any, args: argparse.Namespace) -> list[float]:
    """Prints what a step costs, and returns the losses."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.2 / args.hidden, fused=args.device.type == "cuda")
    source, losses, seconds = torch.Generator().manual_seed(0), [], []
    for step in range(args.steps):
        start, stride = (torch.randint(limit, (args.batch, 1), generator=source) for limit in (args.vocabulary, 3))
        tokens = ((start + (stride + 1) * torch.arange(args.length)) % args.vocabulary).to(args.device)
        began = time.perf_counter()
        tracker: Any = ops.track() if step == 0 else contextlib.nullcontext([])
        with tracker as calls:
            with torch.autocast(args.device.type, args.dtype, enabled=args.autocast):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # which also waits for the device
        seconds.append(time.perf_counter() - began)
        if calls:
            counts = collections.Counter(call.operator for call in calls)
            print("  launches in a step:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    if args.device.type != "cpu":
        memory = torch.get_device_module(args.device.type)
        print(
            f"  {statistics.median(seconds) * 1e3:.1f} ms a step, {memory.max_memory_allocated() / 1e9:.2f} GB at most"
        )
    return losses


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu (PyPTO in emu), npu or cuda")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--autocast", action="store_true", help="keep the weights in fp32, and compute in --dtype")
    for name in SMALL:
        kind = parse_dtype if name == "dtype" else int
        parser.add_argument(f"--{name}", type=kind, help=f"default {SMALL[name]} on the CPU, else {REAL[name]}")
    parser.set_defaults(**SMALL if parser.parse_args(argv).device.type == "cpu" else REAL)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    args, losses = parse(argv), {}
    for name in "untouched", "tilebook":
        model = build(args)
        print(swap_all(model) if name == "tilebook" else "Untouched")
        if args.device.type != "cpu":
            torch.get_device_module(args.device.type).reset_peak_memory_stats()
        losses[name] = train(model, args)
        del model

    print("step  untouched  tilebook")
    for step in sorted({*range(0, args.steps, 5), args.steps - 1}):
        print(f"{step + 1:4}  {losses['untouched'][step]:9.5f}  {losses['tilebook'][step]:8.5f}")
    theirs, ours = torch.tensor(losses["untouched"]), torch.tensor(losses["tilebook"])
    gap = float((ours - theirs).abs().max() / theirs[0])
    print(f"The losses differ by at most {gap:.1e} of the first (limit {TOLERANCE[args.dtype]:.0e}).")
    passed = gap <= TOLERANCE[args.dtype] and bool(ours[-1] < ours[0])
    print("PASS" if passed else "FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
