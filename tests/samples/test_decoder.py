"""The decoder: transformers' own layers, its compiles, its limits and its refusals."""

import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

from tilebook import ops
from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.errors import ArgumentError, UnsupportedError
from tilebook.spec import Case
from tilebook.tiling import chip

OPERATOR = catalog.shipped("decoder", "decoder")
SPEC = catalog.import_file(OPERATOR.folder / "spec.py")


def small(batch=3, keys=20, **options):
    torch.manual_seed(0)
    return SPEC.example((batch, keys, 32, 48), torch.float32, **SPEC.SMALL | options)


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("transformers", minversion="5")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/one_launch_decode.py"))


def model_of(family, **options):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=2, vocab_size=50, head_dim=16, **sizes, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@torch.no_grad()
def test_it_decodes_as_transformers_does_on_the_models_own_memory(example, family):
    torch.manual_seed(0)
    model, prompts = model_of(family), [torch.randint(50, (length,)) for length in (1, 127, 9)]
    wanted = torch.stack([example["decode_untouched"](model, prompt, 4) for prompt in prompts])
    decoder = example["Decoder"](model, 3, 131)
    torch.testing.assert_close(example["decode"](decoder, prompts, 4), wanted)
    storages = {weight.untyped_storage().data_ptr() for weight in model.model.layers.parameters()}
    assert storages == {stack.data_ptr() for stack in decoder.weights.values()}


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("gemma", {}, "gemma"),
        ("llama", {"mlp_bias": True}, "gate_proj.bias"),
        ("llama", {"hidden_act": "relu"}, "relu"),
    ],
)
def test_the_example_refuses_another_layer(example, family, options, words):
    with pytest.raises(UnsupportedError, match=words):
        example["Decoder"](model_of(family, **options), 1, 8)


@torch.no_grad()
def test_the_example_estimates_one_launch_beside_those_of_swap_all(example, capsys):
    decoder = example["Decoder"](model_of("llama"), 1, 8)
    decoder.read_prompt(0, torch.arange(5))
    example["show_estimates"](decoder)
    ours, swapped, floor = (line.split() for line in capsys.readouterr().out.splitlines()[1:])
    assert (ours[4], swapped[4]) == ("1", "18")
    assert float(floor[1]) < 40 < float(ours[1]) < 18 * 40 < float(swapped[1].replace(",", ""))


@settings(max_examples=8)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 70), st.integers(1, 70), st.integers(1, 70)),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    half=st.integers(1, 9),
    page_size=st.sampled_from([1, 5, 16, 48]),
    model=st.sampled_from(["llama", "qwen2", "qwen3"]),
)
def test_any_form(shape, kv_heads, group, half, page_size, model):
    form = {"heads": kv_heads * group, "kv_heads": kv_heads, "dim": 2 * half, "page_size": page_size, "model": model}
    row = runner.check(OPERATOR, Case("any", shape, shorter=(0,), **form), torch.float32, "emu", torch.device("cpu"))
    assert (row["problem"], row["notes"]) == (None, [])


def test_any_batch_and_any_lengths_take_four_kernels():
    with ops.track() as calls:
        for batch, keys in (1, 1), (16, 40), (17, 3), (30, 2), (33, 2), (49, 2), (64, 1), (65, 2):
            ops.decoder(**small(batch, keys, layers=1 + batch % 2), eps=1.5e-6)
    assert sum(call.compiles for call in calls) == 4


def test_layers_past_the_chips_limit_take_several_launches(monkeypatch):
    whole, split = small(layers=3), small(layers=3)
    wanted = ops.decoder(**whole)
    monkeypatch.setattr(chip, "MAX_ELEMENTS", 2 * split["qkv_weight"][0].numel())
    torch.testing.assert_close(ops.decoder(**split), wanted)
    torch.testing.assert_close(split["k_cache"], whole["k_cache"], equal_nan=True)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("cos", lambda cos: cos.repeat(1, 2), "shape"),
        ("k_cache", lambda cache: cache.mT.contiguous().mT, "contiguous"),
        ("page_table", torch.Tensor.long, "int32"),
        ("page_table", lambda table: table + 6, "expected"),
        ("page_table", lambda table: table[:1].repeat(3, 1), "in use twice"),
        ("lengths", lambda lengths: lengths + 13, "expected"),
        ("lengths", lambda lengths: -lengths, "expected"),
        ("qkv_weight", lambda weight: weight[:, 1:], "shape"),
        ("out_weight", lambda weight: weight.repeat(1, 1, 17), "up to 32 heads"),
        ("down_weight", lambda weight: weight.mT, "shape"),
        ("k_norm", lambda _: None, "both"),
    ],
)
def test_a_bad_argument_is_refused_before_any_write(name, change, words):
    named = small(model="qwen3")
    before = named["v_cache"].clone()
    with pytest.raises(ArgumentError, match=f"^{name}.*{words}"):
        ops.decoder(**named | {name: change(named[name])})
    torch.testing.assert_close(named["v_cache"], before, rtol=0, atol=0, equal_nan=True)
