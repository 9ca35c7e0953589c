"""swap_all on small random mixtures of experts."""

import copy
import importlib
import pickle
import types

import pytest
import torch

from pytorch.support import assert_near
from tilebook import ops
from tilebook.nn import swap_all
from tilebook.pytorch.huggingface.experts import EXPERTS

transformers = pytest.importorskip("transformers", minversion="5.0")
pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.filterwarnings("ignore:.* has no backward kernel")]
TOKENS = torch.arange(14).view(2, 7)


def pair(family="Qwen3Moe", **options):
    """A swapped model, the same untouched, and the report."""
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 8, "num_hidden_layers": 1, "vocab_size": 50, "num_experts_per_tok": 3}
    sizes |= {"num_local_experts": 6} if family == "Mixtral" else {"num_experts": 20, "moe_intermediate_size": 24}
    config = getattr(transformers, f"{family}Config")(**sizes | options, experts_implementation="eager")
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    untouched = copy.deepcopy(model)
    return model, untouched, swap_all(model)


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral"])
def test_the_logits_and_gradients_are_the_same(family):
    model, untouched, report = pair(family)
    assert (report.kinds["model.layers.0.mlp.experts"], report.left_alone) == ("mixture", {})
    assert list(model.state_dict()) == list(untouched.state_dict())
    with ops.track() as calls:
        got, wanted = model(TOKENS, labels=TOKENS), untouched(TOKENS, labels=TOKENS)
    assert [call.operator for call in calls].count("moe") == 1
    assert_near(got.logits, wanted.logits)
    (got.loss + wanted.loss).backward()
    for name, weight in model.named_parameters():
        assert_near(weight.grad, untouched.get_parameter(name).grad)
    assert_near(pickle.loads(pickle.dumps(model))(TOKENS).logits, wanted.logits)


@pytest.mark.parametrize("name", sorted(EXPERTS))
@torch.no_grad()
def test_each_known_class_computes_the_same(name):
    package = name.removesuffix("Experts").replace("Moe", "_moe").replace("V", "_v").replace("Next", "_next").lower()
    kind = getattr(importlib.import_module(f"transformers.models.{package}.modeling_{package}"), name)
    sizes = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 3)
    sizes |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 8)
    original = kind(types.SimpleNamespace(**sizes, hidden_size=16, hidden_act="silu", _experts_implementation="eager"))
    for weight in original.parameters():
        weight.normal_()
    block = torch.nn.ModuleDict({"experts": original})
    assert swap_all(block).swapped == ["experts"]
    arguments = torch.randn(5, 16), torch.rand(5, 3).topk(2).indices, torch.rand(5, 2)
    assert_near(block["experts"](*arguments), original(*arguments))


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_16_bit_experts_take_mixtrals_fp32_weights(autocast):
    blocks = [model.model.layers[0].mlp.half() for model in pair("Mixtral")[:2]]
    x = torch.randn(2, 7, 32).half()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert_near(*(block(x) for block in blocks), 0.03)


def test_another_activation_is_left_alone():
    assert "no activation like GELU" in pair(hidden_act="gelu")[2].left_alone["model.layers.0.mlp.experts"]


@torch.no_grad()
def test_a_hook_that_is_added_after_the_swap_is_honoured():
    models = pair()[:2]
    for model in models:
        model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda _module, _inputs, output: output + 1)
    with pytest.warns(match="runs unfused"):
        assert_near(*(model(TOKENS).logits for model in models))
