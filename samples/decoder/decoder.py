"""One decoding step through all the layers of a Llama, a Qwen2 or a Qwen3, in one launch.

You will learn how to compose a kernel from plain functions. They are the earlier samples, each cut down to a few lines.
"""

from typing import Any

import pypto
import torch

import tilebook
from tilebook.tiles import UnsupportedError, chip, from_fp32, in_flight, merge_tiles, round_up, to_fp32

from .attention import attend, own_columns, spread_queries
from .layers import add, gated, linear, rms_norm, rope, split_heads
from .paged_cache import Pages, write
from .tile_sizes import MOST_ROWS, Form, Tiling, choose_tiling, set_head_tiles, set_tiles

ROWS = [pypto.DYNAMIC, pypto.STATIC]  # neither a cache's size nor the number of layers needs a new compile


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU, **in_flight(32)})
def decoder_kernel(
    x: pypto.Tensor(ROWS),
    cos: pypto.Tensor(ROWS),
    sin: pypto.Tensor(ROWS),
    page_table: pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC]),
    lengths: pypto.Tensor([pypto.DYNAMIC]),
    k_cache: pypto.Tensor(ROWS),  # the caches and the weights have one layer's rows after another's
    v_cache: pypto.Tensor(ROWS),
    new_k_cache: pypto.Tensor(ROWS),  # the same memory, to write to
    new_v_cache: pypto.Tensor(ROWS),
    attention_norm: pypto.Tensor(ROWS),
    qkv_weight: pypto.Tensor(ROWS),
    out_weight: pypto.Tensor(ROWS),
    mlp_norm: pypto.Tensor(ROWS),
    gate_weight: pypto.Tensor(ROWS),
    up_weight: pypto.Tensor(ROWS),
    down_weight: pypto.Tensor(ROWS),
    qkv_bias: pypto.Tensor(ROWS),
    q_norm: pypto.Tensor(ROWS),
    k_norm: pypto.Tensor(ROWS),
    own: pypto.Tensor([pypto.STATIC, pypto.STATIC]),  # attention.py explains this mask
    out: pypto.Tensor(ROWS),
    form: Form,
    tiling: Tiling,
):
    """Each weight, key and value is read once. The sum of the layers' results stays in fp32.

    Where hundreds of waits would join two steps, one `submit_before_loop` stands for them all.
    """
    (batch, hidden), layers, inner = x.shape, attention_norm.shape[0], down_weight.shape[1]
    rows, qkv_width = tiling.rows, (form.heads + 2 * form.kv_heads) * form.dim
    pypto.experimental.set_operation_options(combine_axis=hidden > 1 and form.dim > 2)  # unless a row is 1 wide
    pypto.set_pass_options(cube_nbuffer_setting={-1: 1}, cube_l1_reuse_setting={-1: 1})
    merge_tiles(1)

    # A layer hands on its last sum as two terms, so that the next layer adds them in the task of its norm.
    residual, update = pypto.tensor([rows, hidden], pypto.DT_FP32), pypto.tensor([rows, hidden], pypto.DT_FP32)
    set_tiles(rows, hidden)
    residual[:] = to_fp32(pypto.view(x, [rows, hidden], [0, 0], valid_shape=[batch, hidden]))
    update[:] = pypto.full([rows, hidden], 0.0, pypto.DT_FP32)

    for layer in pypto.loop(layers, name="layer", idx_name="layer"):
        pages = Pages(page_table, lengths, form.page_size, layer * (k_cache.shape[0] // layers))

        # EDIT: the layer, as in the spec's reference.
        h = add(residual, update)
        normed = from_fp32(rms_norm(h, attention_norm, layer, form.eps), x.dtype)
        qkv = linear(normed, qkv_weight, layer, qkv_width, tiling.qkv)

        queries = pypto.tensor([rows * form.heads, own.shape[1]], x.dtype)
        for token in pypto.loop(batch, name="new_token", idx_name="token", submit_before_loop=True):
            pypto.set_pass_options(sg_set_scope=1)  # one task for each sequence
            set_head_tiles(form, own.shape[1])
            q, k, v = split_heads(qkv, token, qkv_bias, layer, form)
            if form.has_head_norms:
                q, k = rms_norm(q, q_norm, layer, form.eps), rms_norm(k, k_norm, layer, form.eps)
            q, k = rope(q, cos, sin, token), rope(k, cos, sin, token)
            write(new_k_cache, pages, token, k)
            write(new_v_cache, pages, token, v)
            pypto.assemble(spread_queries(q, own, x.dtype), [token * form.heads, 0], queries)

        mixed = attend(queries, k_cache, v_cache, pages, own, form, tiling)
        residual[:] = add(h, linear(mixed, out_weight, layer, hidden, tiling.out))

        normed = from_fp32(rms_norm(residual, mlp_norm, layer, form.eps), x.dtype)
        activated = gated(normed, gate_weight, up_weight, layer, inner, tiling)
        for _ in pypto.loop(1, name="down", idx_name="once", submit_before_loop=True):
            update[:] = linear(activated, down_weight, layer, hidden, tiling.down)

    for _ in pypto.loop(1, name="result", idx_name="last", submit_before_loop=True):
        h = add(
            pypto.view(residual, [rows, hidden], [0, 0], valid_shape=[batch, hidden]),
            pypto.view(update, [rows, hidden], [0, 0], valid_shape=[batch, hidden]),
        )
        pypto.assemble(from_fp32(h, out.dtype), [0, 0], out)


def launch(
    out: torch.Tensor, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, k_cache: torch.Tensor,
    v_cache: torch.Tensor, page_table: torch.Tensor, lengths: torch.Tensor, *weights_and_eps: Any,
) -> None:  # fmt: skip
    """One launch, unless the batch is over 64 or a tensor is past the chip's 2^31 elements."""
    *weights, eps = weights_and_eps
    if not len(k_cache) or not len(x):
        out.copy_(x)
        return
    layered = [k_cache, v_cache, *weights]
    most = chip.MAX_ELEMENTS // max(each[0].numel() for each in layered if each is not None)
    if not most:
        raise UnsupportedError(
            f"decoder: one layer's cache or weight is past the chip's {chip.MAX_ELEMENTS:,} elements. Use fewer pages."
        )
    for first in range(0, len(k_cache), most):
        some = [each if each is None else each[first : first + most] for each in layered]
        by_sequence = [each.contiguous() for each in (out.clone() if first else x, cos, sin, page_table, lengths)]
        for *inputs, out_rows in zip(*(each.split(MOST_ROWS) for each in (*by_sequence, out)), strict=True):
            run(out_rows, inputs, some, float(eps))


def run(out: torch.Tensor, inputs: list[torch.Tensor], layered: list[Any], eps: float) -> None:
    (k_cache, v_cache), weights, optional = layered[:2], layered[2:9], layered[9:]
    (page_size, kv_heads, dim), (hidden, inner) = k_cache.shape[2:], weights[6].shape[1:]
    heads = weights[2].shape[2] // dim
    form = Form(heads, kv_heads, dim, page_size, optional[0] is not None, optional[1] is not None, eps)
    tiling = choose_tiling(round_up(len(out), 16), hidden, inner, heads, kv_heads, dim, page_size, out.dtype)
    caches = [cache.view(-1, width) for width in (kv_heads * dim, dim) for cache in (k_cache, v_cache)]
    matrices = [weight.contiguous().flatten(0, -2) for weight in weights]
    # A kernel's tensors cannot be None, so an absent one gets a stand-in.
    matrices += [out.new_empty(1, 16) if each is None else each.contiguous().view(-1, dim) for each in optional]
    decoder_kernel(*inputs, *caches, *matrices, own_columns(form, tiling.stack, out.device), out, form, tiling)


if __name__ == "__main__":
    tilebook.main(__file__)
