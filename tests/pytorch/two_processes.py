"""Runs in each of two gloo processes, and holds every result to what one process computes."""

import copy
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tilebook import nn, ops
from tilebook.contract.operator import as_tuple
from tilebook.errors import ArgumentError


def close(got, wanted):
    torch.testing.assert_close(got.full_tensor() if hasattr(got, "full_tensor") else got, wanted, rtol=1e-4, atol=1e-4)


def compare(function, placed, collectives, **options):
    """`placed` holds each tensor with the axis at which it is cut, or None."""
    whole = [t if t is None else t.requires_grad_(t.is_floating_point()) for t, _ in placed]
    shards = [
        t if t is None else distribute_tensor(t.detach(), mesh, [Replicate() if axis is None else Shard(axis)])
        for t, axis in placed
    ]
    shards = [t if t is None else t.requires_grad_(t.is_floating_point()) for t in shards]
    with CommDebugMode() as talk:
        got = as_tuple(function(*shards, **options))
    assert collectives is None or talk.get_total_counts() == collectives, (function, talk.get_comm_counts())
    wanted = as_tuple(function(*whole, **options))
    for ours, theirs in zip(got, wanted, strict=True):
        close(ours, theirs)
    got[0].full_tensor().square().sum().backward()
    wanted[0].square().sum().backward()
    for ours, theirs in zip(shards, whole, strict=True):
        if theirs is not None and theirs.grad is not None:
            close(ours.grad, theirs.grad)


def by_rows():
    r = torch.randn
    compare(ops.gelu, [(r(5, 8), 0)], 0)
    compare(ops.swiglu, [(r(5, 8), 1), (r(5, 8), 1)], 0)
    compare(ops.softmax, [(r(5, 8), 0)], 0)
    compare(ops.softmax, [(r(6, 8), 0)], 1, dim=0)
    compare(ops.rms_norm, [(r(2, 5, 8), 1), (r(8), None)], 0)
    compare(ops.rms_norm, [(r(1, 8), 0), (r(8), None)], 0)  # one process has no rows
    compare(ops.prelu, [(r(5, 3, 4), 0), (r(3), None)], 0)
    compare(ops.prelu, [(r(5, 4, 4), 1), (r(4), None)], 1)
    compare(ops.linear, [(r(5, 8), 0), (r(6, 8), None), (r(6), None)], 0)
    compare(ops.ffn, [(r(5, 8), 0), (r(12, 8), None), (None, None), (r(8, 12), None), (r(8), None)], 0)
    compare(ops.attention, [(r(3, 4, 2, 16), 0), (r(3, 6, 1, 16), 0), (r(3, 6, 1, 16), 0)], 0, causal=True)
    compare(ops.rope, [(r(3, 4, 2, 16), 0), (r(3, 4, 1, 16), 0), (r(4, 8), None), (r(4, 8), None)], 0)
    compare(ops.rope, [(r(3, 4, 2, 16), 0), (r(3, 4, 1, 16), 0), (r(1, 4, 8), None), (r(1, 4, 8), None)], 0)
    compare(ops.moe_gate, [(r(5, 8), 0)], 0, k=2)
    for reduction in "mean", "sum", "none":
        placed = [(r(5, 8), 0), (torch.tensor([1, -100, 7, 0, 3]), 0)]
        compare(ops.cross_entropy, placed, None, reduction=reduction)
    try:
        compare(ops.rms_norm, [(r(4, 8), 0), (r(7), None)], 0)
    except ArgumentError:
        return
    raise AssertionError("a weight of the wrong width was taken")


def tensor_parallel():
    r = torch.randn
    weights = [(r(12, 8), 0), (r(12), 0), (r(8, 12), 1), (r(8), None), (r(12, 8), 0), (r(12), 0)]
    compare(ops.ffn, [(r(5, 8), None), *weights, (r(8), None), (r(8), None)], 1, residual_is="input", beta=0.5)

    block = nn.FeedForward(8, 12, "silu", gated=True)
    plan = {"up": ColwiseParallel(), "gate": ColwiseParallel(), "down": RowwiseParallel()}
    sharded, x = parallelize_module(copy.deepcopy(block), mesh, plan), r(5, 8, requires_grad=True)
    with ops.track() as calls:
        y = sharded(x)
    assert (type(y), [call.operator for call in calls]) == (torch.Tensor, ["ffn"])
    close(y + 0, block(x))
    close(*(torch.autograd.grad(out.square().sum(), x)[0] for out in (y, block(x))))


def fully_sharded():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    alone = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=50))
    shared, tokens = copy.deepcopy(alone), torch.randint(50, (3, 2, 6))
    assert not nn.swap_all(shared).left_alone
    for part in *shared.model.layers, shared:
        fully_shard(part, mesh=mesh)
    for model, batches in (alone, tokens), (shared, tokens[:, rank : rank + 1]):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        with ops.track() as calls:
            for batch in batches:
                model(batch, labels=batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    assert {"ffn_backward", "rms_norm_backward", "linear_backward"} <= {call.operator for call in calls}
    for name, weight in shared.named_parameters():
        close(weight, alone.get_parameter(name))


if __name__ == "__main__":
    rank = int(sys.argv[1])
    dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for check in sys.argv[3:]:
        globals()[check]()
    dist.destroy_process_group()
