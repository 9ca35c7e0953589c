"""The feed-forward block: LayerNorm, up and gate projections, activation, down projection and residual.

`up` is the projection that is activated. Llama calls that one gate_proj.
"""

from dataclasses import dataclass

import pypto
import torch

import tilebook
from tilebook.tiles import (
    Space,
    UnsupportedError,
    ceil_div,
    chip,
    from_fp32,
    gelu,
    round_up,
    split_rows,
    to_fp32,
    tunable,
)


@dataclass(frozen=True)
class Form:
    """Which parts of the block there are. Each form is compiled on its own, so absent parts cost nothing."""

    given: tuple[str, ...]  # the optional tensors that the caller passed
    activation: str
    residual: str
    eps: float
    alpha: float
    beta: float


@dataclass(frozen=True)
class Tiling:
    rows: int  # tokens in one loop iteration, and in one cube tile
    up_columns: int  # of the cube tile, in the up and gate projections
    down_columns: int
    token_kb: int  # of tokens in each load into L1
    weight_kb: int
    up_merge: int  # cube tiles in one task
    down_merge: int
    reuse: int  # cube tiles that share one load of the tokens
    vector_rows: int
    vector_merge: int


# EDIT: the formula.
@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def ffn_kernel(
    x: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    up: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    down: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    gate: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    up_bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    down_bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    gate_bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    norm_weight: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    norm_bias: pypto.Tensor([pypto.STATIC, pypto.STATIC]),
    out: pypto.Tensor([pypto.DYNAMIC, pypto.STATIC]),
    form: Form,
    tiling: Tiling,
):
    tokens, hidden = x.shape
    pypto.set_pass_options(
        # The keys count the kinds of cube task in order, and up and gate are the first. -1 is the default.
        cube_nbuffer_setting={0: tiling.up_merge, -1: tiling.down_merge},
        cube_l1_reuse_setting={-1: tiling.reuse},
        vec_nbuffer_setting={-2: 1, -1: tiling.vector_merge},
    )
    for row in pypto.loop(0, tokens, tiling.rows):
        valid = [pypto.min(tokens - row, tiling.rows), hidden]
        block = pypto.view(x, [tiling.rows, hidden], [row, 0], valid_shape=valid)
        set_row_tiles(hidden, tiling)
        normed = block
        if "norm_weight" in form.given:
            normed = normalise(to_fp32(block), form.eps) * on_each_row(norm_weight, block)
        if "norm_bias" in form.given:
            normed = normed + on_each_row(norm_bias, block)
        operand = normed
        if "norm_weight" in form.given or hidden % 16 != 0:  # the cube unit reads a view only if it is aligned
            operand = from_fp32(to_fp32(normed), x.dtype)

        h = project(operand, up, up_bias if "up_bias" in form.given else None, tiling.up_columns, tiling)
        h = ACTIVATIONS[form.activation](to_fp32(h))  # a product with several readers would be a kind of its own
        if "gate" in form.given:
            h = h * project(operand, gate, gate_bias if "gate_bias" in form.given else None, tiling.up_columns, tiling)
        scale = None
        if x.dtype == pypto.DT_FP16:  # h may be past 65504 where the result is not, so such rows are scaled down
            set_row_tiles(h.shape[1], tiling)
            scale = pypto.maximum(pypto.amax(pypto.abs(h), -1, True) * 2.0**-15, 1.0)
            h = h / scale

        y = project(from_fp32(h, x.dtype), down, None, tiling.down_columns, tiling)
        if scale is not None:
            y = y * scale
        if "down_bias" in form.given:
            y = y + on_each_row(down_bias, y)
        if form.residual != "none":
            y = y * form.alpha + to_fp32(block if form.residual == "input" else normed) * form.beta
        pypto.assemble(from_fp32(y, out.dtype), [row, 0], out)


ACTIVATIONS = {
    "relu": lambda h: pypto.maximum(h, 0.0),
    "gelu": gelu,
    # h * sigmoid(2u), with u = sqrt(2 / pi) * (h + 0.044715 h^3). GPT-2 and Gemma use this form.
    "gelu_tanh": lambda h: h / (pypto.exp((h * h * -0.0713548163 - 1.59576912) * h) + 1.0),
    "silu": lambda h: h / (pypto.exp(h * -1.0) + 1.0),
}


def normalise(x: pypto.Tensor, eps: float) -> pypto.Tensor:
    width = float(x.shape[1])
    centred = x - pypto.sum(x, -1, True) / width
    centred = centred - pypto.sum(centred, -1, True) / width  # takes out the rounding error of a large mean
    size = pypto.maximum(pypto.amax(pypto.abs(centred), -1, True), 1.0)  # so that no square overflows
    centred = centred / size
    variance = pypto.sum(centred * centred, -1, True) / width + (size * 0.0 + eps) / size / size
    return centred / pypto.sqrt(variance)  # the chip's rsqrt is too coarse


def project(
    a: pypto.Tensor, weight: pypto.Tensor, bias: pypto.Tensor | None, columns: int, tiling: Tiling
) -> pypto.Tensor:
    """a @ weight.T + bias, summed in fp32 on the cube unit. Later vector tiles line up with the cube's."""
    depth, item = round_up(a.shape[1], 16), pypto.bytes_of(a.dtype)
    l0_depth = min(depth, deepest(chip.L0_OPERAND_BYTES, max(tiling.rows, columns) * item, 16))
    weight_depth = min(round_up(depth, l0_depth), deepest(tiling.weight_kb * chip.KB, columns * item, l0_depth))
    token_depth = min(round_up(depth, weight_depth), deepest(tiling.token_kb * chip.KB, tiling.rows * item, l0_depth))
    pypto.set_cube_tile_shapes([tiling.rows] * 2, [l0_depth, token_depth, weight_depth], [columns] * 2)
    pypto.set_vec_tile_shapes(tiling.vector_rows, columns)
    product = pypto.matmul(a, weight, pypto.DT_FP32, b_trans=True)
    return product if bias is None else product + on_each_row(bias, product)


