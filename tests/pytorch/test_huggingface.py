"""swap_mlps on small random models, and the two examples."""

import copy

import pytest
import torch
from torch import nn

from pytorch.support import assert_near, import_example
from tilebook import ops
from tilebook.nn import swap_mlps
from tilebook.pytorch import modules
from tilebook.pytorch.huggingface import LLAMA_FAMILY

transformers = pytest.importorskip("transformers", reason="needs transformers: pip install '.[models]'")

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
MLPS = ["model.layers.0.mlp", "model.layers.1.mlp"]
TOKENS = torch.arange(14).view(2, 7)


def randomised(model):
    """Weights of a size at which the MLPs matter, and biases that are not zero."""
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model.eval()


def llama(**options):
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=2, vocab_size=50, **options)
    return randomised(transformers.LlamaForCausalLM(config))


def gpt2(**options):
    config = transformers.GPT2Config(n_embd=32, n_head=2, n_layer=2, vocab_size=50, n_positions=16, **options)
    return randomised(transformers.GPT2LMHeadModel(config))


@pytest.mark.parametrize(
    "build",
    [llama, lambda: llama(mlp_bias=True, hidden_act="gelu"), lambda: gpt2(activation_function="gelu"), gpt2],
    ids=["llama", "llama_with_biases", "gpt2_with_erf", "gpt2"],
)
def test_a_swapped_model_has_the_same_weights_logits_and_gradients(build, device):
    model, tokens = build().to(device), TOKENS.to(device)
    untouched, weights = copy.deepcopy(model), dict(model.named_parameters())
    report = swap_mlps(model)
    assert (len(report.swapped), report.left_alone) == (2, {})
    assert list(model.state_dict()) == list(untouched.state_dict())
    assert all(weight is weights[name] for name, weight in model.named_parameters())
    with ops.track() as calls:
        got, wanted = (m(tokens, labels=tokens) for m in (model, untouched))
    assert [call.operator for call in calls] == ["ffn", "ffn"]
    assert_near(got.logits, wanted.logits)
    (got.loss + wanted.loss).backward()
    for name, weight in model.named_parameters():
        assert_near(weight.grad, untouched.get_parameter(name).grad)


@pytest.mark.parametrize("name", sorted(LLAMA_FAMILY))
def test_each_class_of_the_llama_family_computes_what_we_do(name, device):
    package = name.removesuffix("MLP").replace("Moe", "_moe").lower()
    module = pytest.importorskip(f"transformers.models.{package}.modeling_{package}")
    activations = {"hidden_act": "silu", "hidden_activation": "silu"}
    config = transformers.PretrainedConfig(hidden_size=32, intermediate_size=48, mlp_bias=False, **activations)
    sizes = {"intermediate_size": 48} if "Moe" in name else {}
    model = randomised(nn.Sequential(getattr(module, name)(config, **sizes))).to(device)
    x = torch.randn(3, 32, device=device)
    wanted = model(x)
    assert swap_mlps(model).swapped == ["0"]
    assert_near(model(x), wanted)


def test_gpt2_keeps_its_dropout(device):
    model = gpt2(activation_function="relu", resid_pdrop=1.0).to(device)
    swap_mlps(model)
    mlp, x = model.transformer.h[0].mlp, torch.randn(3, 32, device=device)
    assert mlp(x).all()
    assert not mlp.train()(x).any()


