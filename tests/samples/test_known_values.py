"""Inputs on which kernels like ours have gone wrong in public, each with its right value written out, in every mode."""

from math import inf, log, nan

import pytest
import torch
from torch import bfloat16, float16, float32, int8, int32, int64

from tilebook.contract import catalog
from tilebook.contract.backward import gradients_of
from tilebook.contract.dtypes import FLOATS
from tilebook.contract.operator import as_tuple
from tilebook.contract.precision import ulp
from tilebook.runtime import backend_for, call

SAMPLE_OF = dict.fromkeys(("silu", "gelu", "swiglu", "geglu"), "activation")
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


class Mode:
    def __init__(self, name):
        self.name, self.device = name, backend_for(name).prepare()[0]

    def tensor(self, values, dtype=float32):
        return torch.as_tensor(values, dtype=torch.float64).to(dtype).to(self.device)

    def __call__(self, name, *args, **kwargs):
        operator = catalog.shipped(SAMPLE_OF.get(name, name), name)
        if name == "linspace":
            kwargs["device"] = self.device
        return call.call(operator, operator.bind(*args, **kwargs), self.name).cpu()

    def gradients(self, name, *args):
        """For an incoming gradient of ones, which has strides of 0 as that of a sum has."""
        operator = catalog.shipped(SAMPLE_OF.get(name, name), name)
        backward, arguments = gradients_of(operator), operator.bind(*args)
        ones = args[0].new_ones(()).expand(args[0].shape)
        found = call.call(backward, (backward.needed(arguments), ones, *arguments), self.name)
        return [gradient.cpu() for gradient in as_tuple(found)]


@pytest.fixture(params=["emu", "sim", "cuda"])
def run(request):
    pytest.importorskip("triton" if request.param == "cuda" else "pypto")
    return Mode(request.param)


def expect(got, values, relative=1e-5):
    """fp32 agrees to `relative`, 16 bits to one ULP, and integers exactly."""
    want = torch.as_tensor(values, dtype=torch.float64 if got.is_floating_point() else int64)
    assert got.shape == want.shape
    if not got.is_floating_point():
        assert got.tolist() == want.tolist()
        return
    allowed = relative * want.abs() if got.dtype == float32 else ulp(want, got.dtype)
    got = got.double()
    assert ((got == want) | (got.isnan() & want.isnan()) | ((got - want).abs() <= allowed) & want.isfinite()).all(), got


def test_linspace_lands_on_its_end(run):
    got = run("linspace", 1, 0, 42)
    assert (got[0], got[-1]) == (1, 0)
    assert not got[-1].signbit()


def test_linspace_of_one_step_and_none(run):
    expect(run("linspace", 3, 9, 1), [3])
    expect(run("linspace", 3, inf, 1), [3])
    expect(run("linspace", 3, 9, 0), [])


@pytest.mark.parametrize(("dtype", "value"), [(float16, 0.66650390625), (bfloat16, 0.66796875)])
def test_linspace_keeps_its_step_in_fp32(run, dtype, value):
    assert run("linspace", 0, 1, 7, dtype=dtype)[4] == value


