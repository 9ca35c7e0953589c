"""The planned form."""

import pickle

import pytest
import torch
import torch.nn.functional as F

from pytorch.support import assert_near, each_example
from tilebook import ops
from tilebook.errors import ArgumentError


@each_example
def test_one_class_plans_every_operator(example, device, monkeypatch):
    tensors = example.tensors(device)
    plan = ops.Plan(example.function, *(t.shape for t in tensors), *example.options, **example.keywords)
    assert_near(plan(*tensors), example.pytorch(*tensors))
    monkeypatch.setattr(example.function.operator, "infer", lambda *_: pytest.fail("the arguments were checked again"))
    tensors = example.tensors(device)
    assert_near(plan(*tensors), example.pytorch(*tensors))


def test_a_planned_factory(device):
    fixed = ops.Plan(ops.linspace, 0, 6, 4, dtype=torch.int32, device=device.type)
    assert_near(fixed(), torch.tensor([0, 2, 4, 6], dtype=torch.int32, device=device), 0)
    open_ended = ops.Plan(ops.linspace, 0, (), 3, device=device)
    for end in (2.0, 8.0):
        assert open_ended(torch.tensor(end)).tolist() == [0, end / 2, end]


def test_example_tensors_names_and_memory_formats(device):
    x, weight = torch.randn(2, 3, 4, 5, device=device).half(), torch.randn(3, device=device).half()
    plan = ops.Plan(ops.prelu, x, weight=weight)
    for laid_out in 2 * [x, x.contiguous(memory_format=torch.channels_last)]:
        got = plan(weight=weight, x=laid_out)
        assert got.stride() == laid_out.stride()
        assert torch.equal(got, F.prelu(x, weight))


def test_a_plan_can_be_saved_with_its_model(device):
    x = torch.randn(2, 3, device=device)
    assert_near(pickle.loads(pickle.dumps(ops.Plan(ops.softmax, x, dim=0)))(x), x.softmax(0))


def test_roofline_needs_no_device():
    prelu = ops.Plan(ops.prelu, (8, 64, 56, 56), (64,), dtype=torch.bfloat16, device="cuda")
    assert prelu.roofline == (2 * (2 * 8 * 64 * 56 * 56 + 64), 2 * 8 * 64 * 56 * 56)
    ffn = ops.Plan(ops.ffn, (16, 128), (512, 128), None, (128, 512), None, dtype=torch.float16)
    assert (ffn.roofline.bytes, ffn.roofline.flops) == (2 * 2 * (16 + 512) * 128, 2 * 2 * 16 * 128 * 512)
    assert ops.Plan(ops.linspace, 0, 1, 10**12).roofline.bytes == 4 * 10**12


@pytest.mark.parametrize("requires_grad", [False, True], ids=["direct", "dispatcher"])
def test_tensors_that_do_not_match_are_refused(requires_grad):
    plan = ops.Plan(ops.prelu, (2, 3), (3,), device="meta")
    x, weight = torch.empty(2, 3, device="meta", requires_grad=requires_grad), torch.empty(3, device="meta")
    plan(x, weight)
    for tensors, message in [
        ((x[:1], weight), r"x: expected the planned shape \[2, 3\], got \[1, 3\]"),
        ((x.half(), weight.half()), "x: expected the planned dtype torch.float32, got torch.float16"),
        ((x, torch.ones(3)), "weight: expected the planned device meta, got cpu"),
        ((x, 0.25), "weight: expected a torch.Tensor, got float"),
        ((x,), r"expected the planned tensors \(x, weight\), got 1"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            plan(*tensors)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.Plan(ops.prelu, (2, 3), (4,)), "weight: expected 1 value, or 3"),
        (lambda: ops.Plan(ops.silu, (2, -1)), "x: expected a shape"),
        (lambda: ops.Plan(ops.silu, (2,), dtype=torch.int32), "x: expected a dtype among"),
        (lambda: ops.Plan(ops.prelu, (2, 3), 3), "weight: expected a shape"),
        (lambda: ops.Plan(ops.silu, (2,), dtype="bf16"), "dtype: expected a torch.dtype"),
        (lambda: ops.Plan("silu", (2,)), "function: expected one of tilebook.ops"),
        (lambda: ops.Plan(ops.silu, (2,), kernel_map={"gpu": print}), "kernel_map: expected one of .* got 'gpu'"),
        (lambda: ops.Plan(ops.silu, (2,), kernel_map={"cuda": "mine"}), "kernel_map: expected a function"),
    ],
)
def test_a_bad_plan_fails_when_it_is_built(build, message):
    with pytest.raises(ArgumentError, match=message):
        build()


def test_kernel_map_replaces_the_kernel_on_its_device_alone(device):
    def marked(out, x, dim):
        out.fill_(dim)

    x = torch.randn(2, 3, device=device)
    plan = ops.Plan(ops.softmax, x, dim=1, kernel_map={device.type: marked})
    compiled = torch.compile(lambda x: plan(x), fullgraph=True, backend="aot_eager")
    for got in plan(x), plan(x), plan(x.clone().requires_grad_()), compiled(x):
        assert torch.equal(got, torch.ones_like(x))
    assert_near(ops.softmax(x, 1), x.softmax(1))
    assert_near(ops.Plan(ops.softmax, x, dim=1, kernel_map={"npu": marked})(x), x.softmax(1))


def test_a_plan_has_gradients(device):
    x = torch.randn(2, 3, device=device, requires_grad=True)
    plan = ops.Plan(ops.silu, (2, 3), kernel_map={device.type: lambda out, x: out.copy_(F.silu(x))})
    assert_near(*(torch.autograd.grad(function(x).sum(), x)[0] for function in (plan, F.silu)))