def test_a_swapped_model_compiles_whole(device):
    model, tokens = llama().to(device), TOKENS.to(device)
    wanted = model(tokens).logits
    swap_mlps(model)
    with ops.track() as calls, torch.no_grad():
        assert_near(torch.compile(model, fullgraph=True, backend="eager")(tokens).logits, wanted)
    assert len(calls) == 2


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda mlp: setattr(mlp, "act_fn", nn.Mish()), "no activation like Mish"),
        (lambda mlp: setattr(mlp, "up_proj", Adapted(32, 48)), "Adapted, not a plain layer"),
        (lambda mlp: mlp.down_proj.register_forward_hook(print), "down_proj has a hook"),
        (lambda mlp: setattr(mlp, "forward", abs), "a replaced forward"),
        (lambda mlp: mlp.double(), "got torch.float64"),
        (lambda mlp: setattr(mlp, "__class__", type("LlamaMLP", (type(mlp),), {})), "not an MLP that tilebook knows"),
    ],
    ids=["activation", "adapter", "hook", "offloading", "dtype", "namesake"],
)
def test_what_would_compute_something_else_is_left_alone_by_name(change, reason):
    model = llama()
    mlp = model.get_submodule(MLPS[0])
    change(mlp)
    report = swap_mlps(model)
    assert model.get_submodule(MLPS[0]) is mlp
    assert (report.swapped, list(report.left_alone)) == (MLPS[1:], MLPS[:1])
    assert reason in report.left_alone[MLPS[0]]
    assert all(name in str(report) for name in MLPS)


def test_an_unknown_model_and_a_second_swap_change_nothing():
    config = transformers.Phi3Config(**SIZES, num_hidden_layers=2, vocab_size=50, pad_token_id=0)
    twice = llama()
    swap_mlps(twice)
    for model, reason in (transformers.Phi3ForCausalLM(config), "Phi3MLP is not"), (twice, "swapped before"):
        report = swap_mlps(model)
        assert (report.swapped, list(report.left_alone)) == ([], MLPS)
        assert reason in report.left_alone[MLPS[0]]


def test_an_adapter_added_after_the_swap_is_honoured(cpu):
    model = llama()
    untouched, adapter = copy.deepcopy(model), Adapted(32, 48)
    swap_mlps(model)
    model.get_submodule(MLPS[0]).up_proj = untouched.get_submodule(MLPS[0]).up_proj = adapter
    with pytest.warns(match="up_proj has a hook, an adapter"):
        assert_near(model(TOKENS).logits, untouched(TOKENS).logits)


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "122 rms_norm, 242 linear, 60 rope, 60 varlen_attention, 60 ffn"),
        ("distilbert/distilgpt2", "12 ffn, 2 linear"),
    ],
    ids=["smollm2", "gpt2"],
)
def test_a_pretrained_model_says_the_same_through_the_pypto_kernels(name, calls, cpu, capsys):
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded here")
    assert import_example("pretrained_model").main(["--model", name, "--tokens", "2"]) == 0
    assert calls in capsys.readouterr().out


def test_smollm2_says_the_same_with_its_layers_in_one_launch(cpu, capsys):
    pytest.importorskip("transformers", minversion="5")
    try:
        transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("SmolLM2 cannot be downloaded here")
    assert import_example("one_launch_decode").main(["--tokens", "3", "--no-estimate"]) == 0
    assert "2 calls of decoder, with 1 compile" in capsys.readouterr().out


SMALL_LLAMA = ["--hidden=128", "--inner=192", "--layers=2", "--vocabulary=99", "--prompt=5", "--tokens=3", "--rounds=1"]


@pytest.fixture
def llama_decode():
    pytest.importorskip("transformers", minversion="5.0")
    return import_example("llama_decode")


def test_the_decoding_example_passes(llama_decode, device):
    assert llama_decode.main([*SMALL_LLAMA, f"--device={device}", "--batch=2"]) == 0


def test_the_decoding_example_fails_when_gate_and_up_are_swapped(llama_decode, device, monkeypatch):
    ffn = ops.ffn
    monkeypatch.setattr(modules, "ffn", lambda x, up, a, down, b, gate, c, **kw: ffn(x, gate, a, down, b, up, c, **kw))
    assert llama_decode.main([*SMALL_LLAMA, f"--device={device}"]) == 1


@torch.no_grad()
def test_the_static_decoder_decodes_as_the_eager_one(llama_decode, device):
    model, prompt = llama().to(device), TOKENS.to(device)
    tokens, _ = llama_decode.decode(model, prompt, 7)
    assert torch.equal(llama_decode.StaticDecoder(model, prompt, 6).prefill()(), tokens[:, -1:])
