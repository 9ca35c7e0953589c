"""Prints docs/operations.md: `python3 scripts/operations_page.py > docs/operations.md`.

The signatures are the installed PyPTO's, the dtypes are the rules that `sim` enforces, and the uses are read from the
samples. Only the words are written here.
"""

import inspect
import re
from pathlib import Path
from typing import NamedTuple

import pypto

from tilebook.ascend import rules

HEAD = """\
# PyPTO's operations

These are the operations of PyPTO 0.2.0 for Atlas A2 and A3. Most are methods of a tensor too, and the arithmetic and
comparisons have operators. The dtypes are those of the chip's instruction, as [`sim`](sim.md#the-chips-rules)
enforces them. PyPTO may refuse more of them, and wraps bf16 arithmetic in casts to fp32. No dtypes are given where
PyPTO builds an operation from others. A word in brackets is the [kind of fault](faults.md) that `emu` reports.

[operations_page.py](../scripts/operations_page.py) makes this page, so edit that."""


class Row(NamedTuple):
    names: str
    does: str
    instruction: str = ""  # its name in `rules`
    trap: str = ""


OVERWRITES = "It can overwrite its operand."
SECTIONS = {
    "Blocks and layout": [
        Row("view", "A block of a tensor, at an offset.", "TLoad", "Give a tail its `valid_shape` [bounds]."),
        Row("assemble", "`assemble(block, offsets, out)` stores a block.", "TStore", "Two writes race [overlap]."),
        Row("reshape unsqueeze", "The same elements in another shape.", "", "A partial `valid_shape` packs them."),
        Row("transpose", "Swaps two axes.", "TTrans"),
        Row("concat", "Joins tensors along an axis.", "", "It claims every row of a tail [padding]."),
        Row("clone", "A copy."),
        Row("expand_clone", "Repeats an axis of size 1.", "Tbrcb", "Give a tail its `valid_shape` [padding]."),
        Row("pad", "Adds rows or columns at the end.", "TPad", "Only 0 and ±inf fill it [pad-value]."),
        Row("fillpad", "Fills what lies beyond the valid shape.", "TFillPad"),
        Row("cast", "Another dtype. See [the casts](#casts).", "", "To an integer, with no mode, it truncates."),
    ],
    "Making tensors": [
        Row("full zeros ones", "One value throughout.", "TVecDup", "It claims the whole tile [padding]."),
        Row("arange", "As Python's `range`.", "TRange", "A fractional step drifts [arange-step]."),
        Row("one_hot", "A row for each index, with a 1 at it."),
    ],
    "Arithmetic": [
        Row("add sub mul", "With a tensor or a number.", "TAdd", "A broadcast goes along one axis [operands]."),
        Row("div", "With a tensor or a number.", "TDiv", "`number / tensor` is coarse [reciprocal]."),
        Row("maximum minimum clip", "Element by element.", "TMax"),
        Row("neg relu", "As in PyTorch.", "TMulS"),
        Row("abs exp log sqrt", "As in PyTorch.", "TExp"),
        Row("rsqrt reciprocal", "Quick approximations.", "TRsqrt", "They are coarse. Divide two tensors."),
        Row("exp2 expm1", "As in PyTorch.", "TExp2"),
        Row("log2 log10 log1p cbrt", "As in PyTorch."),
        Row("sin cos", "Polynomials, right to about 2e-6."),
        Row("pow", "With a tensor or a number.", "TPow"),
        Row("hypot", "As in PyTorch.", "THypot", "Both operands must lie in tiles of one shape."),
        Row("expand_exp_dif", "`exp(input - other)`, with `other` a row or a column.", "TExpandExpDif"),
        Row("lrelu prelu", "Leaky ReLU, with one slope or several.", "TLReLU", "Keep to fp32 [lrelu-slope]."),
        Row("ceil floor trunc", "As in PyTorch.", "TCeil"),
        Row("round", "To even.", "TRound", OVERWRITES),
        Row("sign", "As in PyTorch.", "TSign"),
        Row("copysign", "As in PyTorch.", "TCopysign", OVERWRITES),
        Row("fmod", "The remainder with the dividend's sign.", "TMod"),
        Row("remainder", "The remainder with the divisor's sign.", "TRemainder"),
        Row("gcd ceil_div", "Of integers."),
        Row("bitwise_and", "Bit by bit.", "TBitwiseAnd"),
        Row("bitwise_or bitwise_xor bitwise_not", "Bit by bit.", "TBitwiseOr"),
        Row("bitwise_left_shift bitwise_right_shift", "By a tensor or a number.", "TBitlshift"),
        Row("sigmoid softmax rms_norm", "As in PyTorch.", "", "Use them on whole tiles only [padding]."),
    ],
    "Comparing and choosing": [
        Row("eq ne lt le gt ge greater", "Gives bool.", "TCompare", "int32 tests only equality [int-compare]."),
        Row("where", "Chooses by a bool tensor.", "TWhereTT", "Beside fp16, wrap a number [where-scalar]."),
        Row("logical_and", "Gives bool.", "TLogicalAnd"),
        Row("logical_not", "Gives bool.", "TLogicalNot"),
        Row("signbit", "Gives bool.", "TSignbit"),
        Row("isfinite", "Gives bool.", "", f"{OVERWRITES} It tests fp32 as fp16."),
        Row("tril triu", "Zeroes one side of a diagonal.", "TTriUL", "The cost model cannot run them."),
    ],
    "Along an axis": [
        Row("sum prod", "Reduces one axis.", "TRowSumSingle", "Sum in fp32 [sum-dtype]."),
        Row("amax amin", "Reduces one axis.", "TRowMaxSingle", "Under `combine_axis`, a width of 1 is wrong."),
        Row("var", "The variance.", "", "Use it on whole tiles only."),
        Row("cumsum", "Running sums.", "TCumSum", "In PyPTO 9.1 it overwrites its operand."),
        Row("topk argsort", "As in PyTorch.", "TBitSort", "Ties come in no promised order."),
        Row("sort32 mrgsort", "Sorts runs of 32 into pairs of value and index; merges such runs.", "TMrgSort"),
    ],
    "By index": [
        Row("gather", "An element for each index.", "TgatherElement", "It is a scalar loop, so it is slow."),
        Row("index_select", "A slice for each index.", "Tgather", "The chip checks no index [bounds]."),
        Row("gathermask", "Every second or fourth column.", "TVecDup", "The cost model cannot run it."),
        Row("scatter scatter_", "Writes an element for each index.", "", "Give each task one tile."),
        Row("index_add index_add_", "Adds a slice for each index.", "TIndexAdd"),
        Row("index_put_", "Writes a slice for each index.", "TIndexPut", "The target must be in memory."),
        Row("scatter_update", "Writes rows of a cache by slot.", "TIndexOutcast", "Iterations then take turns."),
    ],
    "On the cube": [
        Row("matmul", "A product, with an optional bias or scale.", "TMatmul", "Set the cube's tile shapes first."),
    ],
    "Symbolic scalars and debugging": [
        Row("min max", "Of two symbolic scalars or ints.", "", "Python's own do not take them [symbolic]."),
        Row("pass_verify_print pass_verify_save", "For PyPTO's own verifier. In `emu`, use `print`."),
    ],
}


