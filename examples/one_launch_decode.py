"""Decode with a pretrained Llama, Qwen2 or Qwen3, with all of its layers in one launch for each token.

    pip install transformers
    python3 examples/one_launch_decode.py

The model reads the prompts itself, and keeps its embedding and its head. `ops.decoder` does the rest, and must choose
the tokens that transformers does. On the CPU the kernel runs in emu. The times at the end are estimates for a chip.
"""

import argparse
import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilebook import ops
from tilebook.contract import catalog
from tilebook.errors import UnsupportedError, plainly
from tilebook.nn import swap_all
from tilebook.runtime.estimate import LAUNCH_US, estimate
from tilebook.tiling.chip import ASSUMED_GBPS

PROMPTS = ["The capital of France is", "Water boils", "The three primary colours of light are red, green and"]
PAGE_SIZE = 128
TOLERANCE = 5e-5  # of the largest logit. fp32 sums in another order differ by about 1e-6.

# Each argument of ops.decoder, with the parameters of a layer that lie in it, one below another.
PARAMETERS = {
    "attention_norm": ["input_layernorm.weight"],
    "qkv_weight": [f"self_attn.{name}_proj.weight" for name in "qkv"],
    "out_weight": ["self_attn.o_proj.weight"],
    "mlp_norm": ["post_attention_layernorm.weight"],
    "gate_weight": ["mlp.gate_proj.weight"],
    "up_weight": ["mlp.up_proj.weight"],
    "down_weight": ["mlp.down_proj.weight"],
    "qkv_bias": [f"self_attn.{name}_proj.bias" for name in "qkv"],
    "q_norm": ["self_attn.q_norm.weight"],
    "k_norm": ["self_attn.k_norm.weight"],
}


def require_plain(model: Any) -> None:
    config = model.config
    if config.model_type not in ("llama", "qwen2", "qwen3"):
        raise UnsupportedError(
            f"The decoder has the layers of Llama, Qwen2 and Qwen3, not those of {config.model_type}."
        )
    known = {name for names in PARAMETERS.values() for name in names}
    others = [name for name, _ in model.model.layers[0].named_parameters() if name not in known]
    others += [f"the activation {config.hidden_act}"] * (config.hidden_act != "silu")
    others += ["a sliding window"] * ("sliding_attention" in getattr(config, "layer_types", ()))
    if others:
        raise UnsupportedError(f"The decoder's layer does not have {others[0]}. Add it to a copy of samples/decoder.")


def stack_weights(layers: Any) -> dict[str, Tensor]:
    """Each parameter becomes a view of its stack, which frees its own memory. The model works as before."""
    stacks, present = {}, dict(layers[0].named_parameters())
    for argument, names in PARAMETERS.items():
        if names[0] in present:
            heights, first = [len(present[name]) for name in names], present[names[0]]
            stacks[argument] = first.new_empty(len(layers), sum(heights), *first.shape[1:])
            for layer, stacked in zip(layers, stacks[argument], strict=True):
                for name, place in zip(names, stacked.split(heights), strict=True):
                    parameter = layer.get_parameter(name)
                    parameter.data = place.copy_(parameter)
    return stacks


