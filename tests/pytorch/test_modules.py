"""tilebook.nn's modules, against the same layers in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytorch.support import assert_near
from tilebook.errors import ArgumentError
from tilebook.nn import FeedForward, PReLU


class Plain(nn.Module):
    def __init__(self, hidden, inner, act_mode="gelu", bias=True, gated=False, norm=False, residual="none", **numbers):
        super().__init__()
        self.act, self.residual, self.numbers = getattr(F, act_mode), residual, numbers
        self.norm = nn.LayerNorm(hidden, numbers.get("eps", 1e-5)) if norm else nn.Identity()
        self.up = nn.Linear(hidden, inner, bias)
        self.gate = nn.Linear(hidden, inner, bias) if gated else None
        self.down = nn.Linear(inner, hidden, bias)
        for weight in self.norm.parameters():
            nn.init.normal_(weight)

    def forward(self, x):
        n = self.norm(x)
        y = self.down(self.act(self.up(n)) * (self.gate(n) if self.gate else 1))
        if self.residual == "none":
            return y
        r = n if self.residual == "normed_input" else x
        return self.numbers.get("alpha", 1) * y + self.numbers.get("beta", 1) * r


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"act_mode": "silu", "bias": False, "gated": True},
        {"act_mode": "relu", "norm": True, "residual": True},
        {"gated": True, "norm": True, "residual": "normed_input", "eps": 0.1, "alpha": 0.5, "beta": 2.0},
    ],
    ids=["default", "llama", "pre_norm", "everything"],
)
def test_feed_forward_loads_and_trains_like_plain_layers(options, device):
    plain, ours = Plain(16, 24, **options).to(device), FeedForward(16, 24, **options, device=device)
    ours.load_state_dict(plain.state_dict())
    x = torch.randn(2, 5, 16, device=device)
    assert_near(ours(x), plain(x))
    for model in ours, plain:
        model(x).square().sum().backward()
    for name, weight in ours.named_parameters():
        assert_near(weight.grad, plain.get_parameter(name).grad)


@pytest.mark.parametrize("channels", [1, 3])
def test_prelu_loads_and_trains_like_pytorchs(channels, device):
    plain, ours = nn.PReLU(channels, device=device), PReLU(channels, device=device)
    nn.init.normal_(plain.weight)
    ours.load_state_dict(plain.state_dict())
    x = torch.randn(2, 3, 5, device=device)
    assert torch.equal(ours(x), plain(x))
    assert_near(*(torch.autograd.grad(model(x).sum(), model.weight)[0] for model in (ours, plain)))


def test_modules_follow_autocast(device):
    ours = nn.Sequential(FeedForward(16, 24), PReLU()).to(device)
    x = torch.randn(5, 16, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        got = ours(x)
    got.sum().backward()
    assert {weight.grad.dtype for weight in ours.parameters()} == {torch.float32}
    assert torch.equal(got, ours.bfloat16()(x.bfloat16()))


def test_modules_compile_whole(device):
    model = nn.Sequential(FeedForward(16, 24, gated=True, norm=True, residual="input"), PReLU(16)).to(device)
    x = torch.randn(5, 16, device=device)
    assert torch.equal(torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")(x), model(x))


def test_a_wrong_option_fails_at_construction():
    with pytest.raises(ArgumentError, match=r"act_mode: expected one of .* got 'swish'"):
        FeedForward(4, 8, "swish")
