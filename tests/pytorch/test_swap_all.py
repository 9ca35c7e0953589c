"""swap_all on small random models, and the training example."""

import collections
import copy
import pickle
import subprocess
import sys
import types

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from pytorch.support import assert_near, import_example
from tilebook import ops
from tilebook.errors import UnsupportedError
from tilebook.nn import swap_all
from tilebook.pytorch.huggingface.attention import attend
from tilebook.pytorch.huggingface.known import DECODERS
from tilebook.pytorch.huggingface.masks import layout_of

transformers = pytest.importorskip("transformers", minversion="5.0")
pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.filterwarnings("error:.* has no backward kernel")]
TOKENS = torch.arange(14).view(2, 7)


def pair(family="Llama", **options):
    """A swapped model, the same untouched, and the report."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 8, "num_hidden_layers": 1, "vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1}
    if "Moe" in family:
        sizes |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    config = getattr(transformers, f"{family}{'Text' * (family == 'Gemma3')}Config")(**sizes | options, eos_token_id=2)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    untouched = copy.deepcopy(model)
    return model, untouched, swap_all(model)


def launches(function):
    with ops.track() as calls:
        return function(), collections.Counter(call.operator for call in calls)


def test_every_part_of_a_llama_runs_on_our_kernels():
    model, untouched, report = pair(attention_bias=True)
    assert (report.left_alone, len(str(report).splitlines())) == ({}, 5)
    assert list(model.state_dict()) == list(untouched.state_dict())
    got, counts = launches(lambda: model(TOKENS, labels=TOKENS))
    assert counts == {"rms_norm": 3, "linear": 5, "rope": 1, "attention": 1, "ffn": 1}
    wanted, counts = launches(lambda: untouched(TOKENS, labels=TOKENS))
    assert not counts
    assert_near(got.logits, wanted.logits)
    (got.loss + wanted.loss).backward()
    for name, weight in model.named_parameters():
        assert_near(weight.grad, untouched.get_parameter(name).grad)
    assert_near(pickle.loads(pickle.dumps(model))(TOKENS).logits, wanted.logits)


@pytest.mark.parametrize("family", DECODERS)
@torch.no_grad()
def test_each_family_computes_the_same(family):
    model, untouched, report = pair(family)
    got, counts = launches(lambda: model(TOKENS).logits)
    assert_near(got, untouched(TOKENS).logits)
    assert counts["rope"] == 1
    assert counts["attention"] == 1 or "soft cap" in str(report)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", [[1] * 7, [0, 0, 0, 1, 1, 1, 1]], ids=["full", "padded"])
def test_generation_with_a_cache(mask, cache):
    model, untouched, _ = pair()
    options = {"attention_mask": torch.tensor([[1] * 7, mask]), "cache_implementation": cache, "min_new_tokens": 3}
    options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    got, counts = launches(lambda: model.generate(TOKENS, **options))
    assert counts["attention" if mask[0] else "varlen_attention"] == 3
    assert_near(torch.cat(got.logits), torch.cat(untouched.generate(TOKENS, **options).logits))


PACKED = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 0, 1, 2, 3, 4, 0]]), "use_cache": False}
BOTH_SIDES = {"attention_mask": torch.tensor([[1, 1, 0, 0, 0, 0, 0], [0, 1, 1, 1, 1, 1, 0]])}


@pytest.mark.parametrize(
    ("family", "options", "call", "operator"),
    [
        ("Llama", {}, BOTH_SIDES, "varlen_attention"),
        ("Llama", {}, {"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 1]] * 2)}, "varlen_attention"),
        ("Llama", {}, PACKED, "varlen_attention"),
        ("Mistral", {"sliding_window": 3}, {}, "attention"),
        ("Mistral", {"sliding_window": 3}, BOTH_SIDES, "varlen_attention"),
        ("Mistral", {"sliding_window": 3}, PACKED, "varlen_attention"),
        ("Gemma3", {"sliding_window": 4}, {}, "attention"),
    ],
    ids=["padding", "a_hole", "packed", "a_window", "a_padded_window", "a_packed_window", "gemmas_window"],
)
@pytest.mark.filterwarnings("error:.*cannot honour")
def test_a_mask_takes_one_launch_and_gives_the_same_logits_and_gradients(family, options, call, operator):
    model, untouched, _ = pair(family, **options)
    got, counts = launches(lambda: model(TOKENS, labels=TOKENS, **call))
    assert {name: count for name, count in counts.items() if "attention" in name} == {operator: 1}
    wanted = untouched(TOKENS, labels=TOKENS, **call)
    assert_near(got.logits, wanted.logits)
    (got.loss + wanted.loss).backward()
    for name, weight in model.named_parameters():
        assert_near(weight.grad, untouched.get_parameter(name).grad)


@pytest.mark.filterwarnings("error:.*cannot honour")
def test_generation_past_the_window():
    models = pair("Mistral", sliding_window=4)[:2]
    options = {"attention_mask": torch.tensor([[1] * 7, [0] * 5 + [1] * 2]), "min_new_tokens": 4, "max_new_tokens": 4}
    results = [each.generate(TOKENS, output_logits=True, return_dict_in_generate=True, **options) for each in models]
    assert_near(*(torch.cat(result.logits) for result in results))


@given(st.data(), st.integers(1, 3), st.integers(1, 6), st.integers(0, 4), st.integers(0, 2), st.integers(1, 12))
def test_any_mask_that_is_taken_gives_pytorchs_result(data, batch, queries, cached, spare, window):
    def bits(chance):
        row = st.lists(st.integers(0, 9), min_size=batch * keys, max_size=batch * keys)
        return torch.tensor(data.draw(row)).view(batch, keys) >= chance

    keys = cached + queries + spare
    own, key = torch.arange(queries)[:, None] + cached, torch.arange(keys)
    document = bits(data.draw(st.sampled_from([8, 10]))).cumsum(1)
    mask = (key <= own) & (key > own - window) & (document[:, None] == document[:, own]) & ~bits(7)[:, None]
    q, (k, v) = torch.randn(batch, 2, queries, 4), torch.randn(2, batch, 2, keys, 4)
    module = types.SimpleNamespace(config=types.SimpleNamespace(output_attentions=False), layer_idx=0)
    assume(layout_of(mask) is not None)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None])
    torch.testing.assert_close(attend(module, q, k, v, mask[:, None])[0], wanted.transpose(1, 2))


@pytest.mark.parametrize(
    ("family", "options", "call"),
    [
        ("Llama", {}, {"attention_mask": torch.linspace(-1, 1, 98).view(2, 1, 7, 7)}),
        ("Llama", {}, {"attention_mask": torch.ones(2, 1, 7, 7, dtype=torch.bool).triu()}),
        ("Llama", {"attention_dropout": 1.0}, {}),
    ],
    ids=["a_bias", "the_future", "dropout"],
)
@torch.no_grad()
def test_what_the_kernel_cannot_honour_is_left_to_pytorch(family, options, call):
    model, untouched, _ = pair(family, **options)
    with pytest.warns(match="cannot honour"):
        got, counts = launches(lambda: model.train()(TOKENS, **call).logits)
    assert not counts["attention"] and not counts["varlen_attention"]
    assert_near(got, untouched.train()(TOKENS, **call).logits)


def test_attention_weights_are_refused():
    with pytest.raises(UnsupportedError, match="stores no weights"):
        pair()[0](TOKENS, output_attentions=True)


def test_a_model_that_shares_the_config_is_untouched():
    model = pair()[0]
    other = type(model)(model.config)
    assert not launches(lambda: other(TOKENS))[1]
    model.set_attn_implementation("eager")
    assert not launches(lambda: model(TOKENS))[1]["attention"]


def test_a_pickle_runs_in_a_new_process(tmp_path):
    torch.save(pair()[:2], tmp_path / "models.pt")
    script = """if True:
        import sys, torch
        models = torch.load(sys.argv[1], weights_only=False)
        from tilebook import ops
        with ops.track() as calls:
            torch.testing.assert_close(*(model(torch.arange(7)[None]).logits for model in models))
        assert {"rope", "attention"} <= {call.operator for call in calls}"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "models.pt"], check=True, timeout=300)


