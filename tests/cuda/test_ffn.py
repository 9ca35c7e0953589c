import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import bfloat16, float16, float32

from tilebook.contract.dtypes import FLOATS

FEW = ["few_tokens_kernel"] * 2
MANY = ["many_tokens_kernel", "residual_kernel"]
CUBLAS = ["activation_kernel", "residual_kernel"]
WEIGHTS = ("up_fc_weight", "gate_up_proj_weight", "down_proj_weight")


def example(cuda, shape, dtype, **options):
    with cuda.device:
        named = cuda.operator("ffn").example(shape, dtype, **{"bias": True, "norm": True, **options})
    return named | {"residual_is": "input", "alpha": 0.5, "beta": 2.0}


def skip_without_copy_engine(cuda):
    if cuda.module("ffn").gpu(cuda.device).capability[0] != 9:
        pytest.skip("needs a Hopper GPU")


@pytest.mark.parametrize(
    ("shape", "dtype", "gated", "kernels"),
    [
        ((1, 200, 72), float32, True, FEW),
        ((1, 200, 72), float16, True, FEW),
        ((3, 600, 40), bfloat16, True, FEW),
        ((40, 70, 33), float16, True, FEW),
        ((70, 72, 136), bfloat16, True, MANY),
        ((70, 72, 136), float16, False, MANY),
        ((70, 35, 50), bfloat16, True, CUBLAS),
        ((70, 32, 48), float16, True, CUBLAS),
        ((3, 70, 2100), float32, False, CUBLAS),
    ],
)
def test_each_path(cuda, launches, shape, dtype, gated, kernels):
    if kernels == MANY:
        skip_without_copy_engine(cuda)
    cuda.check("ffn", **example(cuda, shape, dtype, gated=gated))
    assert [name for name, _, _ in launches] == 2 * ["norm_kernel", *kernels]


@pytest.mark.parametrize("gate_first", [False, True])
def test_large_tiles_with_either_matrix_first_in_memory(cuda, launches, gate_first):
    skip_without_copy_engine(cuda)
    named = example(cuda, (1100, 24, 136), bfloat16, norm=False) | {"residual_is": "none"}
    names = WEIGHTS[1::-1] if gate_first else WEIGHTS[:2]
    named.update(zip(names, torch.stack([named[name] for name in names]), strict=True))
    cuda.check("ffn", **named)
    assert launches[0][2]["GATE"] == (0 if gate_first else 1)


def test_one_matrix_as_both_up_and_gate(cuda):
    named = example(cuda, (70, 32, 48), bfloat16, norm=False)
    cuda.check("ffn", **named | {"gate_up_proj_weight": named["up_fc_weight"]})


@pytest.mark.parametrize(("tokens", "inner"), [(2, 4300), (2, 8500)])
def test_wide_tiles_for_few_tokens(cuda, tokens, inner):
    named = example(cuda, (tokens, 16, inner), bfloat16, norm=False)
    got, operator = cuda.run("ffn", **named), cuda.operator("ffn")
    wide = [v.double() if isinstance(v, torch.Tensor) else v for v in operator.bind(**named)]
    torch.testing.assert_close(got.double(), operator.reference(**operator.named(wide)), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("tokens", [1, 5])
def test_transposed_weights_are_read_in_place(cuda, launches, tokens):
    named = example(cuda, (tokens, 96, 80), bfloat16, norm=False)
    named.update({name: named[name].T.contiguous().T for name in WEIGHTS})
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


@settings(max_examples=12)
@given(
    shape=st.tuples(st.sampled_from([1, 2, 7]), st.integers(200, 260), st.integers(20, 90)),
    dtype=st.sampled_from(FLOATS),
    parts=st.fixed_dictionaries(dict.fromkeys(("gated", "bias", "norm"), st.booleans())),
    act_mode=st.sampled_from(["relu", "gelu", "silu"]),
    residual_is=st.sampled_from(["none", "input", "normed_input"]),
)
def test_any_options(cuda, shape, dtype, parts, act_mode, residual_is):
    cuda.check("ffn", **example(cuda, shape, dtype, **parts) | {"act_mode": act_mode, "residual_is": residual_is})