class Decoder:
    """The state of a batch. Each sequence owns a run of pages; a server would hand them out as they fill."""

    def __init__(self, model: Any, sequences: int, longest: int) -> None:
        require_plain(model)
        self.model, layers, device = model, model.model.layers, model.device
        self.weights = stack_weights(layers)
        pages, head = -(-longest // PAGE_SIZE), (model.config.num_key_value_heads, layers[0].self_attn.head_dim)
        self.caches = torch.zeros(2, len(layers), sequences * pages, PAGE_SIZE, *head, dtype=model.dtype, device=device)
        self.table = torch.arange(sequences * pages, dtype=torch.int32, device=device).view(sequences, pages)
        self.lengths = self.table.new_zeros(sequences)

    def read_prompt(self, sequence: int, prompt: Tensor) -> Tensor:
        """Fills the sequence's pages, and gives the logits of the next token."""
        result = self.model(prompt[None], use_cache=True)
        slots = self.caches.view(*self.caches.shape[:2], len(self.table), -1, *self.caches.shape[4:])[:, :, sequence]
        for index, layer in enumerate(result.past_key_values.layers):
            slots[:, index, : len(prompt)] = torch.cat([layer.keys, layer.values]).transpose(1, 2)
        self.lengths[sequence] = len(prompt)
        return result.logits[0, -1]

    def arguments(self, tokens: Tensor) -> dict[str, Any]:
        x = self.model.model.embed_tokens(tokens)
        cos, sin = (table[:, 0].chunk(2, -1)[0] for table in self.model.model.rotary_emb(x, self.lengths[:, None]))
        pages = {"k_cache": self.caches[0], "v_cache": self.caches[1], "page_table": self.table}
        eps = self.model.config.rms_norm_eps
        return {"x": x, "cos": cos, "sin": sin, "lengths": self.lengths, "eps": eps, **pages, **self.weights}

    def step(self, tokens: Tensor) -> Tensor:
        hidden = ops.decoder(**self.arguments(tokens))
        self.lengths = self.lengths + 1
        return self.model.lm_head(self.model.model.norm(hidden))


def decode(decoder: Decoder, prompts: list[Tensor], count: int) -> Tensor:
    """The logits, as [sequence, step, token]."""
    logits = [torch.stack([decoder.read_prompt(*each) for each in enumerate(prompts)])]
    while len(logits) < count:
        logits.append(decoder.step(logits[-1].argmax(-1)))
    return torch.stack(logits, 1)


def decode_untouched(model: Any, prompt: Tensor, count: int) -> Tensor:
    logits, cache, tokens = [], None, prompt[None]
    for _ in range(count):
        result = model(tokens, past_key_values=cache, use_cache=True)
        logits.append(result.logits[0, -1])
        cache, tokens = result.past_key_values, logits[-1].argmax().view(1, 1)
    return torch.stack(logits)


class Estimates(TorchDispatchMode):
    """Estimates each call of one of our operators, with its launches."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[int, float]] = []

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "tilebook":
            operator = getattr(ops, function.overloadpacket.__name__).operator
            found = estimate(operator, operator.bind(*args, **(kwargs or {})))
            launches = len(found.modelled.launches)
            self.calls.append((launches, found.microseconds + launches * LAUNCH_US))
        return function(*args, **(kwargs or {}))


def show_estimates(decoder: Decoder) -> None:
    """It leaves the model swapped, and with one layer."""
    model, tokens = decoder.model.model, decoder.lengths.new_zeros(len(decoder.lengths))
    with Estimates() as ours:
        ops.decoder(**(named := decoder.arguments(tokens)))
    operator = catalog.shipped("decoder")
    floor = operator.bytes_moved(operator.bind(**named), ()) / (ASSUMED_GBPS * 1e3)

    layers, model.layers, model.norm = len(model.layers), model.layers[:1], torch.nn.Identity()
    cache = model(tokens[:, None].expand(-1, int(decoder.lengths.max())), use_cache=True).past_key_values
    swap_all(model)
    with Estimates() as swapped:
        model(tokens[:, None], past_key_values=cache)

    print(f"A step of the {layers} layers, modelled, with {LAUNCH_US:.0f} µs for each launch:")
    for name, found, times in ("decoder", ours, 1), ("swap_all", swapped, layers):
        launches, microseconds = (times * sum(column) for column in zip(*found.calls, strict=True))
        print(f"  {name:9}{microseconds:8,.0f} µs in {launches} launch(es)")
    print(f"  {'floor':9}{floor:8,.0f} µs to read the weights and the caches once")


@torch.no_grad()
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--prompt", action="append", help="may be repeated (default: three of different lengths)")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate")
    parser.add_argument("--device", default="cpu", help="cpu (PyPTO in emu) or npu")
    parser.add_argument("--no-estimate", action="store_true", help="skip the cost model, which runs only with cpu")
    args = parser.parse_args(argv)
    if args.tokens < 2 or "" in (args.prompt or ()):
        parser.error("give prompts that are not empty, and 2 or more --tokens, since the prompt gives the first")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(args.device, torch.float32)
    prompts = [torch.tensor(ids, device=args.device) for ids in tokenizer(args.prompt or PROMPTS).input_ids]
    wanted = torch.stack([decode_untouched(model, prompt, args.tokens) for prompt in prompts])

    decoder = Decoder(model, len(prompts), max(map(len, prompts)) + args.tokens)
    with ops.track() as calls:
        got = decode(decoder, prompts, args.tokens)
    for name, logits in ("untouched:", wanted), ("tilebook: ", got):
        texts = [tokenizer.decode([*prompt, *own.argmax(-1)]) for prompt, own in zip(prompts, logits, strict=True)]
        print(name, *map(repr, texts))
    error = float((got - wanted).abs().max() / wanted.abs().max())
    print(f"{len(calls)} calls of decoder, with {sum(call.compiles for call in calls)} compile(s)")
    print(f"largest difference in a logit: {error:.1e} of the largest logit (limit {TOLERANCE:.0e})")
    passed = torch.equal(got.argmax(-1), wanted.argmax(-1)) and error <= TOLERANCE
    if model.device.type == "cpu" and not args.no_estimate:
        show_estimates(decoder)
    print("PASS" if passed else "FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(plainly(main))
