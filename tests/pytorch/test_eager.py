"""Plain calls: values, layouts, errors, threads, and the cache of signatures."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch.support import EXAMPLES, assert_near, each_example
from tilebook import ops
from tilebook.errors import ArgumentError, ArgumentTypeError, DimensionError, DtypeError
from tilebook.pytorch.binding import binder
from tilebook.runtime import call


@each_example
def test_values_match_pytorch_and_inputs_are_unchanged(example, device):
    tensors = example.tensors(device)
    originals = [tensor.clone() for tensor in tensors]
    for _ in range(2):  # the second call allocates from the cache
        assert_near(example.ours(*tensors), example.pytorch(*originals))
    assert all(map(torch.equal, tensors, originals))


@pytest.mark.parametrize("ends", [(1, 3.0), (torch.tensor(1.0, dtype=torch.float64), torch.tensor(3))], ids=str)
def test_linspace_takes_numbers_or_tensors(ends, device):
    wanted = torch.tensor([1.0, 2.0, 3.0], device=device)
    assert_near(ops.linspace(*ends, 3, device=device), wanted, 0)
    assert_near(torch.ops.tilebook.linspace(*ends, 3, device=device), wanted, 0)


@pytest.mark.parametrize("name", ["silu", "gelu", "swiglu", "softmax", "prelu"])
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0)], ids=["channels_last", "reversed"])
def test_memory_format_is_pytorchs(name, order, device):
    example = EXAMPLES[name]
    x = torch.empty_permuted((2, 3, 4, 5), order, device=device).normal_()
    tensors = [x if len(shape) > 1 else torch.randn(shape, device=device) for shape in example.shapes]
    wanted = example.pytorch(*tensors)
    for _ in range(2):
        got = example.ours(*tensors)
        assert got.stride() == wanted.stride()
        assert_near(got, wanted)


def test_a_negative_view_is_read_with_its_sign(device):
    x = torch.randn(6, dtype=torch.complex64, device=device).conj().imag
    assert x.is_neg()
    assert_near(ops.silu(x), F.silu(x))


def test_autocast_does_not_reach_into_a_kernel(device):
    example = EXAMPLES["ffn"]
    tensors = example.tensors(device)
    with torch.autocast(device.type, torch.bfloat16):
        got = example.ours(*tensors)
    assert_near(got, example.pytorch(*tensors))


X = torch.ones(2, 3)
BAD_CALLS = [
    (lambda x: ops.softmax(x, 2), DimensionError, r"dim: expected -2 to 1 .* got 2"),
    (lambda x: ops.softmax(x, 1.0), ArgumentTypeError, r"dim: expected an int, got float"),
    (lambda x: ops.silu(x.long()), DtypeError, r"x: expected a dtype among .* got torch.int64"),
    (lambda x: ops.silu(x.tolist()), ArgumentTypeError, r"x: expected a torch.Tensor, got list"),
    (lambda x: ops.silu(x.to_sparse()), ArgumentError, r"x: expected a dense tensor"),
    (lambda x: ops.gelu(x, "erf"), ArgumentError, r"approximate: expected one of 'none', 'tanh', got 'erf'"),
    (lambda x: ops.swiglu(x, x.half()), DtypeError, r"up: expected the input's dtype torch.float32, got .*16"),
    (lambda x: ops.swiglu(x, x.to("meta")), ArgumentError, r"up: expected the input's device cpu, got meta"),
    (lambda x: ops.swiglu(x, x.t()), ArgumentError, r"up: expected shape \[2, 3\], got \[3, 2\]"),
    (lambda x: ops.prelu(x, 0.25), ArgumentTypeError, r"weight: expected a torch.Tensor, got float"),
    (lambda x: ops.prelu(x, x[:, 0]), ArgumentError, r"weight: expected 1 value, or 3 .* got 2"),
    (lambda x: ops.ffn(x, x, None, x, None), ArgumentError, r"down_proj_weight: expected shape \[3, 2\]"),
    (lambda x: ops.linspace(x[0], 1, 3), ArgumentError, r"start: expected a number or a 0-d tensor"),
    (lambda x: ops.linspace(x[0, 0], 1, 4.0), ArgumentTypeError, r"steps: expected an int"),
    (lambda x: ops.linspace(x[0, 0], 1, 4, torch.half), ArgumentTypeError, r"too many positional"),
    (lambda x: ops.swiglu(x), ArgumentTypeError, r"missing a required argument: 'up'"),
    (lambda x: ops.softmax(x, axis=0), ArgumentTypeError, r"unexpected keyword argument 'axis'"),
]


@pytest.mark.parametrize("requires_grad", [False, True], ids=["direct", "dispatcher"])
@pytest.mark.parametrize(("mistake", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_named_before_any_launch(mistake, error, message, requires_grad, monkeypatch):
    monkeypatch.setattr(call, "launch", lambda *_: pytest.fail("launched"))
    with pytest.raises(error, match=message):
        mistake(X.clone().requires_grad_(requires_grad))


def test_a_cpu_weight_is_refused_for_a_gpu_input(gpu):
    with pytest.raises(ArgumentError, match="weight: expected the input's device cuda:0, got cpu"):
        ops.prelu(X.to(gpu), torch.ones(3))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from([ops.ffn, ops.linspace, ops.softmax]), st.integers(0, 15), st.data())
def test_arguments_bind_as_in_python(function, count, data):
    operator = function.operator
    names = data.draw(st.lists(st.sampled_from([*operator.parameters, "other"]), unique=True))
    args, kwargs, bind = tuple(range(count)), {name: name for name in names}, binder(operator, keyword_only=True)
    try:
        wanted = operator.bind(*args, **kwargs)
    except TypeError:
        with pytest.raises(ArgumentTypeError):
            bind(args, kwargs)
    else:
        assert bind(args, kwargs) == wanted


def test_functions_look_like_functions():
    assert list(inspect.signature(ops.geglu).parameters) == ["gate", "up", "approximate"]
    assert pickle.loads(pickle.dumps(ops.softmax)) is ops.softmax


def test_calls_from_several_threads(device):
    work = [(example, example.tensors(device, rows=rows)) for rows in (2, 7, 33) for example in EXAMPLES.values()]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda job: job[0].ours(*job[1]), work))
    for (example, tensors), got in zip(work, results, strict=True):
        assert_near(got, example.pytorch(*tensors))


def test_every_op_can_be_captured_in_a_cuda_graph(gpu):
    work = [(example, example.tensors(gpu)) for example in EXAMPLES.values()]
    for example, tensors in work:
        example.ours(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [example.ours(*tensors) for example, tensors in work]
    for _, tensors in work:
        tensors[0].normal_()
    graph.replay()
    for (example, tensors), got in zip(work, results, strict=True):
        assert_near(got, example.pytorch(*tensors))


@pytest.fixture
def counted_linspace():
    """linspace's contract, and a list that grows whenever the spec is asked. Its outputs are on the meta device."""
    asked, original = [], ops.linspace.operator

    def infer(**named):
        asked.append(named)
        return original.infer(**named | {"device": "meta"})

    infer.__signature__ = original.signature
    operator = replace(original, infer=infer)
    return lambda *args, **kwargs: call.allocate(operator, operator.bind(*args, **kwargs))[0], asked