def on_each_row(vector: pypto.Tensor, like: pypto.Tensor) -> pypto.Tensor:
    """A [1, n] operand in fp32, spread before it is cast: a cast that tiles share would split their task in two."""
    if vector.dtype == pypto.DT_FP32:
        return vector
    return to_fp32(pypto.expand_clone(vector, list(like.shape), valid_shape=like.valid_shape))


def deepest(budget: int, bytes_each: int, least: int) -> int:
    """The largest `least` times a power of two that fits in `budget`."""
    return least << max((budget // (bytes_each * least)).bit_length() - 1, 0)


def set_row_tiles(width: int, tiling: Tiling) -> None:
    columns = min(round_up(width, 16), VECTOR_ELEMENTS)
    pypto.set_vec_tile_shapes(min(VECTOR_ELEMENTS // columns, tiling.rows), columns)


VECTOR_ELEMENTS = 8192  # five fp32 tiles of this size fit the buffer


@tunable
def choose_tiling(tokens: int, hidden: int, inner: int, projections: int, dtype: torch.dtype) -> Space[Tiling]:
    rows = min(128, max(16, 1 << (tokens - 1).bit_length()))
    blocks = min(1 << (ceil_div(tokens, rows) - 1).bit_length(), 8)

    def columns(width: int, copies: int) -> int:
        """The widest tile that still gives each cube core as much work as the others."""
        waves = ceil_div(width * copies * blocks, 256 * chip.CUBE_CORES)
        return min(256, round_up(ceil_div(width, max(waves * chip.CUBE_CORES // (copies * blocks), 1)), 16))

    def fits(t: Tiling) -> bool:
        widest = max(t.up_columns, t.down_columns)
        return (
            t.rows * widest * 4 <= chip.L0_RESULT_BYTES
            and (t.token_kb + t.weight_kb) * chip.KB <= chip.L1_BYTES
            and t.vector_rows * widest <= VECTOR_ELEMENTS
            and t.vector_rows <= t.rows
            and t.rows % 16 == t.up_columns % 16 == t.down_columns % 16 == 0
        )

    up_columns = columns(inner, projections)
    # A task costs half as much again as a lone tile's loads, so tiles are merged; past five the cores end unevenly.
    up_merge = min(ceil_div(ceil_div(inner, up_columns) * projections * blocks, chip.CUBE_CORES), 5)
    rule = Tiling(rows, up_columns, columns(hidden, 1), 256, 256, up_merge, 1, 1, min(rows, 32), max(rows // 32, 1))
    widths = (32, 48, 64, 96, 128, 176, 208, 240, 256)
    vary = {
        "up_merge": (1, 2, 3, 4, 5, 6, 8),
        "down_merge": (1, 2, 3),
        "reuse": (1, 2, 4),
        "vector_merge": (1, 2, 4, 8, 16),
        "up_columns": widths,
        "down_columns": widths,
        "token_kb": (64, 128, 256),
        "weight_kb": (128, 256, 384),
        "rows": (16, 32, 64, 96, 128),
        "vector_rows": (8, 16, 32),
    }
    return Space(rule, vary=vary, fits=fits)


def launch(
    out: torch.Tensor,
    x: torch.Tensor,
    up: torch.Tensor,
    up_bias: torch.Tensor | None,
    down: torch.Tensor,
    down_bias: torch.Tensor | None,
    gate: torch.Tensor | None,
    gate_bias: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    norm_bias: torch.Tensor | None,
    act_mode: str,
    residual_is: str,
    eps: float,
    alpha: float,
    beta: float,
) -> None:
    inner, hidden = up.shape
    if max(inner, hidden) > chip.MATMUL_LAST_AXIS or up.numel() > chip.MAX_ELEMENTS:
        raise UnsupportedError(
            f"ffn: the cube unit takes sizes up to {chip.MATMUL_LAST_AXIS:,} and weights up to {chip.MAX_ELEMENTS:,} "
            f"elements, got {inner:,} x {hidden:,}. Split the layer."
        )
    if inner == 0:  # kernels take no empty tensors; one neuron of zeros gives the same result
        inner, up, down, gate, up_bias, gate_bias = 1, x.new_zeros(1, hidden), x.new_zeros(hidden, 1), None, None, None
    optional = {
        "gate": gate,
        "up_bias": up_bias,
        "down_bias": down_bias,
        "gate_bias": gate_bias,
        "norm_weight": norm_weight,
        "norm_bias": norm_bias,
    }
    given = tuple(name for name, tensor in optional.items() if tensor is not None)
    form = Form(given, act_mode, residual_is, float(eps), float(alpha), float(beta))
    # A kernel's tensors cannot be None, so the absent ones get a stand-in that is never read.
    absent = x.new_empty(1, 16)
    weights = [absent if t is None else torch.atleast_2d(t).contiguous() for t in (up, down, *optional.values())]
    for x_rows, out_rows in split_rows(x.contiguous().view(-1, hidden), out.view(-1, hidden)):
        tiling = choose_tiling(len(x_rows), hidden, inner, 1 if gate is None else 2, x.dtype)
        ffn_kernel(x_rows, *weights, out_rows, form, tiling)


if __name__ == "__main__":
    tilebook.main(__file__)
