"""Profiler ranges and the tracker."""

import threading

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tilebook import ops
from tilebook.runtime import record


def test_each_call_is_one_named_range(device):
    x = torch.randn(4, 4, device=device)
    plan = ops.Plan(ops.gelu, x)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        ops.silu(x)
        ops.softmax(x.clone().requires_grad_())
        torch.ops.tilebook.swiglu(x, x)
        plan(x)
    names = [event.name for event in profiler.events() if event.name.startswith("tilebook.")]
    assert names == ["tilebook.silu", "tilebook.softmax", "tilebook.swiglu", "tilebook.gelu"]


def test_the_tracker_lists_calls_from_every_thread_until_its_block_ends(device):
    x = torch.randn(16, 32, device=device)
    with ops.track() as outer:
        ops.silu(x)
        with ops.track() as inner:
            thread = threading.Thread(target=ops.softmax, args=(x.half(),))
            thread.start()
            thread.join()
    ops.silu(x)
    # These launches copy nothing; emu's tiles are not workspace.
    found = [(call.operator, call.device, call.output_bytes, call.workspace_bytes) for call in outer]
    assert found == [("silu", device, 2048, 0), ("softmax", device, 1024, 0)]
    assert inner == outer[1:]


@pytest.mark.parametrize("requires_grad", [False, True], ids=["direct", "dispatcher"])
def test_workspace_is_the_most_that_a_launch_holds(requires_grad, device):
    def kernel(out, x):
        kept = x.new_empty(100)
        for _ in range(3):
            x.new_empty(1000)[1:].zero_()
        out.view(-1).copy_(kept[:4].fill_(1))

    x = torch.ones(4, device=device, requires_grad=requires_grad)
    with ops.track() as calls:
        ops.Plan(ops.silu, x, kernel_map={device.type: kernel})(x)
    assert [call.workspace_bytes for call in calls] == [4400]


def test_the_copy_of_a_strided_input_is_workspace(cpu):
    with ops.track() as calls:
        ops.softmax(torch.randn(16, 64)[:, ::2])
    assert (calls[0].workspace_bytes, calls[0].stream) == (16 * 32 * 4, None)


def test_the_stream_is_the_current_one(gpu):
    stream = torch.cuda.Stream()
    with ops.track() as calls, torch.cuda.stream(stream):
        ops.silu(torch.ones(4, device=gpu))
    assert calls[0].stream == stream


def test_nothing_is_recorded_when_nobody_asks(device, monkeypatch):
    with pytest.raises(ZeroDivisionError), ops.track():
        raise ZeroDivisionError
    monkeypatch.setattr(record, "recording", lambda *_: pytest.fail("recorded"))
    assert ops.silu(torch.zeros(1, device=device)).item() == 0
