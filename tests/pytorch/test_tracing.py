"""The ops under opcheck, torch.compile, export, the other tracers, and on meta tensors."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

from pytorch.support import EXAMPLES, assert_near, each_example
from tilebook import ops


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


def our_ops(graph):
    return [str(node.target) for node in graph.graph.nodes if "tilebook" in str(node.target)]


@each_example
def test_opcheck(example, device):
    op = getattr(torch.ops.tilebook, example.function.__name__).default
    arguments = (*example.tensors(device, requires_grad=True), *example.options)
    assert set(torch.library.opcheck(op, arguments, example.keywords).values()) == {"SUCCESS"}


@pytest.mark.parametrize("overload", ["default", "Scalar_Tensor", "Tensor_Scalar", "Tensor_Tensor"])
def test_opcheck_linspace(overload, device):
    start = torch.tensor(-1.0, device=device) if overload.startswith("Tensor") else -1.0
    end = torch.tensor(4, device=device) if overload.endswith("Tensor") else 4
    op = getattr(torch.ops.tilebook.linspace, overload)
    assert set(torch.library.opcheck(op, (start, end, 9), {"device": device}).values()) == {"SUCCESS"}


@each_example
def test_one_compiled_graph_serves_every_size(example, device):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(example.ours, fullgraph=True, dynamic=True, backend=backend)
    for rows in (5, 9, 40):
        tensors = example.tensors(device, rows=rows, requires_grad=True)
        with ops.track() as calls:
            got = compiled(*tensors)
        assert [call.operator for call in calls] == [example.function.__name__]
        wanted, grad = example.pytorch(*tensors), torch.randn_like(got)
        assert_near(got, wanted)
        for pair in zip(*(torch.autograd.grad(y, tensors, grad) for y in (got, wanted)), strict=True):
            assert_near(*pair)
        if rows == 5:
            first_count = backend.frame_count
    assert backend.frame_count == first_count


def test_compiled_linspace_has_dynamic_steps(device):
    def ramps(x):
        return ops.linspace(0, 1.5, x.shape[0], device=x.device), ops.linspace(x[0], 2, 2 * x.shape[0], device=device)

    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ramps, fullgraph=True, dynamic=True, backend=backend)
    for size in (5, 9, 40):
        x = torch.randn(size, device=device)
        first, second = compiled(x)
        assert_near(first, torch.linspace(0, 1.5, size, device=device))
        assert_near(second, torch.linspace(x[0].item(), 2, 2 * size, device=device))
    assert backend.frame_count == 1


def test_inductor_keeps_the_ops_and_their_strides(device):
    def chain(x, weight):
        y = ops.prelu(ops.gelu(x, approximate="tanh"), weight)
        return y, ops.softmax(ops.swiglu(y, x), 1), ops.linspace(0, 1, x.shape[0], device=x.device)

    compiled = torch.compile(chain, fullgraph=True, dynamic=True)
    for rows in (2, 6):
        x = torch.randn(rows, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
        weight = torch.randn(3, device=device)
        for got, wanted in zip(compiled(x, weight), chain(x, weight), strict=True):
            assert got.stride() == wanted.stride()
            assert torch.equal(got, wanted)


def test_operators_compiled_directly_do_not_share_a_recompile_limit():
    x = torch.empty(4, device="meta")
    with torch._dynamo.config.patch(cache_size_limit=1):
        for function in (ops.silu, ops.gelu, ops.softmax):
            assert torch.compile(function, fullgraph=True, backend="eager")(x).shape == x.shape


@each_example
def test_meta_tensors(example):
    tensors = example.tensors("meta", torch.bfloat16, requires_grad=True)
    got = example.ours(*tensors)
    assert (got.is_meta, got.shape, got.dtype) == (True, tensors[0].shape, torch.bfloat16)
    grads = torch.autograd.grad(got.sum(), tensors)
    assert [grad.shape for grad in grads] == [tensor.shape for tensor in tensors]
    assert example.ours(*(tensor.detach() for tensor in tensors)).is_meta


@each_example
def test_export_puts_no_condition_on_the_rows(example):
    class Model(torch.nn.Module):
        def forward(self, tensors):
            return example.ours(*tensors)

    rows = torch.export.Dim("rows")  # export refuses a program that narrows its range
    dynamic = [{0: rows} if shape[0] is None else None for shape in example.shapes]
    program = torch.export.export(Model(), (example.tensors("cpu"),), dynamic_shapes=(dynamic,))
    assert our_ops(program) == [f"tilebook.{example.function.__name__}.default"]


@pytest.mark.filterwarnings("ignore:.*jit.*deprecated")
def test_other_tracers_see_the_op(device):
    def function(x):
        return ops.softmax(x, 0)

    x, other = torch.randn(2, 3, 4, device=device)
    for traced in make_fx(function)(x), torch.fx.symbolic_trace(function), torch.jit.trace(function, x):
        assert "tilebook" in str(traced.graph)
        assert_near(traced(other), other.softmax(0))


def test_vmap(device):
    example = EXAMPLES["swiglu"]
    tensors = example.tensors(device, rows=2)
    assert_near(torch.vmap(example.ours)(*tensors), example.pytorch(*tensors))
