"""Every operation as an expression on [8, 16] tiles, for comparing emu with the device code."""

import textwrap

import torch

from emu.support import ROWS, load, run

TILE = 8
_NZ = "[32, 32], DT_FP16, format=pypto.TileOpFormat.TILEOP_NZ"


def inputs(rows):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape or (rows, 16), generator=generator) * 3

    def whole(low, high, dtype, shape=(rows, 16)):
        return torch.randint(low, high, shape, generator=generator).to(dtype)

    tiled = {
        **{"x": normal(), "y": normal(), "p": normal().abs() + 0.1},
        **{"h": normal().half(), "g": normal().half(), "b": normal().bfloat16(), "c": normal().bfloat16()},
        **{"i": whole(-99, 99, torch.int32), "j": whole(1, 16, torch.int32), "k": whole(0, 2, torch.int32)},
        **{"s": whole(-99, 99, torch.int16), "t": whole(1, 6, torch.int16), "q": whole(-9, 9, torch.int8)},
        "order": normal().argsort().int(),
    }
    return tiled, {
        **{"w": normal(16, 16), "wh": normal(16, 16).half(), "wb": normal(16, 16).bfloat16()},
        **{"wq": whole(-9, 9, torch.int8, (32, 16)), "row": normal(1, 16), "line": normal(16)},
        **{"picks": torch.tensor([5, 0, 2, 7], dtype=torch.int32), "slots": torch.tensor([[9, 3], [0, 14]])},
        **{"long": normal(2, 256), "cache": normal(32, 16).half(), "nz": normal(32, 32).half()},
        **{
            "deep": whole(-9, 9, torch.half, (32, 96)),
            "scales": normal(1, 32).abs().view(torch.int32).long().view(torch.uint64),
        },
        **{"tokens": whole(0, 24, torch.int32, (1, 16)), "pages": torch.tensor([[3, 0, 2]], dtype=torch.int32)},
        **{"tall": normal(48, 24), "flat": normal(24, 16)},
    }


