import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import bfloat16, float16, float32

from tilebook.contract.dtypes import FLOATS

ONE, FEW = ["one_token"] * 2, ["few_tokens"] * 2
WEIGHTS = ("up_fc_weight", "gate_up_proj_weight", "down_proj_weight")


def example(cuda, shape, dtype, **options):
    with cuda.device:
        named = cuda.operator("ffn").example(shape, dtype, **{"bias": True, "norm": True, **options})
    return named | {"residual_is": "input", "alpha": 0.5, "beta": 2.0}


def skip_without_copy_engine(cuda):
    if cuda.module("ffn", "many_tokens").gpu(cuda.device).capability[0] != 9:
        pytest.skip("needs a Hopper GPU")


@pytest.mark.parametrize(
    ("shape", "dtype", "gated", "kernels"),
    [
        ((1, 200, 72), float32, True, ONE),
        ((1, 200, 72), float16, True, ONE),
        ((3, 200, 40), bfloat16, True, FEW),
        ((3, 70, 300), bfloat16, False, [*FEW, "ending"]),
        ((40, 70, 33), float16, True, ["few_tokens", "fitting", "few_tokens", "ending"]),
        ((70, 72, 136), bfloat16, True, ["many_tokens", "ending"]),
        ((70, 72, 136), float16, False, ["many_tokens", "ending"]),
        ((70, 32, 48), float16, True, ["many_tokens", "fitting", "ending"]),
        ((70, 35, 50), bfloat16, True, ["activation", "ending"]),
        ((70, 35, 50), float16, True, ["fitting", "ending"]),
        ((3, 70, 2100), float32, False, ["activation", "ending"]),
    ],
)
def test_each_path(cuda, launches, shape, dtype, gated, kernels):
    if "many_tokens" in kernels:
        skip_without_copy_engine(cuda)
    cuda.check("ffn", **example(cuda, shape, dtype, gated=gated, norm=False))
    assert [name.removesuffix("_kernel") for name, _, _ in launches] == 2 * kernels


@pytest.mark.parametrize(
    ("shape", "tile"), [((4096, 14336, 4096), (128, 256)), ((512, 14336, 4096), (128, 128)), ((160, 28672, 8192), None)]
)
def test_cublas_takes_what_no_tile_fits(cuda, shape, tile):
    assert cuda.module("ffn", "many_tokens").best_tile(shape, True, True, torch.device("cpu")) == tile


@pytest.mark.parametrize("gate_first", [False, True])
def test_several_tiles_each_with_either_matrix_first_in_memory(cuda, launches, small_gpu, gate_first):
    skip_without_copy_engine(cuda)
    small_gpu("ffn", "many_tokens")
    named = example(cuda, (1100, 24, 136), bfloat16, norm=False) | {"residual_is": "none"}
    names = WEIGHTS[1::-1] if gate_first else WEIGHTS[:2]
    named.update(zip(names, torch.stack([named[name] for name in names]), strict=True))
    cuda.check("ffn", **named)
    assert launches[0][2]["GATE"] == (0 if gate_first else 1)


def test_one_matrix_as_both_up_and_gate(cuda):
    named = example(cuda, (70, 32, 48), bfloat16, norm=False)
    cuda.check("ffn", **named | {"gate_up_proj_weight": named["up_fc_weight"]})


@pytest.mark.parametrize("tokens", [1, 5])
def test_transposed_weights_are_read_in_place(cuda, launches, tokens):
    named = example(cuda, (tokens, 96, 80), bfloat16, norm=False, gated=False)
    named.update({name: named[name].T.contiguous().T for name in WEIGHTS[::2]})
    cuda.check("ffn", **named)
    assert launches[0][1][2] is named["up_fc_weight"]
    assert launches[1][1][2] is named["down_proj_weight"]


@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_a_product_that_overflows_fp16(cuda, tokens):
    x = torch.full((tokens, 1), 300.0, dtype=float16, device=cuda.device)
    x[1::2] = 0.125  # its neighbours' overflow must not cost a small token its precision
    one = torch.ones(1, 1, dtype=float16, device=cuda.device)
    got = cuda.run("ffn", x, one, None, one / 64, None, one, act_mode="relu")
    assert got[:, 0].tolist() == ([1406.0, 2**-12] * tokens)[:tokens]


