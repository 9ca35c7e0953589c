"""The Atlas A2/A3: the numbers that tile sizes are worked out from. Its models differ in how many cores they have."""

import contextlib
import contextvars
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from tilebook.errors import SetupError

# These three describe the 910B1, which PyPTO 0.2.0 models. A tiling rule asks `current()` for its cores.
NAME = "A2A3"
VECTOR_CORES = 48
CUBE_CORES = 24
CYCLES_PER_US = 1800

KB = 1024
UB_BYTES = 192 * KB  # each vector core's buffer: it holds a tile's inputs, outputs and temporaries
UB_SAFE_BYTES = 184 * KB  # silent corruption has been reported above this, though the compiler accepts it
REDUCE_TILE_BYTES = 64 * KB  # the largest tile that sum and amax take
REDUCE_TILE_ROWS = 255
ALIGN_BYTES = 32  # of a tile's last axis

L0_OPERAND_BYTES = 64 * KB  # each of a matmul's two operand tiles
L0_RESULT_BYTES = 128 * KB
L1_BYTES = 512 * KB
MATMUL_LAST_AXIS = 65535
MATMUL_DEPTH = MATMUL_LAST_AXIS // 32 * 32  # the longest that still fits once a view has padded it, in any dtype

MAX_ELEMENTS = 2**31 - 1  # in one tensor

# For rooflines. In a cycle, a cube core multiplies two 16x16 16-bit matrices, or int8 ones of twice the depth.
# A vector core works on 64 fp32 values.
CUBE_FLOPS_PER_CYCLE = CUBE_CORES * 2 * 16**3
VECTOR_FLOPS_PER_CYCLE = VECTOR_CORES * 64
ASSUMED_GBPS = 1600.0  # an assumption: the cost model has no limit on memory bandwidth
L2_BYTES, L2_SPEED_UP = 192 * 2**20, 3  # the cache that all cores share; PyPTO's A2A3.ini has it over 3 times as fast

VARIABLE = "TILEBOOK_CHIP"
CUBE_CORES_OF = {"910B1": 24, "910B2": 24, "910B3": 20, "910B4": 20}


class Chip(NamedTuple):
    cube_cores: int = CUBE_CORES
    vector_cores: int = VECTOR_CORES
    device_name: str | None = None  # such as Ascend910B3, if the kernels really run on one

    def filed_as(self, basis: str) -> str | None:
        """The "chip" of a stored tiling that was made for this one. The model knows only the number of cores."""
        if basis == "measured":
            return self.device_name
        return NAME if self.vector_cores == VECTOR_CORES else f"{NAME}-{self.vector_cores}"


def named(name: str) -> Chip:
    """A chip for the host modes to tile for."""
    # A suffix, as in 910B4-1 and 910B2C, marks another memory or package around the same cores.
    cubes = CUBE_CORES_OF.get(re.sub(r"^(ASCEND)? *|(-\d+|C)$", "", name.strip().upper()))
    if cubes is None:
        raise SetupError(f"{name!r} is no chip that tilebook knows. Use one of {', '.join(CUBE_CORES_OF)}.")
    return Chip(cubes, 2 * cubes)


_in_use: contextvars.ContextVar[Chip | None] = contextvars.ContextVar("chip", default=None)


def current() -> Chip:
    """The chip under a launch on an NPU. On the host, the one that --chip or TILEBOOK_CHIP names."""
    return _in_use.get() or named(os.environ.get(VARIABLE) or "910B1")


@contextlib.contextmanager
def using(chip: Chip) -> Iterator[None]:
    token = _in_use.set(chip)
    try:
        yield
    finally:
        _in_use.reset(token)
