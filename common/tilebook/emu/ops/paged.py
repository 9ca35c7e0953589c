"""pypto.experimental's gathers, which read the rows of a paged cache through a page table."""

from tilebook.emu.ops.base import operation, read, spread
from tilebook.emu.ops.indexing import checked_indices, whole_along
from tilebook.emu.ops.views import view
from tilebook.emu.tile import Tile


def _gather_rows(cache: Tile, tokens: Tile, table: Tile, page_size: int, width: int) -> Tile:
    if (cache.dim, tokens.dim, table.dim) != (2, 2, 2) or tokens.static[0] != 1 or table.static[0] != 1:
        raise ValueError("it takes a cache of [rows, width], indices of [1, n] and a page table of [1, pages]")
    if width > cache.static[1]:
        raise ValueError(f"it cannot take {width} elements from rows of {cache.static[1]}")
    if cache.window:  # a view gives only the address of the first row
        argument, (first, columns) = cache.window
        cache = view(argument, [argument.static[0] - first.start, cache.static[1]], [first.start, columns.start])
    read(cache, tuple(map(slice, (0, 0), cache.static)))
    read(tokens)
    read(table)
    cache, table = whole_along(cache, 0), whole_along(table, 1)
    if not tokens.data.numel():
        return Tile(cache.data[:0, :width], (tokens.static[1], width))
    token = checked_indices(tokens, table.static[1] * page_size, "token")[0]
    page = token // page_size
    pages = Tile(table.data[0, page], None, spread([table, tokens], lambda entry, index: entry[0, page] | index[0]))
    rows = checked_indices(pages, -(-cache.static[0] // page_size), "page") * page_size + token % page_size
    rows = checked_indices(Tile(rows, None, pages.junk), cache.static[0], "row")
    junk = spread([cache, pages], lambda values, index: values[rows, :width] | index[:, None])
    return Tile(cache.data[rows, :width], (tokens.static[1], width), junk)


@operation("experimental.gather_in_ub", reads_all=False)
def gather_in_ub(cache: Tile, tokens: Tile, table: Tile, page_size: int, axis: int) -> Tile:
    if axis not in (-2, 0):
        raise ValueError(f"it gathers along axis -2, not {axis}")
    return _gather_rows(cache, tokens, table, page_size, cache.static[-1])


@operation("experimental.gather_in_l1", reads_all=False)
def gather_in_l1(
    cache: Tile, tokens: Tile, table: Tile, page_size: int, size: int, is_b_matrix: bool, is_trans: bool
) -> Tile:
    """The two flags say how the cube unit will take the rows. The matmul still does any transposing."""
    return _gather_rows(cache, tokens, table, page_size, size)
