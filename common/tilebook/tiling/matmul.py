"""The ready-made space for matrix products on the cube unit."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch

from tilebook.tiling import chip
from tilebook.tiling.space import Space, ceil_div, round_up

# A product is rows × depth times depth × width. A kernel with several gives (depth, width, copies) for each.
Product = tuple[int, int, int]

L1_KB = chip.L1_BYTES // chip.KB
_WIDEST = 256  # columns of a result tile: the buffer for its bias holds no more
_MOST_MERGED = 8
_SHARED_DEPTH, _DEEPEST_BLOCK = 384, 8192
_FEW_RESULTS = 2**20  # a product of this size and the shared depth takes a fraction of what its launch does
_MOST_STEPS = 512  # multiplications in a block, or in a task if that is more. The compiler unrolls them all.
_MOST_RESULTS = 2**18  # likewise. Results that pass to the vector cores take memory for every block under way.
# Every tiling is a compile, so a width has at most one for each of these row counts, and a call takes the best of them.
_ROW_COUNTS = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 16384)
# What a load and a task cost beyond their work, as the bytes that a core could have loaded in that time.
_LOAD_COST, _TASK_COST = 130 * chip.KB, 600 * chip.KB
# A row count does without its own tiling if another loses little: this share of its time, or a third of a launch's.
_SHARE_LOST, _COST_LOST = 0.35, 2000 * chip.KB
# Decoding and long inputs are where a model spends its time, so they may lose less.
_DECODING_COST_LOST, _LONG_SHARE_LOST, _LONG_ROWS = 350 * chip.KB, 0.08, 1024


@dataclasses.dataclass(frozen=True)
class CubeTiling:
    """Each loop iteration makes a block of the result: one row of tiles, each summed over the whole depth."""

    tile_rows: int
    tile_columns: int
    merge: int  # tiles in one task: inside a task, one tile loads while the one before it is stored
    tasks: int  # in one block
    l1_kb: int = L1_KB  # what one load of each operand takes, together

    @property
    def rows(self) -> int:
        return self.tile_rows

    @property
    def columns(self) -> int:
        return self.tile_columns * self.merge * self.tasks


Tilings = tuple[CubeTiling, ...]  # one for each of a kernel's products


def cube_depths(tile_rows: int, tile_columns: int, depth: int, itemsize: int, l1_kb: int) -> list[int]:
    """How much of the depth one multiplication takes from L0, and one load of each operand brings into L1.

    These are the fewest loads that PyPTO can place. A step takes at most half of L0, as the other half fills meanwhile.
    """
    align = _alignment(itemsize)
    depth, left_bytes, right_bytes = round_up(depth, align), tile_rows * itemsize, tile_columns * itemsize
    longest = min(depth, chip.L0_OPERAND_BYTES // 2 // max(left_bytes, right_bytes) // align * align)
    room, choices = l1_kb * chip.KB, []
    for step in range(longest, longest // 2, -align):
        whole = round_up(depth, step)
        # PyPTO wants the deeper load to be a multiple of the other, or the whole depth.
        for times in (1, 1), (2, 1), (4, 1), (1, 2), (1, 4), (whole, 1):
            for load in range(min(whole, room // max(left_bytes, right_bytes) // step * step), 0, -step):
                left, right = min(times[0] * load, whole), min(times[1] * load, whole)
                fits = left * left_bytes + right * right_bytes <= room
                if fits and _stay_in_l1(left, right, left_bytes, right_bytes, depth):
                    choices.append((ceil_div(depth, left) + ceil_div(depth, right), -step, left, right))
                    break
    _, step, left, right = min(choices)
    return [-step, left, right]


def _stay_in_l1(left: int, right: int, left_bytes: int, right_bytes: int, depth: int) -> bool:
    """Whether loads of these depths always find room in L1 together. If not, PyPTO fetches both anew for every step.

    It puts each load into the smallest gap that takes it, so one of another size can leave the gaps too small.
    """
    first, second = left * left_bytes, right * right_bytes
    if first + second + max(first, second) < chip.L1_BYTES:
        return True
    if left >= depth:  # it is loaded once, and never moves
        return first + second < chip.L1_BYTES
    if not second <= first <= chip.L1_BYTES // 2:
        return False
    if depth % left == depth % right == 0:
        return True
    # Equal loads swap places each time, so an even number end where they began, if the last two leave no room behind.
    last = depth % left * left_bytes
    return left == right and first == second and depth // left % 2 == 1 and 2 * last + first > chip.L1_BYTES


def depth_block(depth: int) -> int:
    """A static size for a depth that changes from call to call, such as the tokens in a weight's gradient."""
    power = max(1 << (depth - 1).bit_length(), 128)
    return min(power * 3 // 4 if 512 < depth <= power * 3 // 4 else power, _DEEPEST_BLOCK)


def view_depth(tokens: int, results: int) -> int:
    """How deep to view a sum over tokens. Each depth is a compile, so short sums share one where that costs little."""
    if tokens > _SHARED_DEPTH or (tokens <= 128 and results > _FEW_RESULTS):
        return depth_block(tokens)
    return _SHARED_DEPTH


def even_depth(depth: int) -> int:
    """The depth of the fewest equal pieces that the cube unit can sum. Usually that is all of it, padded."""
    return round_up(ceil_div(depth, ceil_div(depth, chip.MATMUL_DEPTH)), 16)


def split_sum(out: torch.Tensor, depth: int, most: int | None = None) -> Iterator[tuple[slice, torch.Tensor]]:
    """Each piece of a summed axis, with the tensor to store its sum in. Usually there is one, and that is `out`.

    Several pieces, of at most `most`, are added up in fp32 and rounded once.
    """
    most = most or even_depth(depth)
    if depth <= most:
        yield slice(None), out
        return
    total, part = (torch.empty_like(out, dtype=torch.float32) for _ in range(2))
    yield slice(most), total
    for first in range(most, depth, most):
        yield slice(first, first + most), part
        total += part
    out.copy_(total)


def spread_matmul(rows: int, depth: int, width: int, itemsize: int, rows_vary: bool = True) -> Space[CubeTiling]:
    """Share one product among the cube cores."""
    (rule,) = cube_tilings(rows, [(depth, width, 1)], itemsize, rows_vary)
    align = _alignment(itemsize)
    sizes = [size for size in (16, 32, 64, 96, 128, 160, 176, 192, 208, 240, 256) if size % align == 0]
    third, sixth = (min(round_up(ceil_div(size, parts), align), 128) for size, parts in ((rows, 3), (width, 6)))
    return Space(
        rule,
        others=[dataclasses.replace(rule, l1_kb=L1_KB // 2)],
        vary={"merge": range(1, _MOST_MERGED + 1), "tile_columns": sizes, "tile_rows": sizes, "tasks": (1, 2, 4, 8)},
        fits=lambda t: cube_tile_fits(t.tile_rows, t.tile_columns, itemsize, t.l1_kb),
        small=CubeTiling(third, sixth, 2, ceil_div(width, 6 * sixth)),
    )


def cube_tile_fits(tile_rows: int, tile_columns: int, itemsize: int, l1_kb: int) -> bool:
    align = _alignment(itemsize)
    return (
        tile_rows % align == tile_columns % align == 0
        and max(tile_rows, tile_columns) <= _WIDEST
        and tile_rows * tile_columns * 4 <= chip.L0_RESULT_BYTES
        and 2 * chip.L0_OPERAND_BYTES <= l1_kb * chip.KB <= L1_KB * chip.KB
    )


def cube_tilings(rows: int, products: Sequence[Product], itemsize: int, rows_vary: bool = True) -> Tilings:
    """A tiling for each of one kernel's products. They agree in `tile_rows`.

    Loads bound a product. A square tile loads the least for its work, but only tiles that come out even among the
    cores keep them all busy. So the rule tries every size, and counts what the busiest core loads.
    If the rows vary from call to call, as tokens do, it chooses among fewer tilings, to save compiles.
    """
    problem = tuple(products), itemsize, chip.current().cube_cores
    choices = _few_tilings(*problem) if rows_vary else _best_tilings(*problem)
    return min(choices, key=lambda tilings: _cost(tilings, rows, *problem))


def _cost(tilings: Tilings, rows: int, products: tuple[Product, ...], itemsize: int, cores: int) -> int:
    return sum(_busiest_core(t, rows, p, itemsize, cores) for t, p in zip(tilings, products, strict=True))


@functools.lru_cache(maxsize=256)
def _few_tilings(products: tuple[Product, ...], itemsize: int, cores: int) -> list[Tilings]:
    """From the fewest rows up, the tiling that is good enough for the longest run of row counts, and so on."""
    choices = _best_tilings(products, itemsize, cores)
    costs = {(t, rows): _cost(t, rows, products, itemsize, cores) for t in choices for rows in _ROW_COUNTS}
    limits = {rows: _good_enough(min(costs[t, rows] for t in choices), rows) for rows in _ROW_COUNTS}

    def merit(tilings: Tilings) -> tuple[int, float]:
        served = list(itertools.takewhile(lambda rows: costs[tilings, rows] <= limits[rows], left))
        return len(served), -sum(costs[tilings, rows] / limits[rows] for rows in served)

    chosen, left = [], list(_ROW_COUNTS)
    while left:
        chosen.append(max(choices, key=merit))
        left = left[merit(chosen[-1])[0] :]
    return chosen


def _good_enough(least_cost: int, rows: int) -> float:
    if rows == _ROW_COUNTS[0]:
        return least_cost + _DECODING_COST_LOST
    return least_cost + max(_COST_LOST, least_cost * (_SHARE_LOST if rows < _LONG_ROWS else _LONG_SHARE_LOST))


@functools.lru_cache(maxsize=256)
def _best_tilings(products: tuple[Product, ...], itemsize: int, cores: int) -> list[Tilings]:
    sizes = range(_alignment(itemsize), _WIDEST + 1, _alignment(itemsize))

    def best_for(rows: int, tile_rows: int, product: Product) -> tuple[int, CubeTiling]:
        # A product that waits for another has short tasks, so that those that are ready fill the gaps.
        merges = range(1, _MOST_MERGED + 1 if product is products[0] else 2)
        widths = [n for n in sizes if cube_tile_fits(tile_rows, n, itemsize, L1_KB)]
        width = round_up(product[1], sizes[0])
        tilings = [CubeTiling(tile_rows, n, m, 1) for m in merges for n in widths if n * max(m - 1, 1) <= width]
        return min(((_busiest_core(t, rows, product, itemsize, cores), t) for t in tilings), key=lambda pair: pair[0])

    def best(rows: int) -> Tilings:
        heights = [m for m in sizes if rows // 4 <= m < rows + sizes[0] or 128 <= m <= rows]
        choices = [[best_for(rows, tile_rows, product) for product in products] for tile_rows in heights]
        chosen = min(choices, key=lambda choice: sum(cost for cost, _ in choice))
        return tuple(_in_equal_blocks(t, p, itemsize) for (_, t), p in zip(chosen, products, strict=True))

    return [best(rows) for rows in _ROW_COUNTS]


def _busiest_core(tiling: CubeTiling, rows: int, product: Product, itemsize: int, cores: int) -> int:
    depth, width, copies = product
    tasks = ceil_div(rows, tiling.rows) * ceil_div(width, tiling.tile_columns * tiling.merge) * copies
    tile = _tile_cost(tiling.tile_rows, tiling.tile_columns, depth, itemsize)
    return ceil_div(tasks, cores) * (tiling.merge * tile + _TASK_COST)


@functools.lru_cache(maxsize=1024)
def _tile_cost(tile_rows: int, tile_columns: int, depth: int, itemsize: int) -> int:
    _, left, right = cube_depths(tile_rows, tile_columns, depth, itemsize, L1_KB)
    loads = ceil_div(depth, left) + ceil_div(depth, right)
    return (tile_rows + tile_columns) * depth * itemsize + loads * _LOAD_COST


def _in_equal_blocks(tiling: CubeTiling, product: Product, itemsize: int) -> CubeTiling:
    depth, width, _ = product
    step = cube_depths(tiling.tile_rows, tiling.tile_columns, depth, itemsize, L1_KB)[0]
    most = min(_MOST_STEPS // (ceil_div(depth, step) * tiling.merge), _MOST_RESULTS // (tiling.rows * tiling.columns))
    in_a_row = ceil_div(width, tiling.columns)
    return dataclasses.replace(tiling, tasks=max((n for n in range(1, most + 1) if in_a_row % n == 0), default=1))


def _alignment(itemsize: int) -> int:
    """The cube unit multiplies in squares of 16, and no side of a tile is less than 32 bytes."""
    return max(16, chip.ALIGN_BYTES // itemsize)