def test_a_factory_follows_the_default_dtype(counted_linspace):
    allocate, _ = counted_linspace
    assert allocate(0, 1, 5).dtype == torch.float32
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert allocate(0, 1, 5).dtype == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_factory_follows_the_default_device(cpu):
    operator = ops.linspace.operator
    for name in ("cpu", "meta", "cpu"):
        with torch.device(name):
            assert ops.linspace(0, 1, 0).device.type == name
            assert call.allocate(operator, operator.bind(0, 1, 5))[0].device.type == name


def test_a_factory_follows_the_current_device(counted_linspace, monkeypatch):
    allocate, asked = counted_linspace
    for current, times_asked in (0, 1), (0, 1), (1, 2), (0, 2):
        monkeypatch.setattr(torch.cuda, "current_device", lambda current=current: current)
        allocate(0, 1, 5, device="cuda")
        assert len(asked) == times_asked


def test_new_floats_are_checked_and_push_out_no_other_signature(counted_linspace, monkeypatch):
    allocate, asked = counted_linspace
    monkeypatch.setattr(call, "_layouts", {})
    monkeypatch.setattr(call, "_CACHED_SIGNATURES", 8)
    allocate(0.0, 1.0, 7)
    for end in range(100):
        allocate(0.0, float(end), 5, dtype=torch.float16)
    asked.clear()
    allocate(0.0, 1.0, 7)
    assert not asked
    with pytest.raises(ArgumentError, match="end: expected a finite number"):
        allocate(0.0, 70000.0, 5, dtype=torch.float16)
