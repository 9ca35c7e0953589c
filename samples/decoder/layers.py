"""The parts of a layer, as plain functions. Each adds its operations to the kernel that calls it.

A weight has all the layers' rows, one layer after another, and `layer` says which to view.
"""

import pypto

from tilebook.tiles import L1_KB, cube_depths, from_fp32, on_each_row, round_up, to_fp32

from .tile_sizes import Form, Tiling, set_tiles

Index = int | pypto.SymbolicScalar


def add(x: pypto.Tensor, y: pypto.Tensor) -> pypto.Tensor:
    set_tiles(*x.shape)
    return x + y


def row_of(matrix: pypto.Tensor, row: Index) -> pypto.Tensor:
    return pypto.view(matrix, [1, matrix.shape[1]], [row, 0])


def rms_norm(x: pypto.Tensor, weights: pypto.Tensor, layer: Index, eps: float) -> pypto.Tensor:
    """Of each row, which is a token or one of its heads."""
    # EDIT: the norm.
    return x / pypto.sqrt(pypto.sum(x * x, -1, True) / x.shape[1] + eps) * on_each_row(row_of(weights, layer), x)


def product(x: pypto.Tensor, weights: pypto.Tensor, first: Index, width: int, valid: Index, tile: int) -> pypto.Tensor:
    """In fp32, with the `valid` rows of `weights` from `first` on. The batch is one tile tall, so each is read once."""
    rows, depth = x.shape
    padded, itemsize = round_up(depth, 16), pypto.bytes_of(weights.dtype)  # the cube unit reads squares of 16
    pypto.set_cube_tile_shapes([rows, rows], cube_depths(rows, tile, padded, itemsize, L1_KB), [tile, tile])
    left = pypto.view(x, [rows, padded], [0, 0], valid_shape=[rows, depth])
    right = pypto.view(weights, [round_up(width, 16), padded], [first, 0], valid_shape=[valid, depth])
    return pypto.matmul(left, right, pypto.DT_FP32, b_trans=True)


def linear(x: pypto.Tensor, weights: pypto.Tensor, layer: Index, width: int, tile: int) -> pypto.Tensor:
    y = product(x, weights, layer * width, width, width, tile)
    return pypto.view(y, [x.shape[0], width], [0, 0]) if width % 16 else y


def split_heads(qkv: pypto.Tensor, token: Index, biases: pypto.Tensor, layer: Index, form: Form) -> list[pypto.Tensor]:
    """One token's q, k and v, each with its bias and with a row for each head."""
    parts, all_heads = [], form.heads + 2 * form.kv_heads
    qkv = pypto.reshape(qkv, [qkv.shape[0] * all_heads, form.dim])  # this moves nothing, as another loop made it
    for first, heads in (0, form.heads), (form.heads, form.kv_heads), (form.heads + form.kv_heads, form.kv_heads):
        part = to_fp32(pypto.view(qkv, [heads, form.dim], [token * all_heads + first, 0]))
        if form.has_bias:
            part = part + to_fp32(pypto.view(biases, [heads, form.dim], [layer * all_heads + first, 0]))
        parts.append(part)
    return parts


def rope(x: pypto.Tensor, cos: pypto.Tensor, sin: pypto.Tensor, token: Index) -> pypto.Tensor:
    """Element i of each head turns with element i + dim / 2."""
    half = cos.shape[1]
    a, b = x[:, 0:half], x[:, half : 2 * half]
    cos, sin = on_each_row(row_of(cos, token), a), on_each_row(row_of(sin, token), a)
    return pypto.concat([a * cos - b * sin, b * cos + a * sin], -1)


def gated(
    x: pypto.Tensor, gate_weight: pypto.Tensor, up_weight: pypto.Tensor, layer: Index, inner: int, tiling: Tiling
) -> pypto.Tensor:
    """silu(gate(x)) * up(x). Each block of columns is one task for a cube core, and then one for a vector core."""
    out, block = pypto.tensor([x.shape[0], inner], x.dtype), tiling.up * tiling.up_tiles
    for column in pypto.loop(0, inner, block, name="mlp", idx_name="column", submit_before_loop=True):
        pypto.set_pass_options(cube_nbuffer_setting={-1: 2 * tiling.up_tiles})
        first, valid = layer * inner + column, pypto.min(inner - column, block)
        gate = product(x, gate_weight, first, block, valid, tiling.up)
        up = product(x, up_weight, first, block, valid, tiling.up)
        set_tiles(x.shape[0], block)
        gate = to_fp32(gate)
        activated = gate / (pypto.exp(gate * -1.0) + 1.0)  # EDIT: the activation.
        pypto.assemble(from_fp32(activated * up, out.dtype), [0, column], out)
    return out