def signature(name: str) -> str:
    parameters = inspect.signature(getattr(pypto, name)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return f"`{name}{bare}`"


def dtypes(instruction: str) -> str:
    taken = {"": [], "TMatmul": list(rules.SUMS)} | rules.RESULTS | rules.SOURCES
    return ", ".join(taken[instruction])


def use(names: list[str]) -> str:
    """A link to the first sample, in the README's order, whose plain files call one of them."""
    root = Path(__file__).parents[1]
    for sample in re.findall(r"\]\(samples/(\w+)/README.md\)", (root / "README.md").read_text()):
        source = "".join(file.read_text() for file in (root / "samples" / sample).glob("*.py"))
        if re.search(rf"\bpypto\.({'|'.join(names)})\(", source):
            return f"[{sample}](../samples/{sample}/README.md)"
    return ""


def page() -> str:
    parts = [HEAD]
    for title, rows in SECTIONS.items():
        lines = [f"## {title}\n", "| operation | what it does | dtypes | trap | used in |", "|---|---|---|---|---|"]
        for row in rows:
            names = row.names.split()
            cells = "<br>".join(map(signature, names)), row.does, dtypes(row.instruction), row.trap, use(names)
            lines.append(f"| {' | '.join(cells)} |")
        parts.append("\n".join(lines))
    casts = [f"| {source} | {', '.join(each for each in to if each != source)} |" for source, to in rules.CASTS.items()]
    parts.append("\n".join(["## Casts\n", "Any other takes two steps.\n", "| from | to |", "|---|---|", *casts]))
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
