"""The Atlas A2/A3 as PyPTO 0.2.0 models it (a 910B1): the numbers that tile sizes are worked out from."""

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

MAX_ELEMENTS = 2**31 - 1  # in one tensor

# For rooflines. A cube core multiplies two 16x16 16-bit matrices a cycle; a vector core works on 64 fp32 values.
CUBE_FLOPS_PER_CYCLE = CUBE_CORES * 2 * 16**3
VECTOR_FLOPS_PER_CYCLE = VECTOR_CORES * 64
ASSUMED_GBPS = 1600.0  # an assumption: the cost model has no limit on memory bandwidth
