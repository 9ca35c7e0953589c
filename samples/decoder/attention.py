"""Attention for each sequence's new token, in the form of the paged_attention sample's fast path.

A load has a fixed cost, so a block has many pages, and a stack of several heads of k and v side by side. Each query
lies in its own head's columns, with zeros in the others. The mask `own` is 1 in those columns.
"""

import pypto
import torch

from tilebook.tiles import chip, from_fp32, round_up, to_fp32

from .paged_cache import Pages, gather
from .tile_sizes import TILE_ELEMENTS, Form, Tiling, set_tiles


def own_columns(form: Form, stack: int, device: torch.device) -> torch.Tensor:
    """The mask, as [heads, stack * dim]."""
    eye = torch.eye(stack, dtype=torch.float32, device=device)[None, :, None, :, None]
    mask = eye.expand(form.kv_heads // stack, stack, form.heads // form.kv_heads, stack, form.dim)
    return mask.contiguous().view(form.heads, -1)


def spread_queries(q: pypto.Tensor, own: pypto.Tensor, dtype: pypto.DataType) -> pypto.Tensor:
    """[heads, dim] as [heads, stack * dim]."""
    pypto.set_vec_tile_shapes(pypto.get_vec_tile_shapes()[0], round_up(own.shape[1], 16))  # as tall as q's tiles
    dim, own = q.shape[1], to_fp32(own)  # one load, and not one for each slice
    # Each part is a tile of its own: in one task, PyPTO 0.2.0 copies a tile to only one of its places in a concat.
    parts = [q * own[:, first : first + dim] for first in range(0, own.shape[1], dim)]
    return from_fp32(pypto.concat(parts, -1), dtype)


def attend(
    queries: pypto.Tensor, k_cache: pypto.Tensor, v_cache: pypto.Tensor, pages: Pages, own: pypto.Tensor,
    form: Form, tiling: Tiling,
) -> pypto.Tensor:  # fmt: skip
    """The mixed values, with a row for each sequence. It starts when the new tokens are in the caches."""
    dim, group, keys = form.dim, form.heads // form.kv_heads, tiling.piece * tiling.pieces
    rows, width = tiling.stack * group, tiling.stack * dim
    out = pypto.tensor([queries.shape[0], dim], queries.dtype)
    for sequence in pypto.loop(pages.lengths.shape[0], name="sequence", idx_name="sequence", submit_before_loop=True):
        length = pages.lengths[sequence] + 1
        for head in pypto.loop(0, form.kv_heads, tiling.stack, name="head", idx_name="head"):
            row = sequence * form.heads + head * group
            old = [pypto.tensor([rows, columns], pypto.DT_FP32) for columns in (1, 1, dim)]
            for start in pypto.loop(0, length, keys, name="attention", idx_name="start"):
                pypto.set_pass_options(cube_l1_reuse_setting={-1: 8})  # so many pieces share one load of the queries
                # The table is never read past the sequence's last page.
                slots = [pages.slot(sequence, pypto.min(start + n, length - 1)) for n in range(0, keys, tiling.piece)]
                k = gather(k_cache, slots, head * dim, width, length - start, tiling.piece)
                v = gather(v_cache, slots, head * dim, width, length - start, tiling.piece)
                q = pypto.view(queries, [rows, k.shape[1]], [row, 0], valid_shape=[rows, width])

                scores = times_pieces(q, k, tiling.piece, transposed=True)
                set_tiles(rows, keys, elements=2 * TILE_ELEMENTS)
                scores = scores * dim**-0.5  # EDIT: the scores.
                top = pypto.amax(scores, -1, True)
                weights = pypto.exp(scores - top)
                total = pypto.sum(weights, -1, True)
                wide = times_pieces(from_fp32(weights, q.dtype), v, tiling.piece, transposed=False)

                # A scope whose tile is just the cube's tile pulls the matmul in, which PyPTO then refuses.
                set_tiles(rows if rows % 16 else rows // 2, width)
                pypto.set_pass_options(sg_set_scope=2)  # the rest is one task
                mixed = keep_own(wide, own, dim, width)
                if not pypto.cond(pypto.is_loop_begin(start)):
                    top, total, mixed = join([top, total, mixed], old)
                if pypto.cond(pypto.is_loop_end(start)):
                    pypto.assemble(from_fp32(mixed / total, out.dtype), [row, 0], out)
                else:
                    old[0][:], old[1][:], old[2][:] = top, total, mixed
                pypto.set_pass_options(sg_set_scope=-1)
    set_tiles(queries.shape[0] // form.heads, form.heads * dim)
    return pypto.reshape(out, [queries.shape[0] // form.heads, form.heads * dim])


def keep_own(wide: pypto.Tensor, own: pypto.Tensor, dim: int, width: int) -> pypto.Tensor:
    """Each query has mixed the values of all the stack's heads. This keeps its own head's."""
    wide = wide * pypto.view(own, wide.shape, [0, 0], valid_shape=[wide.shape[0], width])
    mixed = wide[:, 0:dim]
    for column in range(dim, width, dim):
        mixed = mixed + wide[:, column : column + dim]
    return mixed


def join(new: list[pypto.Tensor], old: list[pypto.Tensor]) -> list[pypto.Tensor]:
    """Two blocks' top score, total weight and mixed values, rescaled to the higher top and added."""
    top = pypto.maximum(new[0], old[0])
    new_share, old_share = pypto.exp(new[0] - top), pypto.exp(old[0] - top)
    return [top, new[1] * new_share + old[1] * old_share, new[2] * new_share + old[2] * old_share]


def times_pieces(a: pypto.Tensor, block: pypto.Tensor, piece: int, transposed: bool) -> pypto.Tensor:
    """a @ block or a @ block.T, in fp32. Each load of `block` is one whole piece."""
    rows, (keys, width), piece = min(round_up(a.shape[0], 16), 32), block.shape, round_up(piece, 16)
    a_depth, depth, columns = (width, width, piece) if transposed else (round_up(keys, piece), piece, width)
    most = chip.L0_OPERAND_BYTES // 2 // (max(rows, columns) * pypto.bytes_of(a.dtype))
    step = max([16] + [n for n in range(16, most + 1, 16) if depth % n == 0])
    pypto.set_cube_tile_shapes([rows, rows], [step, a_depth, depth], [columns, columns])
    result = pypto.matmul(a, block, pypto.DT_FP32, b_trans=transposed)
    # Without a view between them, a scope that reads the result pulls the matmul into its vector task.
    return pypto.view(result, result.shape, [0, 0], valid_shape=result.valid_shape)
