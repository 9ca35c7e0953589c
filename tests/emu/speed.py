"""Times one softmax kernel in emu and in PyPTO's interpreter, for docs/emu.md. Not a test: it takes minutes."""

import os
import time

import pypto
import torch

from tilebook import emu
from tilebook.ascend import sim

BLOCK, WIDTH = 96, 4096


@pypto.frontend.jit
def softmax(x: pypto.Tensor([pypto.DYNAMIC, WIDTH]), out: pypto.Tensor([pypto.DYNAMIC, WIDTH])):
    pypto.set_vec_tile_shapes(4, WIDTH)
    rows = x.shape[0]
    for row in pypto.loop(0, rows, BLOCK):
        block = pypto.view(x, [BLOCK, WIDTH], [row, 0], valid_shape=[(rows - row).min(BLOCK), WIDTH])
        powers = pypto.exp(block - pypto.amax(block, -1, True))
        pypto.assemble(powers / pypto.sum(powers, -1, True), [row, 0], out)


def cpu_time():
    """Of this process and of the worker that interprets, so that other load does not count."""
    return time.process_time() + os.times().children_user + os.times().children_system


def seconds(run_kernel, rows):
    x, out = torch.randn(rows, WIDTH), torch.empty(rows, WIDTH)
    start = cpu_time()
    run_kernel(softmax, (x, out), {})
    elapsed = cpu_time() - start
    torch.testing.assert_close(out, x.softmax(-1), rtol=1e-5, atol=0)
    return elapsed


if __name__ == "__main__":
    torch.set_num_threads(1)
    sim.INTERPRETER_ELEMENTS = 2 * WIDTH * WIDTH  # sim refuses such sizes, for the reason that this measures
    for rows in (1024, 2048, 4096):
        ours = sorted(seconds(emu.run_kernel, rows) for _ in range(5))[2]
        theirs = seconds(sim.interpret, rows)
        print(f"{rows}x{WIDTH}: emu {ours:.3f} s, interpreter {theirs:.1f} s, {theirs / ours:.0f} times faster")