@pytest.mark.parametrize("steps", [70_001, 140_001])
def test_linspace_counts_past_what_fp16_holds(run, steps):
    got = run("linspace", 0, 1, steps, dtype=float16)
    assert got[steps // 2] == 0.5
    expect(got, torch.arange(steps) / (steps - 1))


@pytest.mark.parametrize(
    ("dtype", "end"), [(int32, 2_000_000_000), (int8, 120), (float16, 60000), (float32, 3e38)], ids=str
)
def test_linspace_wider_than_its_dtype(run, dtype, end):
    expect(run("linspace", -end, end, 5, dtype=dtype), [-end, -end // 2, 0, end // 2, end])


def test_integer_linspace(run):
    expect(run("linspace", 0, 6, 43, dtype=int64), [i // 7 for i in range(43)])
    expect(run("linspace", 2.9, 8.9, 5, dtype=int32), [2, 3, 5, 6, 8])
    expect(run("linspace", -5, 5, 5, dtype=int32), [-5, -2, 0, 2, 5])


def test_linspace_takes_tensor_ends(run):
    got = run("linspace", run.tensor(1, torch.float64).requires_grad_(), run.tensor(3, int64), 3)
    assert (got.dtype, got.requires_grad) == (float32, False)
    expect(got, [1, 2, 3])


@pytest.mark.parametrize("masked", [8198, 40_000])
def test_softmax_with_whole_pieces_masked(run, masked):
    expect(run("softmax", run.tensor([-inf] * masked + [0, log(3)])), [0] * masked + [0.25, 0.75])


@every_float
def test_softmax_of_special_rows(run, dtype):
    rows = [[-inf] * 3, [0, inf, 1], [0, nan, 1], [0, -inf, 0], [torch.finfo(dtype).min] * 3]
    expect(run("softmax", run.tensor(rows, dtype)), [[nan] * 3] * 3 + [[0.5, 0, 0.5], [1 / 3] * 3])


def test_softmax_far_from_zero(run):
    rising = [0.0900306, 0.2447285, 0.6652409]
    expect(run("softmax", run.tensor([[1000, 1001, 1002], [-200, -201, -202]])), [rising, rising[::-1]])


@pytest.mark.parametrize("width", [1, 7, 33])
def test_softmax_ignores_its_padding(run, width):
    expect(run("softmax", run.tensor([[-50] * width] * 2)), [[1 / width] * width] * 2)


@pytest.mark.parametrize(("dtype", "value"), [(float32, 1.428551e-5), (float16, 1.430511e-5), (bfloat16, 1.430511e-5)])
def test_softmax_of_a_long_row(run, dtype, value):
    expect(run("softmax", run.tensor([0] * 70_001, dtype)).float(), [value] * 70_001)


def test_softmax_follows_dim_and_strides(run):
    x, want = run.tensor([[0, 1, 2], [2, 1, 5]]), torch.tensor([[0.119203, 0.5, 0.047426], [0.880797, 0.5, 0.952574]])
    expect(run("softmax", x, 0), want)
    transposed = run("softmax", x.t(), 1)
    assert transposed.is_contiguous()
    expect(transposed, want.t())


def test_softmax_of_nothing_and_of_a_scalar(run):
    for shape in (3, 0), (0, 3):
        assert run("softmax", run.tensor(torch.empty(shape))).shape == shape
    expect(run("softmax", run.tensor(7)), 1)


@every_float
@pytest.mark.parametrize("arguments", [("silu",), ("gelu", "none"), ("gelu", "tanh")], ids="-".join)
def test_activations_at_the_extremes(run, arguments, dtype):
    top = torch.finfo(dtype).max
    x = run.tensor([inf, -inf, nan, top, -top, 50, 300], dtype)
    expect(run(arguments[0], x, *arguments[1:]), [inf, nan, nan, top, 0, 50, 300])


def test_gelu_in_the_negative_tail(run):
    x = run.tensor([-2.7, -4.5, -5.25, -6.5, -9])
    expect(run("gelu", x), [-0.00936083, -1.528953e-5, -3.992604e-7, -2.610400e-10, -1.015730e-18])
    expect(
        run("gelu", run.tensor([-2.7, -4.5, -5.25, 12, -14]), "tanh"), [-0.00888758, -5.136737e-6, -3.958464e-8, 12, 0]
    )


def test_silu_in_the_negative_tail(run):
    got = run("silu", run.tensor([-1, 0, 2, -60, -88, -90]))
    expect(got[:4], [-0.268941, 0, 1.761594, -5.253906e-25])
    assert -5.33e-37 < got[4] <= 0 and -7.38e-38 < got[5] <= 0  # below 1e-30, a result may flush to zero
    expect(run("silu", run.tensor([-12], float16)), [-7.37309e-5])


def test_silu_into_its_own_input(run):
    x = run.tensor([-1, 0, 2])
    call.launch(catalog.shipped("activation", "silu"), [x], (x,), run.name)
    expect(x.cpu(), [-0.268941, 0, 1.761594])


def test_gated_forms_activate_the_gate_alone(run):
    gate, up = run.tensor([1, -2]), run.tensor([3, 0.5])
    expect(run("swiglu", gate, up), [2.193176, -0.119203])
    expect(run("geglu", gate, up), [2.524034, -0.0227501])


def test_swiglu_rounds_once(run):
    assert run("swiglu", run.tensor([1.5], bfloat16), run.tensor([3], bfloat16)) == 3.671875
    expect(run("swiglu", run.tensor([-22], float16), run.tensor([30000], float16)), [-1.841049e-4])


def test_swiglu_over_several_blocks_and_tiles(run):
    expect(
        run("swiglu", run.tensor(torch.ones(70, 301)), run.tensor(torch.full((70, 301), 2))), [[1.462117] * 301] * 70
    )


def test_prelu_weights_follow_dim_1(run):
    expect(run("prelu", run.tensor([[[-1, -2], [-3, -4]]]), run.tensor([0.5, 2])), [[[-0.5, -1], [-6, -8]]], 0)


def test_prelu_without_a_channel_axis(run):
    expect(run("prelu", run.tensor([-2, 0, 3]), run.tensor([0.25])), [-0.5, 0, 3], 0)
    expect(run("prelu", run.tensor(-2), run.tensor([0.25])), -0.5, 0)
    expect(run("prelu", run.tensor([-2, -2, 3]), run.tensor([0.25, 4, 9])), [-0.5, -8, 3], 0)


def test_prelu_keeps_special_values(run):
    got = run("prelu", run.tensor([nan, inf, -inf, -0.0, 0]), run.tensor([0.25]))
    expect(got, [nan, inf, -inf, 0, 0])
    assert got[3:].signbit().tolist() == [True, False]


def test_prelu_with_slopes_outside_0_to_1(run):
    expect(run("prelu", run.tensor([[-2, -2], [2, 2]]), run.tensor([-0.5, 3])), [[1, -6], [2, 2]], 0)


def test_rms_norm_of_values_whose_squares_overflow(run):
    got = run("rms_norm", run.tensor([3e19, -4e19, 0, 1e19]), run.tensor([1] * 4))
    expect(got, [1.176697, -1.568929, 0, 0.392232])


def test_an_fp32_weight_beside_a_16_bit_input(run):
    got = run("rms_norm", run.tensor([1, 2, 3, 4], bfloat16), run.tensor([1] * 4))
    assert (got.dtype, got.tolist()) == (bfloat16, [0.365234375, 0.73046875, 1.09375, 1.4609375])
    # Were the weight rounded to bf16 first, this would be -3.
    assert run("prelu", run.tensor([-3], bfloat16), run.tensor([1.0035])).tolist() == [-3.015625]


def test_prelu_gradients_follow_dim_1(run):
    grad_x, grad_weight = run.gradients("prelu", run.tensor([[[-1, -2], [-3, -4]]]), run.tensor([0.5, 2]))
    expect(grad_x, [[[0.5, 0.5], [2, 2]]], 0)
    expect(grad_weight, [-3, -7], 0)


@pytest.mark.parametrize(("middle", "total"), [(0, -2), (nan, nan)])
def test_prelu_gradients_at_zero_and_at_nan(run, middle, total):
    grad_x, grad_weight = run.gradients("prelu", run.tensor([-2, middle, 3]), run.tensor([0.25]))
    expect(grad_x, [0.25, 0.25, 1], 0)
    expect(grad_weight, [total], 0)


@pytest.mark.parametrize(
    ("arguments", "slopes"),
    [
        (("silu",), [-0.01232643, -3.916192e-8]),
        (("gelu", "none"), [-3.546871e-8, 0]),
        (("gelu", "tanh"), [-7.709974e-10, 0]),
    ],
    ids=["silu", "gelu", "gelu_tanh"],
)
def test_activation_gradients_far_from_zero(run, arguments, slopes):
    (got,) = run.gradients(arguments[0], run.tensor([-6, -20, -1e20, 1e20, 0]), *arguments[1:])
    expect(got, [*slopes, 0, 1, 0.5], 2e-5)


def layer_norm(run, row, dtype=float32):
    """ffn with zero weights and the normed input as residual is LayerNorm alone."""
    zeros, ones = run.tensor(torch.zeros(len(row), len(row)), dtype), run.tensor([1] * len(row), dtype)
    x = run.tensor([row], dtype)
    return run("ffn", x, zeros, None, zeros, None, layernorm_weight=ones, residual_is="normed_input")[0]


@pytest.mark.parametrize(
    ("row", "want"),
    [
        ([10000, 10001, 10002], [-1.224736, 0, 1.224736]),
        ([4, 5, 6], [-1.224736, 0, 1.224736]),
        ([0, 3, 9], [-1.069045, -0.267261, 1.336306]),
        ([1e20, -1e20, 0], [1.224745, -1.224745, 0]),
        ([1000.1] * 33, [0] * 33),
        ([5], [0]),
    ],
    ids=["large_mean", "padding", "coarse_rsqrt", "huge", "constant", "width_1"],
)
def test_layer_norm(run, row, want):
    expect(layer_norm(run, row), want)


def test_fp32_products_keep_all_their_bits(run):
    x, ones, eye = (run.tensor(t) for t in (torch.full((16, 16), 1 + 2**-12), torch.ones(16, 16), torch.eye(16)))
    expect(run("ffn", x, ones, None, eye, None, act_mode="relu"), [[16.00390625] * 16] * 16, 1e-7)


def test_bf16_products(run):
    x, up, down = (run.tensor(values, bfloat16) for values in ([[1, 2]], [[-3, 4]], [[-1], [1]]))
    expect(run("ffn", x, up, None, down, None, act_mode="relu"), [[-5, 5]])


@pytest.mark.parametrize(("dtype", "value"), [(float32, 1406.25), (bfloat16, 1408), (float16, 1406)])
def test_gated_product_past_fp16(run, dtype, value):
    x, one, down = (run.tensor([[v]], dtype) for v in (300, 1, 2**-6))
    expect(run("ffn", x, one, None, down, None, one, act_mode="silu"), [[value]])


def test_ffn_adds_each_bias_and_the_right_residual_once(run):
    eye = run.tensor(torch.eye(2))
    layers = eye, run.tensor([1, -1]), eye, run.tensor([0.5, 0.25])
    expect(run("ffn", run.tensor([[0, 0]]), *layers), [[1.341345, 0.091345]])
    norm = {"layernorm_weight": run.tensor([1, 1]), "layernorm_bias": run.tensor([0, 0])}
    x = run.tensor([[1, 3]])
    expect(run("ffn", x, *layers, **norm, residual_is="input"), [[1.500003, 3.249998]])
    expect(run("ffn", x, *layers, **norm, residual_is="normed_input"), [[-0.499992, 1.249992]])


def test_ffn_with_no_neurons_gives_its_bias(run):
    up, down = run.tensor(torch.empty(0, 2)), run.tensor(torch.empty(2, 0))
    expect(run("ffn", run.tensor([[1, 3]]), up, None, down, run.tensor([0.5, 0.25])), [[0.5, 0.25]], 0)