def identity_norm(cuda, x):
    """The norm alone: all weights are zero, and the residual is the normed input."""
    zero, one = x.new_zeros(1, x.shape[1]), x.new_ones(x.shape[1])
    return cuda.run("ffn", x, zero, None, zero.T, None, layernorm_weight=one, residual_is="normed_input")


def test_norm_of_values_whose_squares_overflow(cuda):
    got = identity_norm(cuda, torch.tensor([[1e20, -1e20] * 4, [1e20] * 8], device=cuda.device))
    torch.testing.assert_close(got.cpu(), torch.tensor([[1.0, -1.0] * 4, [0.0] * 8]))


def test_norm_of_a_row_longer_than_a_block(cuda):
    x = cuda.randn(2, 9000) + 1000
    want = torch.nn.functional.layer_norm(x.double(), (9000,)).float()
    torch.testing.assert_close(identity_norm(cuda, x), want, rtol=1e-6, atol=1e-6)


def test_autocast_and_parameters_change_nothing(cuda):
    named = example(cuda, (3, 32, 48), float32)
    want = cuda.run("ffn", **named)
    named.update({name: torch.nn.Parameter(named[name]) for name in WEIGHTS})
    with torch.autocast(cuda.device.type, bfloat16):
        assert torch.equal(cuda.run("ffn", **named), want)


@settings(max_examples=8)
@given(
    shape=st.tuples(st.sampled_from([1, 2, 7]), st.integers(100, 140), st.integers(20, 70)),
    dtype=st.sampled_from(FLOATS),
    parts=st.fixed_dictionaries(dict.fromkeys(("gated", "bias", "norm"), st.booleans())),
    act_mode=st.sampled_from(["relu", "gelu", "silu"]),
    residual_is=st.sampled_from(["none", "input", "normed_input"]),
)
def test_any_options(cuda, shape, dtype, parts, act_mode, residual_is):
    named = example(cuda, shape, dtype, **parts) | {"act_mode": act_mode, "residual_is": residual_is}
    cuda.check("ffn", **named)
    cuda.check_gradients("ffn", **named)


@pytest.mark.parametrize(
    ("tokens", "dtype", "gated", "outer_products"),
    [(1, bfloat16, True, 3), (5, float16, True, 3), (16, bfloat16, False, 2), (17, bfloat16, True, 0)],
)
def test_training_on_few_tokens(cuda, launches, tokens, dtype, gated, outer_products):
    named = example(cuda, (tokens, 136, 70), dtype, gated=gated, norm=False)
    named["input"] = named["input"].T.contiguous().T
    cuda.check_gradients("ffn", **named)
    launches.clear()
    cuda.gradients("ffn", **named)
    names = [name for name, _, _ in launches]
    assert (names.count("few_tokens_kernel"), names.count("outer_kernel")) == (2, outer_products)


@pytest.mark.parametrize("wanted", ["input", "down_proj_weight", "gate_up_proj_bias", "layernorm_weight"])
def test_one_gradient_alone(cuda, wanted):
    cuda.check_gradients("ffn", only=[wanted], **example(cuda, (9, 72, 80), bfloat16))


def test_the_down_weights_gradient_where_the_product_overflows_fp16(cuda):
    x, one = (torch.tensor(v, dtype=float16, device=cuda.device) for v in ([[300.0], [2.0]], [[1.0]]))
    arguments = x, one, None, one / 64, None, one
    gradients = cuda.gradients("ffn", *arguments, act_mode="relu", upstream=lambda grad: torch.full_like(grad, 2**-8))
    assert gradients[3].item() == pytest.approx((300**2 + 2**2) / 2**8, rel=1e-3)


@pytest.mark.parametrize("allowed", [True, False])
def test_weight_gradients_forbid_16_bit_sums_and_restore_the_setting(cuda, monkeypatch, request, allowed):
    settings, name, seen = torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", []
    named, addmm = example(cuda, (17, 16, 16), bfloat16, gated=False), torch.Tensor.addmm_
    request.addfinalizer(functools.partial(setattr, settings, name, getattr(settings, name)))
    setattr(settings, name, allowed)
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda *a, **k: seen.append(getattr(settings, name)) or addmm(*a, **k))
    cuda.gradients("ffn", **named)
    assert (seen, getattr(settings, name)) == ([False, False], allowed)
