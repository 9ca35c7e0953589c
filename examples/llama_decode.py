"""Decode with a randomly initialised Llama of real width, before and after it is put on our kernels.

    python3 examples/llama_decode.py

It checks the tokens and logits, then times one decoding step in two ways: eagerly, where the host's time counts, and
replayed from a CUDA graph, where only the GPU's does. It needs transformers 5 and downloads nothing.
"""

import argparse
import copy
import inspect
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, LlamaForCausalLM, StaticCache

from tilebook import ops
from tilebook.contract.dtypes import parse_dtype
from tilebook.nn import swap_all

HEAD_WIDTH = 128
FP32_TOLERANCE = 5e-5  # of the largest logit
ERROR_RATIO = 1.5  # as for the ffn sample: our RMS error against PyTorch's own in that dtype
# transformers renamed this argument within version 5.
CACHE = "cache" if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters else "past_key_values"

Decode = Callable[[], Tensor]


def build(args: argparse.Namespace) -> Any:
    """In fp32, but with weights that the chosen dtype holds exactly, so that this is the other one's reference."""
    heads = max(args.hidden // HEAD_WIDTH, 1)
    config = LlamaConfig(
        hidden_size=args.hidden,
        intermediate_size=args.inner,
        num_hidden_layers=args.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4 if heads % 4 == 0 else heads,
        vocab_size=args.vocabulary,
        initializer_range=args.hidden**-0.5,  # values stay near 1 at any width, so the MLPs matter to the logits
    )
    with args.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        weight.copy_(weight.to(args.dtype))
    return model


def swapped(model: Any) -> Any:
    """A second model on the very same weights, on our kernels."""
    ours = copy.deepcopy(model, memo={id(weight): weight for weight in model.parameters()})
    swap_all(ours)
    return ours


def decode(model: Any, prompt: Tensor, steps: int, forced: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Greedy tokens [batch, steps] and their logits. With `forced`, those tokens are fed back in place of its own."""
    cache, fed, logits = DynamicCache(config=model.config), prompt, []
    for step in range(steps):
        logits.append(model(fed, logits_to_keep=1, **{CACHE: cache}).logits)
        fed = logits[-1].argmax(-1) if forced is None else forced[:, step : step + 1]
    joined = torch.cat(logits, 1).float()
    return joined.argmax(-1), joined


def check_fp32(model: Any, prompt: Tensor, tokens: Tensor, logits: Tensor) -> bool:
    """In fp32 rounding is too small to change a token, so the swapped model must write the same text by itself."""
    ours, steps = swapped(model), tokens.shape[1]
    with ops.track() as calls:
        our_tokens, our_logits = decode(ours, prompt, steps)
    calls = [call for call in calls if call.operator == "ffn"]
    same, expected_calls = int((our_tokens == tokens).sum()), model.config.num_hidden_layers * steps
    error = float((our_logits - logits).abs().max() / logits.abs().max())
    print(
        f"fp32: {len(calls)} ffn calls for {expected_calls} MLP calls; {same} of {tokens.numel()} tokens the same; "
        f"logits differ by {error:.1e} of the largest (limit {FP32_TOLERANCE:.0e})"
    )
    return len(calls) == expected_calls and same == tokens.numel() and error <= FP32_TOLERANCE


def check_rounded(models: dict[str, Any], prompt: Tensor, tokens: Tensor, logits: Tensor) -> bool:
    """In 16 bits a random model's best tokens often tie, so both are fed fp32's tokens and held to its logits."""
    errors = {}
    for name, model in models.items():
        found, found_logits = decode(model, prompt, tokens.shape[1], forced=tokens)
        errors[name] = rms(found_logits - logits) / rms(logits)
        print(
            f"{model.dtype}, {name}: {int((found == tokens).sum())} of {tokens.numel()} tokens as in fp32; "
            f"RMS error of the logits {errors[name]:.2e}"
        )
    return errors["tilebook"] <= ERROR_RATIO * errors["untouched"]


def rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def eager_decoder(model: Any, prompt: Tensor, steps: int) -> Callable[[], Decode]:
    def prefill() -> Decode:
        cache = DynamicCache(config=model.config)
        first = model(prompt, logits_to_keep=1, **{CACHE: cache}).logits.argmax(-1)

        def run() -> Tensor:
            token = first
            for _ in range(steps):
                token = model(token, **{CACHE: cache}).logits.argmax(-1)
            return token

        return run

    return prefill


class StaticDecoder:
    """A decoding step whose tensors all stay at one address and never visit the host, so a CUDA graph can hold it."""

    def __init__(self, model: Any, prompt: Tensor, steps: int) -> None:
        self.model, self.prompt, self.steps = model, prompt, steps
        length = prompt.shape[1] + steps
        self.cache = StaticCache(config=model.config, max_cache_len=length)
        self.slots = torch.arange(length, device=prompt.device)
        self.token, self.position = torch.zeros_like(prompt[:, :1]), prompt.new_zeros(1, 1)
        self.next_step: Callable[[], None] = self.step
        self.prefill()
        self.wanted = self.run()
        if prompt.device.type == "cuda":
            self.next_step = self.captured_step()

    def forward(self, tokens: Tensor, positions: Tensor) -> None:
        mask = (self.slots <= positions[..., None])[:, None].expand(len(tokens), -1, -1, -1)
        output = self.model(
            tokens, attention_mask=mask, position_ids=positions, logits_to_keep=1, **{CACHE: self.cache}
        )
        self.token.copy_(output.logits.argmax(-1))
        self.position.copy_(positions[:, -1:] + 1)

    def step(self) -> None:
        self.forward(self.token, self.position)

    def captured_step(self) -> Callable[[], None]:
        self.prefill()
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step()  # cuBLAS sets itself up for each new stream, which a capture must not see
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            self.step()
        return graph.replay

    def prefill(self) -> Decode:
        self.cache.reset()
        self.forward(self.prompt, self.slots[None, : self.prompt.shape[1]])
        return self.run

    def run(self) -> Tensor:
        for _ in range(self.steps):
            self.next_step()
        return self.token.clone()

    def repeats_itself(self) -> bool:
        return torch.equal(self.prefill()(), self.wanted)


def report_time(label: str, prefills: dict[str, Callable[[], Decode]], args: argparse.Namespace) -> None:
    """The two models take turns, so that a drifting clock favours neither. The first round warms up."""
    synchronize = torch.get_device_module(args.device.type).synchronize
    seconds: dict[str, list[float]] = {name: [] for name in prefills}
    for _ in range(1 + args.rounds):
        for name, prefill in prefills.items():
            run = prefill()
            synchronize()
            start = time.perf_counter()
            run()
            synchronize()
            seconds[name].append(time.perf_counter() - start)
    before, after = (statistics.median(seconds[name][1:]) / args.tokens * 1e3 for name in ("untouched", "tilebook"))
    print(f"{label}: {before:.3f} ms a step untouched, {after:.3f} ms with tilebook ({before / after:.2f}x)")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu runs the PyPTO kernel in emu")
    parser.add_argument("--dtype", type=parse_dtype, default="bf16")
    sizes = {"hidden": 4096, "inner": 14336, "layers": 8, "vocabulary": 32000, "batch": 1, "prompt": 128, "tokens": 32}
    for name, default in {**sizes, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    args = parser.parse_args(argv)
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. To try the checks without one: --device cpu --hidden 256 --inner 512")
    return args


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    on_gpu = args.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(args.device.index or 0)
        # cuDNN's attention plans anew for each length of the cache, which would swamp what is measured here.
        torch.backends.cuda.enable_cudnn_sdp(False)
    print(
        f"Llama {args.hidden}x{args.inner}, {args.layers} layers, batch {args.batch}, {args.prompt} + {args.tokens} "
        f"tokens, on {torch.cuda.get_device_name() if on_gpu else args.device}; "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    torch.manual_seed(0)
    model = build(args)
    prompt = torch.randint(args.vocabulary, (args.batch, args.prompt), device=args.device)
    tokens, logits = decode(model, prompt, args.tokens)
    passed = check_fp32(model, prompt, tokens, logits)

    for weight in model.parameters():  # not model.to(), which would round the rotary frequencies as well
        weight.data = weight.data.to(args.dtype)
    models = {"untouched": model, "tilebook": swapped(model)}
    if args.dtype != torch.float32:
        passed &= check_rounded(models, prompt, tokens, logits)

    report_time("eager", {name: eager_decoder(m, prompt, args.tokens) for name, m in models.items()}, args)
    static = {name: StaticDecoder(m, prompt, args.tokens) for name, m in models.items()}
    label = "static cache and CUDA graph" if on_gpu else "static cache"
    report_time(label, {name: decoder.prefill for name, decoder in static.items()}, args)
    for name, decoder in static.items():
        if not decoder.repeats_itself():
            print(f"{name}: the replayed steps end on another token than the same steps run eagerly")
            passed = False
    print("PASS" if passed else "FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
