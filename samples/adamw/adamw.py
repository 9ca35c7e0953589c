"""AdamW: one step of the optimiser on one parameter, as torch.optim.AdamW makes it.

You will learn how to read a tensor, change it, and write it back in place, with scalars that are new on every call.
"""

import math

import pypto
import torch

import tilebook
from tilebook.tiles import Space, Tiling, chip, from_fp32, split_rows, spread_flat, to_fp32, tunable, wait_for

from .spec import read

ROW = [pypto.DYNAMIC, pypto.DYNAMIC]  # [1, size]: shapes mean nothing here, so one kernel serves many


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def adamw_kernel(
    scalars: pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP32),  # a column; each new float would be a compile
    grad: pypto.Tensor(ROW),
    param: pypto.Tensor(ROW),
    exp_avg: pypto.Tensor(ROW),
    exp_avg_sq: pypto.Tensor(ROW),
    # PyPTO refuses a loop that views a tensor and assembles into it. So the launch passes those three a second time.
    new_param: pypto.Tensor(ROW),
    new_exp_avg: pypto.Tensor(ROW),
    new_exp_avg_sq: pypto.Tensor(ROW),
    tiling: Tiling,
):
    """Each element of the four tensors is read once, and each element of three is written once."""
    size = param.shape[1]
    pypto.set_vec_tile_shapes(1, tiling.tile_columns)
    pypto.experimental.set_operation_options(combine_axis=True)  # use a [1, 1] operand without widening it first

    for start in pypto.loop(0, size, tiling.columns):
        pypto.set_pass_options(sg_set_scope=1)  # a block's tiles make one task, so they share the loads of the scalars
        beta1, rest1, beta2, rest2, decay, rate, eps = each_of(scalars)

        # 1. Read. An iteration reads only the block that it will write, so iterations need no order among them.
        shape, at, valid = [1, tiling.columns], [0, start], [1, pypto.min(size - start, tiling.columns)]
        g = to_fp32(pypto.view(grad, shape, at, valid_shape=valid))
        p = to_fp32(pypto.view(param, shape, at, valid_shape=valid))
        m = to_fp32(pypto.view(exp_avg, shape, at, valid_shape=valid))
        v = to_fp32(pypto.view(exp_avg_sq, shape, at, valid_shape=valid))

        # 2. Change. PyPTO does not know that `exp_avg` and `new_exp_avg` are one memory. Only the flow of values puts
        # the write after the read, so an old value may be used only to make the new one: `p` takes the new `m`.
        # EDIT: the formula.
        m = m * beta1 + g * rest1
        v = v * beta2 + g * rest2 * g
        p = p * decay - m / (pypto.sqrt(v) + eps) * rate

        # 3. Write, to the place that was read. Without `wait_for`, the moments of all tiles are made first, and spill.
        pypto.assemble(from_fp32(p, param.dtype), at, new_param)
        pypto.assemble(from_fp32(wait_for(p, m), exp_avg.dtype), at, new_exp_avg)
        pypto.assemble(from_fp32(wait_for(p, v), exp_avg_sq.dtype), at, new_exp_avg_sq)


def each_of(scalars: pypto.Tensor) -> list[pypto.Tensor]:
    """A run-time scalar is a [1, 1] view, which broadcasts."""
    return [to_fp32(pypto.view(scalars, [1, 1], [row, 0])) for row in range(scalars.shape[0])]


@tunable
def choose_tiling(size: int, dtype: torch.dtype) -> Space[Tiling]:
    # EDIT: the bytes that are live for each element: the four inputs and two temporaries in fp32, and the next load.
    return spread_flat(size, chip.UB_SAFE_BYTES // (7 * 4))


def launch(
    param: torch.Tensor,
    grad: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
    step: float | torch.Tensor,
    lr: float | torch.Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    # EDIT: the run-time scalars. Both bias corrections go into `rate` and `eps`, which saves a pass over each tile.
    step, lr = read("step", step), read("lr", lr)
    root = correction(beta2, step) ** 0.5
    values = beta1, 1 - beta1, beta2, 1 - beta2, 1 - lr * weight_decay, lr * root / correction(beta1, step), eps * root
    scalars = torch.stack([as_fp32(value, param.device) for value in values])[:, None]

    # With their axes in the order of the parameter's memory, transposed and channels_last tensors are contiguous too.
    order = sorted(range(param.dim()), key=param.stride().__getitem__, reverse=True)
    given = [tensor.permute(order) for tensor in (grad, param, exp_avg, exp_avg_sq)]
    dense = [tensor.contiguous() for tensor in given]
    for pieces in split_rows(*(tensor.view(-1, 1) for tensor in dense)):  # one piece, below 2^31 elements
        g, p, m, v = (piece.view(1, -1) for piece in pieces)
        adamw_kernel(scalars, g, p, m, v, p, m, v, choose_tiling(p.numel(), p.dtype))
    for tensor, copy in zip(given[1:], dense[1:], strict=True):
        if copy is not tensor:  # the kernel has updated a copy, which the caller would never see
            tensor.copy_(copy)


def correction(beta: float, step: float | torch.Tensor) -> float | torch.Tensor:
    """1 - beta ** step. In fp32 that subtraction would leave four good digits of 1 - 0.999."""
    exponent = step * (math.log(beta) if beta else -math.inf)
    return -exponent.expm1() if isinstance(exponent, torch.Tensor) else -math.expm1(exponent)


def as_fp32(value: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.full((), value, dtype=torch.float32, device=device)


if __name__ == "__main__":
    tilebook.main(__file__)
