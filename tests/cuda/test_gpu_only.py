"""What the interpreter cannot show: offsets past 2^31, streams, graphs, TF32 and the cache of compiled kernels."""

import pytest
import torch
from torch import bfloat16, float16, float32

from tilebook import ops
from tilebook.runtime import call


def prefilled(gpu, name, *args, **kwargs):
    operator = gpu.operator(name)
    arguments = operator.bind(*args, **kwargs)
    (out,) = call.allocate(operator, arguments)
    call.launch(operator, [out.fill_(-7)], arguments, "cuda")
    return out


def extremes(tensor):
    return [value.item() for value in tensor.aminmax()]


@pytest.fixture
def large_gpu(gpu):
    if torch.cuda.mem_get_info(gpu.device)[0] < 24 * 2**30:
        pytest.skip("needs 24 GB of free GPU memory")
    return gpu


def test_linspace_past_2_to_32(large_gpu):
    steps = 2**32 + 7
    out = prefilled(large_gpu, "linspace", 1, 2, steps, dtype=float16, device=large_gpu.device)
    assert [out[i].item() for i in (0, steps // 4, steps // 2, -1)] == [1, 1.25, 1.5, 2]
    assert (out[1:] >= out[:-1]).all()


def test_integer_linspace_past_2_to_32(large_gpu):
    steps = 2**32 + 2**31 + 1
    out = prefilled(large_gpu, "linspace", 0, 96, steps, dtype=torch.int8, device=large_gpu.device)
    assert out[:: 2**26].tolist() == list(range(97))
    assert out[2**26 - 1 :: 2**26].tolist() == list(range(96))


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2**19 + 1, 4096), 1), ((2**16 + 1, 32768), 1), ((4096, 2**19 + 1), 0), ((2**22, 515), 1), ((1, 2**31 + 5), 1)],
)
def test_softmax_past_2_to_31(large_gpu, shape, dim):
    out = prefilled(large_gpu, "softmax", torch.zeros(shape, dtype=bfloat16, device=large_gpu.device), dim)
    assert extremes(out) == [torch.tensor(1 / shape[dim], dtype=bfloat16).item()] * 2


def test_fp16_softmax_reaches_the_row_at_2_to_31(large_gpu):
    out = prefilled(large_gpu, "softmax", torch.zeros(2**19 + 1, 4096, dtype=float16, device=large_gpu.device))
    assert extremes(out[-1]) == [1 / 4096] * 2


def test_swiglu_past_2_to_31(large_gpu):
    gate = torch.ones(2**31 + 4096, dtype=float16, device=large_gpu.device)
    assert extremes(prefilled(large_gpu, "swiglu", gate, gate * 2)) == [pytest.approx(1.461914)] * 2


def test_prelu_past_2_to_31(large_gpu):
    x = torch.full((2, 3, 2**29 + 1), -1.0, dtype=float16, device=large_gpu.device)
    out = prefilled(large_gpu, "prelu", x, x.new_tensor([1, 2, 3]))
    assert [extremes(out[:, channel]) for channel in range(3)] == [[-1, -1], [-2, -2], [-3, -3]]


@pytest.mark.parametrize("dtype", [bfloat16, float16])
def test_ffn_whose_inner_activations_pass_2_to_31(large_gpu, dtype):
    x = torch.full((2**17 + 3, 16), 1 / 16, dtype=dtype, device=large_gpu.device)
    up, gate, down = x.new_ones(2**14, 16), x.new_full((2**14, 16), 2), x.new_full((16, 2**14), 2**-14)
    assert extremes(prefilled(large_gpu, "ffn", x, up, None, down, None, gate, act_mode="relu")) == [2, 2]


@pytest.mark.parametrize("tokens", [1, 16, 512])
def test_fp32_ffn_does_not_drop_to_tf32(gpu, tokens):
    x = torch.full((tokens, 16), 1 + 2**-12, device=gpu.device)
    got = gpu.run("ffn", x, x.new_ones(16, 16), None, torch.eye(16, device=gpu.device), None, act_mode="relu")
    assert extremes(got) == [16.00390625] * 2


