"""What PyPTO's front end lets a kernel say, beyond single operations."""

import dataclasses

import pypto
import pytest
import torch
from pypto import exp as imported_exp

from emu.support import assert_same, run, run_both
from tilebook.errors import UnsupportedError

X = torch.randn(13, 8, generator=torch.Generator().manual_seed(0))
N = pypto.frontend.dynamic("N")
BY_NAME = {"abs": pypto.abs}


def rows(dtype=None):
    return pypto.Tensor([pypto.DYNAMIC, pypto.STATIC], dtype)


@dataclasses.dataclass(frozen=True)
class Config:
    name: str = "abs"
    scale: float = 0.5


@pypto.frontend.function
def store_doubled(value: pypto.Tensor(), target: pypto.Tensor(), at: int):
    pypto.assemble(value * 2.0, [at, 0], target)


@pypto.frontend.function
def store_through_another(part: pypto.Tensor(), result: pypto.Tensor(), start: int):
    store_doubled(part + 1.0, result, start)


def each_row_but_the_third(source, target):
    for row in pypto.loop(source.shape[0]):
        if pypto.cond(row != 2):
            target[row : row + 1, :] = source[row : row + 1, :] + 1.0
        else:
            target[row : row + 1, :] = pypto.zeros(1, 8)


@pypto.frontend.jit
def helpers(x: rows(), out: rows()):
    pypto.set_vec_tile_shapes(4, 8)
    each_row_but_the_third(x, out)


@pypto.frontend.jit
def nested_functions(x: rows(), out: rows()):
    pypto.set_vec_tile_shapes(4, 8)
    for i in pypto.loop(0, x.shape[0], 4):
        store_through_another(pypto.view(x, [4, 8], [i, 0]), out, i)


@pypto.frontend.jit
def unrolled(x: rows(), out: rows()):
    pypto.set_vec_tile_shapes(4, 8)
    for i, count in pypto.loop_unroll(x.shape[0], unroll_list=[4, 8]):
        if pypto.is_loop_begin(i):
            out[i:, :] = x[i : i + count, :] * count
        else:
            out[i:, :] = x[i : i + count, :] + count


@pypto.frontend.jit
def named_axis(x: pypto.Tensor((N, 8), pypto.DT_FP32), out: pypto.Tensor((N, 8), pypto.DT_FP32)):
    pypto.set_vec_tile_shapes(4, 8)
    for i in pypto.loop(pypto.ceildiv(N, 4)):
        end = pypto.min(N, (i + 1) * 4)
        pypto.assemble([(pypto.view(x, [4, 8], [i * 4, 0], valid_shape=[end - i * 4, 8]) + 1.0, [i * 4, 0])], out)


@pypto.frontend.jit
def options_and_references(x: pypto.Tensor[[13, 8], pypto.DT_FP32], out: pypto.Tensor(), config=Config()):
    pypto.set_vec_tile_shapes(4, 8)
    out.move(imported_exp(BY_NAME[config.name](x)) * config.scale)