def later_eps(model):
    model.model.norm.variance_epsilon = 0.5
    return model(TOKENS).logits


def global_hook(model):
    def hook(module, _inputs, output):
        return output + 1 if isinstance(module, torch.nn.Linear) else None

    with torch.nn.modules.module.register_module_forward_hook(hook):
        return model(TOKENS).logits


def mask_changed_through_numpy(model):
    mask = torch.ones(2, 1, 7, 7, dtype=torch.bool).tril()
    model(TOKENS, mask)
    mask.numpy()[..., :2] = False
    return model(TOKENS, mask).logits[:, 2:]


def rotary_tables(model):
    return torch.stack(model.model.rotary_emb(torch.zeros(2, 7, 32), TOKENS))


def tables_changed_in_place(model):
    model.model.rotary_emb.register_forward_hook(lambda _module, _inputs, tables: (tables[0].mul_(2), tables[1]))
    return model(TOKENS).logits


@pytest.mark.parametrize(
    "use", [later_eps, global_hook, mask_changed_through_numpy, rotary_tables, tables_changed_in_place]
)
@pytest.mark.filterwarnings("ignore:.* runs unfused")
@torch.no_grad()
def test_a_use_of_the_model_behaves_as_before(use):
    assert_near(*map(use, pair()[:2]))