def test_fp32_ffn_takes_tf32_when_pytorch_is_told_to(gpu):
    x, before = torch.full((512, 512), 1 + 2**-12, device=gpu.device), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        got = gpu.run("ffn", x, torch.ones_like(x), None, torch.eye(512, device=gpu.device), None, act_mode="relu")
    finally:
        torch.set_float32_matmul_precision(before)
    assert extremes(got) == [512, 512]


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("gelu", (37, 150), float32),
        ("swiglu", (37, 150), bfloat16),
        ("prelu", (3, 5, 13, 11), float16),
        ("linspace", (1001,), float32),
        ("linspace", (1001,), torch.int32),
        ("rms_norm", (9, 781), bfloat16),
        ("softmax", (9, 781), bfloat16),
        ("softmax", (8, 131072), bfloat16),
        *(("ffn", (tokens, 256, 512), bfloat16) for tokens in (1, 16, 300)),
        ("ffn", (300, 256, 512), float16),
    ],
)
def test_a_graph_captured_on_a_side_stream_follows_its_inputs(gpu, name, shape, dtype):
    """Capture fails on any wait for the GPU, and misses any launch on another stream."""
    with gpu.device:
        named = gpu.operator(name).example(shape, dtype, **({"norm": True} if name == "ffn" else {}))
        if name == "linspace":
            named["end"] = torch.tensor(11.3)
    changing = next(value for value in named.values() if isinstance(value, torch.Tensor))
    before, graph = gpu.run(name, **named), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        captured = gpu.run(name, **named)
    changing.mul_(-2)
    graph.replay()
    assert torch.equal(captured, gpu.run(name, **named))
    assert not torch.equal(captured, before)


@pytest.mark.parametrize("tokens", [1, 16])
def test_overlapped_kernels_wait_for_their_inputs(gpu, tokens):
    with gpu.device:
        named = gpu.operator("ffn").example((tokens, 2048, 5632), bfloat16, norm=True)

    def chain(pause):
        x = named["input"]
        for _ in range(50):
            x = gpu.run("ffn", **named | {"input": x})
            pause()
        return x

    want, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    graph.replay()
    assert torch.equal(got, want)


def test_a_remembered_launch_is_not_reused_for_another_alignment_or_dtype(gpu):
    for dtype in bfloat16, float16:
        x = gpu.randn(4097, dtype=dtype)
        gpu.check("silu", x[:-1])
        gpu.check("silu", x[1:])


def test_a_remembered_output_keeps_its_layout_and_is_new_memory(gpu):
    x = gpu.randn(2, 5, 7, 3).contiguous(memory_format=torch.channels_last)
    first, second = (gpu.run("silu", x) for _ in range(2))
    assert (second.stride(), second.dtype, second.device) == (x.stride(), x.dtype, x.device)
    assert second.data_ptr() != first.data_ptr()
    assert torch.equal(second, first)


def test_a_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    gpu.check("softmax", torch.randn(9, 781, device=f"cuda:{1 - min(torch.cuda.current_device(), 1)}"))


@pytest.mark.parametrize(
    ("name", "shape", "weight", "expected"),
    [("silu", (2**31 + 5,), (), 0.5), ("softmax", (2**19 + 1, 4096), (), 0), ("prelu", (2, 3, 2**29 + 1), (3,), 2)],
)
def test_gradients_past_2_to_31(large_gpu, name, shape, weight, expected):
    x = torch.zeros(shape, dtype=float16, device=large_gpu.device)
    weights = [x.new_full(weight, 2)] if weight else []
    grad_x, *_ = large_gpu.gradients(name, x, *weights, upstream=lambda grad: grad.fill_(1))
    assert extremes(grad_x) == [expected] * 2


def test_rms_norm_past_2_to_31(large_gpu):
    x, weight = (torch.full(shape, 2.0, dtype=bfloat16, device=large_gpu.device) for shape in [(2**20, 2064), (2064,)])
    assert extremes(prefilled(large_gpu, "rms_norm", x, weight)) == [2, 2]
    grad_x, grad_weight = large_gpu.gradients("rms_norm", x, weight, upstream=lambda grad: grad.fill_(1))
    assert (extremes(grad_x), extremes(grad_weight)) == (pytest.approx([0, 0], abs=1e-5), [2**20] * 2)


def test_ffn_keeps_little_more_than_half_of_what_eager_keeps(gpu):
    operator = gpu.operator("ffn")
    with gpu.device:
        named = operator.named(operator.bind(**operator.example((256, 256, 896), bfloat16)))
    weights = {
        value.requires_grad_().data_ptr() for name, value in named.items() if "weight" in name and value is not None
    }
    named["input"].requires_grad_()

    def kept(function):
        alive = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: alive.append(t) or t, lambda t: t):
            function(**named)
        return sum({t.data_ptr(): t.nbytes for t in alive if t.data_ptr() not in weights}.values())

    assert kept(ops.ffn) == 256 * (256 + 2 * 896) * 2 <= 0.55 * kept(operator.eager)