@pypto.frontend.jit
def scalars_from_data(x: rows(), out: rows()):
    pypto.set_vec_tile_shapes(4, 8)
    starts = pypto.cast(pypto.abs(x[0:13, :]) * 3.0, pypto.DT_INT32, pypto.CastMode.CAST_FLOOR)
    for i in pypto.loop(x.shape[0]):
        start = (starts[i, 0] // 2 + 1).min(12)  # a core reads this as unsigned, so no step may be negative
        back = ((i - 3) // 2 + 1 + -i % 2 * 0).max(0)  # the quotient is rounded toward zero
        out[i : i + 1, :] = pypto.view(x, [1, 8], [start, 0], valid_shape=[1, 8]) + x[back : back + 1, :]


@pypto.frontend.jit
def temporary_between_loops(x: rows(), out: rows()):
    pypto.set_vec_tile_shapes(4, 8)
    temp = pypto.tensor([16, 8], x.dtype, "temp")
    for i in pypto.loop(4):
        pypto.assemble(pypto.view(x, [4, 8], [i * 4, 0]) * 3.0, [i * 4, 0], temp)
    for j in pypto.loop(13):
        out[j : j + 1, :] = temp[12 - j : 13 - j, :] + 0.0


@pypto.frontend.jit
def input_reshaped_in_place(x: rows(), out: rows()):
    pypto.set_vec_tile_shapes(1, 8)
    halves = pypto.reshape(x, [x.shape[0] * 2, 4], inplace=True)
    for i in pypto.loop(x.shape[0]):
        out[i : i + 1, :] = pypto.concat([halves[2 * i + 1 : 2 * i + 2, :], halves[2 * i : 2 * i + 1, :]], 1)


@pypto.frontend.jit
def tile_settings(x: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(4, 8)
    pypto.set_cube_tile_shapes([16, 32], [16, 64], [32, 32], True)
    pypto.set_pass_options(sg_set_scope=3)
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(2, 16)
        assert pypto.get_vec_tile_shapes() == [2, 16]
    assert pypto.get_vec_tile_shapes() == [4, 8]
    assert pypto.get_cube_tile_shapes() == ([16, 32], [16, 64, 64], [32, 32], True)
    assert pypto.get_pass_options()["sg_set_scope"] == 3
    out[:] = x + 1.0


@pypto.options(vec_tile_shapes=[1, 8])
def with_options_of_its_own(x):
    return x * float(pypto.get_vec_tile_shapes()[0])


@pypto.frontend.jit
def scoped_options(x: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(4, 8)
    out[:] = with_options_of_its_own(x) + float(pypto.get_vec_tile_shapes()[0])


SCALE = 2.0


@pypto.frontend.jit
def outer_name_rebound(x: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(4, 8)
    SCALE = SCALE + 1.0  # noqa: F823  PyPTO's parser reads the global, unlike Python
    out[:] = x * SCALE


def made_in_a_loop():
    kernels = []
    for scale in (2.0, 3.0):

        @pypto.frontend.jit()
        def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
            pypto.set_vec_tile_shapes(4, 8)
            out[:] = x * scale  # noqa: B023  PyPTO binds it at decoration, unlike Python

        kernels.append(kernel)
    return kernels[0]


KERNELS = [
    *(helpers, nested_functions, unrolled, named_axis, options_and_references, scalars_from_data),
    *(temporary_between_loops, input_reshaped_in_place, tile_settings, scoped_options, made_in_a_loop()),
    outer_name_rebound,
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_runs_silently_with_the_device_codes_values(kernel):
    assert run(kernel, X, torch.empty_like(X)) == []
    (_, ours), (_, theirs) = run_both(kernel, [X, torch.full_like(X, torch.nan)])
    assert theirs.isfinite().all()
    assert_same(ours, theirs, kernel.__name__)


@pypto.frontend.jit()
def apply(x: pypto.Tensor(), out: pypto.Tensor(), formula):
    out[:] = formula.__call__(x)  # PyPTO's parser refuses a lambda that is called by its name


def applied(formula, x, dtype=None, shape=None):
    out = torch.empty(shape or x.shape, dtype=dtype or x.dtype)
    run(apply, x, out, formula)
    return out


def test_a_tile_keeps_its_values_when_its_source_is_written():
    @pypto.frontend.jit
    def swap_halves(x: pypto.Tensor()):
        top, bottom = x[0:2, :] + 0.0, x[2:4, :] + 0.0
        for _ in pypto.loop(1, submit_before_loop=True):
            x[0:2, :] = bottom
        middle = x[1:3, :] + 0.0
        for _ in pypto.loop(1, submit_before_loop=True):
            x[2:4, :] = top
            x[4:6, :] = middle

    x = X[:6].clone()
    assert run(swap_halves, x) == []
    assert torch.equal(x, X[[2, 3, 0, 1, 3, 2]])


def test_a_counter_that_is_only_printed_is_harmless(capsys):
    @pypto.frontend.jit
    def counting(x: rows(), out: rows()):
        count = 0
        for i in pypto.loop(13):
            count += 1
            out[i : i + 1, :] = x[i : i + 1, :]
        for _ in pypto.loop(2):
            count = count + 1
        print(count)

    assert run(counting, X, torch.empty_like(X)) == []
    assert capsys.readouterr().out == "15\n"


def test_a_cache_is_updated_in_place():
    @pypto.frontend.jit
    def update(new: rows(), slots: rows(), cache: pypto.Tensor()):
        for i in pypto.loop(new.shape[0]):
            cache.move(pypto.scatter_update(cache, -2, slots[i : i + 1, :], new[i : i + 1, :]))

    cache, slots = torch.zeros(20, 8), torch.arange(19, 6, -1)[:, None]
    assert run(update, X, slots, cache) == []
    assert torch.equal(cache, torch.cat([torch.zeros(7, 8), X.flip(0)]))


# From here on, the values are those that PyPTO's documents give.


def test_a_scalar_is_rounded_to_the_tensors_dtype():
    x = torch.full((1, 8), 3.0, dtype=torch.float16)
    assert applied(lambda t: t * 0.1, x)[0, 0] == 0.2998046875  # 0.300048828125 if 0.1 were kept in fp32


def test_each_fp16_operation_is_rounded():
    x = torch.ones(1, 8, dtype=torch.float16)
    assert applied(lambda t: t + 2048.0 - 2048.0, x).eq(0).all()


def test_symbolic_scalars_are_stored_and_broadcast():
    @pypto.frontend.jit
    def count(x: rows(), out: rows()):
        for i in pypto.loop(2):
            out[i, 0] = x.shape[0] + i
            out[i : i + 1, 1:] = pypto.full([1, 2], -i - 1, pypto.DT_INT32)

    out = torch.empty(2, 3, dtype=torch.int32)
    assert run(count, X, out) == []
    assert out.tolist() == [[13, -1, -1], [14, -2, -2]]


@pytest.mark.parametrize(
    ("mode", "whole", "steps"),
    [
        ("NONE", [2, -2, 1, 0], [0, 0, 2, 0]),
        ("RINT", [2, -2, 2, 0], [0, 0, 2, 0]),
        ("ROUND", [3, -3, 2, 0], [1, 1, 2, 0]),
        ("FLOOR", [2, -3, 1, 0], [0, 1, 1, 0]),
        ("CEIL", [3, -2, 2, 1], [1, 0, 2, 1]),
        ("TRUNC", [2, -2, 1, 0], [0, 0, 1, 0]),
        ("ODD", None, [1, 1, 1, 1]),
    ],
)
def test_cast_modes(mode, whole, steps):
    mode = getattr(pypto.CastMode, f"CAST_{mode}")
    if whole:
        x = torch.tensor([[2.5, -2.5, 1.75, 0.25]])
        assert applied(lambda t: pypto.cast(t, pypto.DT_INT32, mode), x, torch.int32).tolist() == [whole]
    # Above 1, fp16 goes in steps of 2^-10.
    signs = torch.tensor([[1, -1, 1, 1]])
    x = signs * (1 + torch.tensor([[0.5, 0.5, 1.75, 0.25]]) / 1024)
    narrowed = applied(lambda t: pypto.cast(t, pypto.DT_FP16, mode), x, torch.float16)
    assert torch.equal(narrowed.float(), signs * (1 + torch.tensor([steps]) / 1024))


def test_cast_saturates():
    x = torch.tensor([[300.0, -300.0, 50.0]], dtype=torch.float16)
    on = pypto.SaturationMode.ON
    assert applied(lambda t: pypto.cast(t, pypto.DT_INT8, satmode=on), x, torch.int8).tolist() == [[127, -128, 50]]
    assert applied(lambda t: pypto.cast(t, pypto.DT_INT8), x, torch.int8).tolist() == [[127, -128, 50]]
    wide = torch.tensor([[3e9, -torch.inf, torch.nan]])
    assert applied(lambda t: pypto.cast(t, pypto.DT_INT32), wide, torch.int32).tolist() == [[2**31 - 1, -(2**31), 0]]


def test_mrgsort_merges_what_sort32_began():
    x = X.reshape(1, -1)[:, :96].contiguous()
    pairs = applied(lambda t: pypto.mrgsort(pypto.sort32(t), 32), x, shape=(1, 192))
    values, indices = x.sort(descending=True)
    assert torch.equal(pairs[:, ::2], values) and torch.equal(pairs.view(torch.int32)[:, 1::2], indices.int())


def test_matmul_applies_relu_without_a_scale():
    relu = {"relu_type": pypto.ReLuType.RELU}
    got = applied(lambda t: pypto.matmul(t, t, pypto.DT_FP32, b_trans=True, extend_params=relu), X, shape=(13, 13))
    assert torch.equal(got, (X @ X.T).relu())


def test_matmul_scales_each_column():
    @pypto.frontend.jit
    def dequantise(a: pypto.Tensor(), scales: pypto.Tensor(), out: pypto.Tensor()):
        out[:] = pypto.matmul(a, a, pypto.DT_FP16, extend_params={"scale_tensor": scales})

    a, scales = torch.tensor([[1, 2], [3, -4]], dtype=torch.int8), torch.tensor([[0.5, 4.0]])
    out = torch.empty(2, 2, dtype=torch.float16)
    run(dequantise, a, scales.view(torch.int32).long(), out)
    assert out.tolist() == [[3.5, -24], [-4.5, 88]]


def test_another_pad_value_becomes_the_dtypes_limit():
    got = applied(lambda t: pypto.pad(t, [0, 1, 0, 0], "constant", -3.0), X, shape=(13, 9))
    assert got[:, 8].eq(torch.finfo().min).all()


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("pypto.conv", lambda t: pypto.conv(t, t, pypto.DT_FP32, [1], [0], [1])),
        ("pypto.scaled_mm", lambda t: pypto.scaled_mm(t, t, pypto.DT_FP32, t, t)),
        ("pypto.experimental.shmem_load", lambda t: pypto.experimental.shmem_load(t, 0)),
        ("pypto.distributed.my_symbolic_pe", lambda t: pypto.distributed.my_symbolic_pe("group")),
        ("DT_HF8", lambda t: pypto.cast(t, pypto.DT_HF8)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_left_out_is_refused_by_name(name, formula):
    with pytest.raises(UnsupportedError, match=rf"test_language.py:{formula.__code__.co_firstlineno}: .*{name}"):
        applied(formula, X)


def test_bf16_stays_fp32_from_one_vector_operation_to_the_next():
    def formula(t):
        narrow = pypto.cast(t, pypto.DT_BF16)
        return pypto.cast((narrow * 1.702 + 256.0) - 256.0, pypto.DT_FP32)

    assert torch.equal(applied(formula, X), (X.bfloat16().float() * 1.702 + 256 - 256).bfloat16().float())


def test_transposed_batchmatmul_keeps_the_batch_in_the_middle():
    def formula(t):
        a, b = pypto.reshape(t[0:12, :], [6, 2, 8]), pypto.reshape(t[0:8, :], [2, 8, 4])
        return pypto.reshape(pypto.experimental.transposed_batchmatmul(a, b, pypto.DT_FP32), [6, 8])

    wanted = torch.einsum("mbk,bkn->mbn", X[:12].view(6, 2, 8), X[:8].view(2, 8, 4))
    torch.testing.assert_close(applied(formula, X, shape=(6, 8)), wanted.reshape(6, 8))
