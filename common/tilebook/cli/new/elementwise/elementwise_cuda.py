import torch

import tilebook
from tilebook.cuda.toolchain import tl, triton

BLOCK = 2048


@triton.jit
def kernel(out: tl.tensor, x: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(x + at, at < size).to(tl.float32)
    tl.store(out + at, block / (tl.abs(block) + 1.0), at < size)  # EDIT: the formula, in Triton.


def launch(out: torch.Tensor, x: torch.Tensor) -> None:
    kernel[(triton.cdiv(x.numel(), BLOCK),)](out, x.contiguous(), x.numel(), BLOCK)


if __name__ == "__main__":
    tilebook.main(__file__)