def build(folder, expressions, rows):
    """One kernel that writes each expression's tiles to an output of its own, and the tensors to call it with."""
    tiled, static = inputs(rows)
    results = {}

    def kernel_with(outputs, statement):
        lines = [f"{name} = pypto.view({name}_, [{TILE}, 16], [at * {TILE}, 0], valid_shape=valid)" for name in tiled]
        for number, expression in enumerate(expressions):
            lines += ["usual_settings()", f"r = {expression}", statement.format(n=number)]
        parameters = [f"{name}_: {ROWS}" for name in tiled]
        parameters += [f"{name}: pypto.Tensor({_NZ if name == 'nz' else ''})" for name in static] + outputs
        body = textwrap.indent("\n".join(lines), " " * 8)
        return load(folder, _SOURCE.format(parameters=", ".join(parameters), body=body, tile=TILE))

    # A first run, in emu alone, finds the shape and dtype that each output needs.
    finder = kernel_with(["done: pypto.Tensor()", "results"], "results[{n}] = r; done[:] = line")
    run(finder, *tiled.values(), *static.values(), torch.empty(16), results)
    tiles = -(-rows // TILE)
    outputs = [torch.full((tiles * r.static[0], *r.static[1:]), 1, dtype=r.data.dtype) for r in results.values()]
    kernel = kernel_with([f"out{n}: pypto.Tensor()" for n in results], "put(r, at, out{n})")
    return kernel, [*tiled.values(), *static.values(), *outputs]


_SOURCE = """
import pypto
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT8, DT_INT16, DT_INT32, DT_INT64, CastMode, Element
INF = float("inf")

def usual_settings():
    pypto.set_vec_tile_shapes(8, 16)
    pypto.set_cube_tile_shapes([16, 16], [32, 32], [32, 32])

def cube(tile, m=16, **options):
    pypto.set_cube_tile_shapes([m, m], [32, 32], [32, 32], **options)
    return tile

def with_option(option, function, *args):
    pypto.experimental.set_operation_options(**{{option: True}})
    result = function(*args)
    pypto.experimental.set_operation_options(**{{option: False}})
    return result

def rank(tile, n):
    pypto.set_vec_tile_shapes(*[8, 8, 8, 16][-n:])
    return tile

def wide(tile):
    pypto.set_vec_tile_shapes(16, 256)
    return tile

def slice_of_long_rows(column):
    pypto.set_vec_tile_shapes(4, 2048)
    return pypto.exp(pypto.expand_clone(column, [4, 2048]))[:, 128:256] * 2.0

def put(tile, at, out):
    pypto.assemble(rank(tile, tile.dim), [at * tile.shape[0]] + [0] * (tile.dim - 1), out)

def put_rows(tile, rows, values):
    pypto.index_put_(tile, (rows,), rank(values, 1))
    return tile

@pypto.frontend.jit
def kernel({parameters}):
    for at in pypto.loop((x_.shape[0] + {tile} - 1) // {tile}):
        valid = [(x_.shape[0] - at * {tile}).min({tile}), 16]
{body}
"""


def _calls(names, *operands):
    return [f"pypto.{name}({operand})" for name in names.split() for operand in operands]


# These also run on a last tile with fewer valid rows.
WITH_TAILS = {
    "unary": [
        *_calls("abs neg relu ceil floor trunc exp exp2 expm1 clone", "x", "h", "b"),
        # These may overwrite their operands, so each gets its own.
        *[
            f"pypto.{name}({operand} * {2.0**n})"
            for n, name in enumerate(["round", "sign", "signbit", "isfinite", "cbrt"], 1)
            for operand in "xhb"
        ],
        *_calls("log log2 log10 log1p sqrt rsqrt reciprocal", "p", "pypto.abs(h)"),
        *_calls("sin cos", "x"),
        *("pypto.round(y * 3.0, 1)", "pypto.bitwise_not(s)", "pypto.logical_not(x > y)", "pypto.sign(i)"),
        *("pypto.lrelu(x)", "pypto.lrelu(h, 0.25)", "pypto.lrelu(x, negative_slope=Element(DT_FP32, 0.3))"),
    ],
    "binary": [
        *_calls("add sub mul div maximum minimum", "x, y", "h, g", "b, c", "x, 0.3", "h, 1.5", "x, row"),
        *_calls("add sub mul maximum minimum remainder gcd ceil_div", "i, j", "i, 6"),
        *_calls("fmod remainder", "x, p", "x, 0.75"),
        *("pypto.hypot(x * 2.0, y * 2.0)", "pypto.copysign(x * 4.0, y * 4.0)"),
        *_calls("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", "s, t", "s, 3"),
        *_calls("pow", "p, y", "x, 2", "x, 3", "p, 0.5", "p, -1.25"),
        *_calls("clip", "x, -1.0, 2.0", "x, -p, p", "x, min=0.5", "i, -5, 7"),
        *("pypto.add(x, y, alpha=3)", "pypto.sub(x, 2.0, alpha=0.5)", "pypto.maximum(0.5, x)"),
        *("pypto.remainder(7.0, p)", "pypto.bitwise_left_shift(3, t)", "pypto.mul(input=x, other=y)"),
        *("pypto.expand_exp_dif(x, row)", "pypto.prelu(x, line)", "pypto.logical_and(x > y, y > p)"),
    ],
    "comparison": [
        *_calls("gt greater ge lt le eq ne", "x, y", "h, 0.5", "pypto.floor(x), 1.0", "x, Element(DT_FP32, 0.5)"),
        *_calls("where", "x > y, x, y", "x > y, x, 2.0", "x > y, -1.0, y", "x > y, 1.0, 0.0", "h > g, h, g"),
        *("pypto.topk(x, 8)[0]", "pypto.topk(x, 8, -1, False)[1]"),
    ],
    "operators": [
        *("x + y", "2.0 + x", "x - y", "2.0 - x", "x * y", "3 * x", "x / p", "3.0 / p", "x // p", "x % p", "p ** 2"),
        *("-x", "+x * 1.0", "x > y", "x >= y", "x < y", "x <= y", "x == y", "x != y", "x @ w"),
        *("x.exp()", "x.maximum(y)", "x.amax(-1, keepdim=True)", "x.softmax(-1)", "x.transpose(0, 1).transpose(1, 0)"),
        *("x[:, 0:8] + 1.0", "x[2:8, 8:] + 1.0", "x[..., -8:] + 1.0", "x[1:order]", "(x + 0.0).triu_(1)"),
    ],
    "reduction": [
        *_calls("sum amax amin prod", "x, -1, True", "x, 0, True", "x, 1", "x, dim=0"),
        *("pypto.amax(h, 1, True)", "pypto.cumsum(x, 1)", "pypto.cumsum(x, 0)"),
        *("pypto.softmax(x, 0)", "pypto.softmax(b, -1)", "x - pypto.amax(x, 1, True)", "pypto.amin(x, 0, True) - x"),
    ],
    "cast": [
        *_calls("cast", "x, DT_FP16", "x, DT_BF16", "h, DT_FP32", "b, DT_FP32", "i, DT_FP32", "i, DT_INT16"),
        *_calls("cast", "s, DT_FP16", "q, DT_FP16", "i, DT_INT64", "pypto.round(h), DT_INT8"),
        *_calls("cast", "h * 50.0, DT_INT8", "i * 1000, DT_INT16", "x * 1e4, DT_INT16"),  # these saturate
        *[f"pypto.cast(x, DT_INT32, CastMode.CAST_{mode})" for mode in ("RINT", "ROUND", "FLOOR", "CEIL", "TRUNC")],
    ],
    "layout": [
        *_calls("triu tril", "x", "x, 2", "x, at - 1"),
        *[f"pypto.gathermask(x, {pattern})" for pattern in range(1, 8)],
        *("pypto.transpose(x, 0, 1)", "pypto.unsqueeze(x, 1)", "pypto.unsqueeze(x, -1)"),
        *("pypto.fillpad(x, 'constant', -INF)", "pypto.fillpad(h)", "pypto.pad(x, [0, 8, 0, 0], 'constant', INF)"),
        *("pypto.pad(wide(x), [0, 0, 0, 2])", "pypto.reshape(x, [8, 2, 8], valid_shape=[valid[0], 2, 8])"),
        *(
            "pypto.expand_clone(row, [8, 16], valid_shape=valid)",
            "pypto.cast(pypto.view(wide(x) * 2.0, dtype=DT_INT8), DT_FP16)",
        ),
        *("pypto.view(x, [8, 8], [0, 4]) + 0.0", "pypto.view(x_, [8, 16], [at * 8, 0]) + 0.0"),
    ],
    "creation and indexing": [
        *(
            "pypto.full([8, 16], 2.5, DT_FP16, valid_shape=valid)",
            "pypto.full([8, 16], Element(DT_INT32, 3), DT_INT32)",
        ),
        *("pypto.zeros(8, 16)", "pypto.ones([8, 16], dtype=DT_INT32)", "pypto.one_hot(rank(j, 3), 16)"),
        *_calls("arange", "16", "4, 20", "0.5, 16.0", "30, -2, -2", "0.0, 4.0, 0.25"),
        *("pypto.gather(x, 1, j)", "pypto.gather(x, 0, k)", "pypto.index_select(x, 1, picks)"),
        *("pypto.index_select(w, 0, picks)", "pypto.index_select(rank(w, 3), 0, j)"),
    ],
    "matmul": [
        *_calls("matmul", "x, w, DT_FP32", "x, w, DT_FP32, b_trans=True", "x, y, DT_FP32, a_trans=True"),
        *_calls("matmul", "h, wh, DT_FP16", "h, wh, DT_FP32", "b, wb, DT_BF16", "b, wb, DT_FP32"),
        *("pypto.matmul(q, wq, DT_INT32, b_trans=True)", "pypto.matmul(x, y, DT_FP32, b_trans=True)"),
        "pypto.matmul(x, w, DT_FP32, extend_params={'bias_tensor': row})",
        "pypto.matmul(q, wq, DT_FP16, b_trans=True, extend_params={'scale': 0.3})",
        "pypto.matmul(q, wq[0:16, :], DT_FP16, extend_params={'scale_tensor': scales[:, 0:16]})",
        "pypto.matmul(pypto.matmul(g, wh, DT_FP16), wh, DT_FP32)",  # the first result stays in L1
        *_calls("matmul", "deep[:, 0:32], nz, DT_FP32", "deep[:, 32:64], nz, DT_FP16, b_trans=True"),
        "pypto.matmul(cube(deep, enable_split_k=True), deep, DT_FP32, b_trans=True)",
        "pypto.matmul(h, pypto.experimental.gather_in_l1(cache, tokens, pages, 8, 16, True, False), DT_FP32)",
        "pypto.experimental.gather_in_ub(cache, tokens, pages, 8, -2)",
    ],
}

# On a partial tile, padding would reach the results of these.
WHOLE_TILES = [
    *("pypto.sigmoid(x)", "pypto.sigmoid(h)", "pypto.rms_norm(x)", "pypto.rms_norm(h, line)", "(x + 0.0).fill_(2.0)"),
    *("pypto.concat([x, y, p], 0)", "pypto.reshape(x, [4, 32])", "pypto.reshape(x, [-1, 8])", "x[3]", "x[:, 2]"),
    *("pypto.expand_clone(row, [8, 16])", "pypto.var(x)", "pypto.var(x, [0], correction=0)", "x + line"),
    *_calls("scatter", "x, 1, order, y", "x, 1, order, 2.0", "x, 1, j, y, reduce='add'"),
    *("pypto.scatter(x, 1, order, 2.0, reduce='multiply')", "pypto.scatter_(x + 0.0, 1, order, y)"),
    *("pypto.index_add(x, 0, picks, y[0:4, :], alpha=2)", "pypto.index_add_(x + 0.0, 0, picks, y[0:4, :])"),
    *("pypto.sort32(long)", "pypto.sort32(long, 5)", "pypto.mrgsort(pypto.sort32(wide(long)), 32)"),
    *[f"with_option('force_combine_axis', pypto.{name}, x, 1, True)" for name in ("sum", "amax")],
    *("pypto.argsort(wide(long))", "pypto.argsort(wide(long), -1, True)", "pypto.cumsum(i, 1)"),
    *("pypto.var(x, 1, keepdim=True)", "pypto.concat([x, y], 1)"),
    "pypto.matmul(pypto.reshape(rank(x, 3), [2, 4, 16]), pypto.reshape(w, [1, 16, 16]), DT_FP32)",
    "pypto.matmul(q, wq, DT_FP16, b_trans=True, extend_params={'scale': 2.0, 'relu_type': pypto.ReLuType.RELU})",
]

# PyPTO 0.2.0 generates wrong code for these, and only their values show it. emu gives what the kernel says.
MISCOMPILED = [
    "pypto.round(x, 1) + x",  # these three overwrite their operands
    "pypto.copysign(y, p) + y",
    "pypto.where(pypto.isfinite(p), p, 0.0)",
    "pypto.isfinite(x * 1e5)",  # fp32 is tested as fp16
    "pypto.pad(x, [0, 0, 0, 2])",  # on a tail, unless one vector tile holds the whole result
    "put_rows(w + 0.0, picks, flat[0:4, :])",  # the other rows are lost
]