@torch.no_grad()
def test_an_eager_model_runs_our_attention_until_its_config_asks_for_the_weights():
    model, untouched, _ = pair(attn_implementation="eager")
    mask = torch.tensor([[1] * 7, [1, 1, 1, 1, 0, 0, 0]])
    got, counts = launches(lambda: model(TOKENS, mask).logits)
    assert counts["varlen_attention"] == 1
    assert_near(got, untouched(TOKENS, mask).logits)
    model.config.output_attentions = untouched.config.output_attentions = True
    with pytest.warns(match="cannot honour output_attentions"):
        assert_near(*(torch.stack(each(TOKENS).attentions) for each in (model, untouched)))


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Olmo2"])
@torch.no_grad()
def test_fp16_weights_under_bf16_autocast(family):
    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = (model.half()(TOKENS, output_hidden_states=True) for model in pair(family)[:2])
    assert_near(got.logits, wanted.logits, 0.03)
    assert_near(got.hidden_states[-1], wanted.hidden_states[-1], 0.03)


def add_one(_module, _inputs, output):
    return output + 1


@pytest.mark.parametrize("part", ["mlp.down_proj", "mlp.act_fn", "mlp", "self_attn.q_proj", "input_layernorm"])
@pytest.mark.parametrize("how", ["hook", "forward"])
@pytest.mark.filterwarnings("ignore:.* runs unfused")
@torch.no_grad()
def test_what_is_added_after_the_swap_is_honoured(how, part):
    models = pair()[:2]
    for model in models:
        module = model.get_submodule(f"model.layers.0.{part}")
        if how == "hook":
            module.register_forward_hook(add_one)
        else:
            module.forward = lambda x, forward=module.forward: forward(x) + 1
    assert_near(*(model(TOKENS).logits for model in models))


def test_training_under_autocast_and_checkpointing():
    models = pair(use_cache=False)[:2]
    for model in models:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
    got, wanted = (torch.cat([weight.grad.flatten() for weight in model.parameters()]) for model in models)
    assert (got - wanted).norm() < 0.03 * wanted.norm()


def test_a_swapped_model_compiles_whole():
    model, untouched, _ = pair()
    with torch.no_grad():
        got, counts = launches(lambda: torch.compile(model, fullgraph=True, backend="eager")(TOKENS).logits)
    assert counts["rope"] == counts["ffn"] == 1
    assert_near(got, untouched(TOKENS).logits)


def test_the_training_example_passes(device, capsys):
    sizes = ["--hidden=64", "--inner=176", "--layers=1", "--vocabulary=64", "--batch=4", "--length=16", "--dtype=fp32"]
    assert import_example("train_llama").main([f"--device={device}", *sizes]) == 0
    assert ("1 attention_backward" in capsys.readouterr().out) == (device.type == "cpu")
