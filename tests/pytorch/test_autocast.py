"""Under autocast the operators take the dtypes that PyTorch's own take."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float32

from tilebook import nn, ops
from tilebook.contract import catalog
from tilebook.errors import DtypeError

MIXTURES = {
    "rms_norm": (ops.rms_norm, lambda x, w: F.rms_norm(x, [8], w, 1e-6), [(3, 8), (8,)]),
    "prelu": (ops.prelu, F.prelu, [(3, 8), (8,)]),
    "swiglu": (ops.swiglu, lambda gate, up: F.silu(gate) * up, [(3, 8), (3, 8)]),
    "ffn": (lambda x, w: ops.ffn(x, w, None, w, None), lambda x, w: F.gelu(x @ w.T) @ w.T, [(3, 8), (8, 8)]),
    "linear": (ops.linear, F.linear, [(3, 8), (5, 8)]),
}


@pytest.mark.parametrize("dtypes", [(bfloat16, float32), (float32, bfloat16)], ids=str)
@pytest.mark.parametrize("name", MIXTURES)
def test_mixed_dtypes_give_values_and_gradients(name, dtypes, device):
    if name == "linear" and device.type == "cuda":
        pytest.skip("linear has no Triton kernel")
    ours, theirs, shapes = MIXTURES[name]
    tensors = [
        torch.randn(s, device=device).bfloat16().to(d).requires_grad_() for s, d in zip(shapes, dtypes, strict=True)
    ]
    with torch.autocast(device.type, bfloat16):
        y = ours(*tensors)
    wanted = theirs(*(tensor.float() for tensor in tensors))
    results = [(out, *torch.autograd.grad(out.float().sum(), tensors)) for out in (y, wanted)]
    for got, right in zip(*results, strict=True):
        torch.testing.assert_close(got.float(), right.float(), rtol=0, atol=0.02 * float(right.detach().abs().max()))


def test_a_bf16_input_with_an_fp32_weight(device):
    x = torch.tensor([1, 2, 3, 4], dtype=bfloat16, device=device)
    with torch.autocast(device.type, bfloat16):
        assert nn.RMSNorm(4, device=device)(x).tolist() == [0.365234375, 0.73046875, 1.09375, 1.4609375]


def test_a_loss_comes_back_in_fp32(cpu):
    logits, target = torch.randn(4, 9).bfloat16().requires_grad_(), torch.tensor([0, 8, -100, 3])
    with torch.autocast("cpu", bfloat16):
        losses = ops.cross_entropy(logits, target), F.cross_entropy(logits, target)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))


def test_a_copy_keeps_its_rules(cpu, tmp_path):
    shutil.copytree(catalog.shipped_folder() / "activation", tmp_path / "copied_rules")
    swiglu = ops.load(tmp_path / "copied_rules").swiglu
    assert swiglu is not ops.swiglu
    with torch.autocast("cpu", bfloat16):
        assert swiglu(torch.ones(2).bfloat16(), torch.ones(2)).dtype == float32
    assert swiglu.operator.sharding.cut(0) == ("gate", "up")


def test_outside_autocast_nothing_is_promoted(device):
    with pytest.raises(DtypeError):
        ops.swiglu(torch.ones(2, device=device), torch.ones(2, device=device).half())


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"eps": 0.1}, {"elementwise_affine": False}])
@pytest.mark.parametrize("shape", [8, (3, 8)])
def test_rms_norm_stands_in_for_pytorchs_module(shape, options, dtype, device):
    theirs, ours = (kind(shape, **options, device=device, dtype=dtype) for kind in (torch.nn.RMSNorm, nn.RMSNorm))
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 8, device=device, dtype=dtype) / 1000  # so that the default eps counts
    torch.testing.assert_close(ours(x), theirs(x))
