import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

FORMS = [("silu", {}), ("gelu", {}), ("gelu", {"approximate": "tanh"})]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("name", "options"), FORMS)
def test_every_16_bit_value(cuda, name, options, dtype):
    cuda.check(name, torch.arange(-(2**15), 2**15, device=cuda.device).short().view(dtype), **options)


@pytest.mark.parametrize(("name", "options"), FORMS)
def test_fp32_through_the_negative_tail(cuda, name, options):
    cuda.check(name, torch.linspace(-75 if name == "silu" else -14, 6, 20_001, device=cuda.device), **options)


def test_silu_keeps_a_result_whose_exponential_is_subnormal(cuda):
    got = cuda.run("silu", torch.tensor([-88.0, -90.0], device=cuda.device))
    assert got.tolist() == pytest.approx([-5.32805e-37, -7.37461e-38], rel=2e-5, abs=0)


@pytest.mark.parametrize("shape", [(37, 150), (2, 8, 512), (1, 3)])
def test_packed_halves_are_read_in_place(cuda, launches, shape):
    gate, up = cuda.randn(*shape[:-1], 2 * shape[-1], dtype=torch.bfloat16).chunk(2, -1)
    cuda.check("swiglu", gate, up)
    assert [tensor.data_ptr() for tensor in launches[0][1][1:3]] == [gate.data_ptr(), up.data_ptr()]


def test_a_broadcast_row_is_read_in_place(cuda, launches):
    up = cuda.randn(50).expand(7, 50)
    cuda.check("geglu", cuda.randn(7, 50), up)
    assert launches[0][1][2].data_ptr() == up.data_ptr()


@settings(max_examples=15)
@given(shape=st.lists(st.integers(1, 6), min_size=1, max_size=4), data=st.data())
def test_any_two_layouts(cuda, shape, data):
    def strided():
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.integers(1, 2)) for _ in shape]
        stored = cuda.randn(*(shape[axis] * steps[axis] for axis in order))
        return stored.movedim(tuple(range(len(shape))), order)[tuple(slice(None, None, step) for step in steps)]

    gate, up = strided(), strided()
    cuda.check("swiglu", gate, up)
    only = data.draw(st.sampled_from([None, ["gate"], ["up"]]))
    cuda.check_gradients("swiglu", gate, up, only=only, upstream=lambda grad: strided())


@pytest.mark.parametrize("size", [1, 15, 16, 512, 513, 527, 1039])
def test_the_leftover_past_a_multiple_of_16(cuda, size):
    cuda.check("geglu", cuda.randn(size), cuda.randn(size))
    cuda.check_gradients("geglu", cuda.randn(size), cuda.randn(size))


@pytest.mark.parametrize(("name", "options"), FORMS)
def test_slopes_keep_their_digits_in_the_tails(cuda, name, options):
    x = torch.cat([torch.linspace(-9, -2, 500), torch.linspace(0, 30, 500)]).to(cuda.device)
    wide = x.double().requires_grad_()
    operator = cuda.operator(name)
    operator.reference(**operator.named(operator.bind(wide, **options))).sum().backward()
    (got,) = cuda.gradients(name, x, upstream=torch.ones_like, **options)
    torch.testing.assert_close(got.double(), wide.grad, rtol=2e-5, atol=0)


@pytest.mark.parametrize(("name", "options"), FORMS)
def test_slopes_where_the_square_overflows(cuda, name, options):
    x = torch.tensor([-1e20, 1e20, -3e38, 3e38], device=cuda.device)
    assert cuda.gradients(name, x, upstream=torch.ones_like, **options)[0].tolist() == [0, 1, 0, 1]


def test_the_gradient_of_a_sum_has_no_strides(cuda):
    cuda.check_gradients("silu", cuda.randn(7, 50), upstream=lambda grad: grad[0, 0].expand(7, 50))
