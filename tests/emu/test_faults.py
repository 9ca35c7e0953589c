"""Each fault and warning: a kernel that has it, and its mended twin.

`{faulty|mended}` marks what differs between the two, and `# <-` the line that must be named.
"""

import re
import textwrap
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch

from emu.support import ROWS, load, on_chip, run
from tilebook import emu, hosting
from tilebook.emu import KernelFault, KernelWarning, policy
from tilebook.hosting import host_kernels

X = torch.arange(1.0, 81).reshape(10, 8) / 16
TEMPLATE = """\
import pypto
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT32
{before}
@pypto.frontend.jit
def kernel(x: {rows}, out: {rows}):{mark}
    pypto.set_vec_tile_shapes(4, 8)
    pypto.set_cube_tile_shapes([16, 16], [16, 16], [16, 16])
    n = x.shape[0]
{body}
"""
LOOP = "for i in pypto.loop((n + 3) // 4):"
TAIL = "t = pypto.view(x, [4, 8], [i * 4, 0], valid_shape=[(n - i * 4).min(4), 8])"


class Case(NamedTuple):
    kind: str
    body: str
    wanted: Any
    before: str = ""
    says: str = ""

    def source(self, mended):
        body = textwrap.indent(textwrap.dedent(self.body).strip(), "    ").replace("LOOP", LOOP).replace("TAIL", TAIL)
        mark = "" if "# <-" in body + self.before else "  # <-"
        text = TEMPLATE.format(before=textwrap.dedent(self.before), rows=ROWS, body=body, mark=mark)
        return re.sub(r"\{([^{}|]*)\|([^{}|]*)\}", r"\2" if mended else r"\1", text)

    @property
    def line(self):
        return 1 + next(n for n, line in enumerate(self.source(False).splitlines()) if "# <-" in line)


def whole(kind, expression, wanted, **more):
    """A case that is one expression of `t`, which is all of x."""
    return Case(kind, f"t = x[0:10, :]\nout[:] = {expression}  # <-", wanted, **more)


FAULTS = {
    "dropped tail": Case(
        "unwritten",
        """
        for i in pypto.loop({n // 4|(n + 3) // 4}):
            TAIL
            pypto.assemble(t + 1.0, [i * 4, 0], out)  # <-
        """,
        X + 1,
        says=r"16 of the 80 elements of `out` were never written; the first is \[8, 0\]",
    ),
    "loop of no iterations": Case(
        "unwritten",
        """
        for i in pypto.loop({n // 16|(n + 15) // 16}):
            pypto.assemble(pypto.view(x, [16, 8], [i * 16, 0]) + 1.0, [i * 16, 0], out)
        """,
        X + 1,
        says="80 of the 80 elements of `out`",
    ),
    "nothing stored": Case("unwritten", "{t|out[:]} = x[0:10, :] + 1.0", X + 1),
    "view past the end": Case(
        "bounds",
        """
        LOOP
            t = pypto.view(x, [4, 8], [i * 4, 0], valid_shape=[{4|(n - i * 4).min(4)}, 8])  # <-
            pypto.assemble(t + 1.0, [i * 4, 0], out)
        """,
        X + 1,
        says=r"\[8:12, 0:8\] of `x`",
    ),
    "negative valid shape": Case(
        "bounds",
        """
        for i in pypto.loop(4):
            t = pypto.view(x, [4, 8], [i * 4, 0], valid_shape=[(n - i * 4).min(4){|.max(0)}, 8])  # <-
            pypto.assemble(t + 1.0, [i * 4, 0], out)
        """,
        X + 1,
    ),
    "assemble past the end": Case(
        "bounds",
        """
        LOOP
            ones = pypto.full([4, 8], 1.0, DT_FP32{|, valid_shape=[(n - i * 4).min(4), 8]})
            pypto.assemble(ones, [i * 4, 0], out)  # <-
        """,
        torch.ones(10, 8),
        says=r"\[8:12, 0:8\] of `out`",
    ),
    "slice with no start": Case("bounds", "out[{|0}:4, :] = x[0:4, :]  # <-\nout[4:10, :] = x[4:10, :]", X),
    "loop that counts down": Case(
        "bounds",
        """
        for i in pypto.loop({9, -1, -1|10}):  # <-
            out[i : i + 1, :] = x[i : i + 1, :] + 1.0
        """,
        X + 1,
    ),
    "move of another shape": whole("bounds", "{t[:, 0:4]|t} + 1.0", X + 1),
    "index out of range": whole(
        "bounds", "pypto.gather(t, 1, pypto.full([10, 8], {8|7}, DT_INT32))", X[:, 7:].expand(10, 8)
    ),
    **{
        f"offset from data {name}": Case(
            "bounds",
            f"""
            table = pypto.full([1, 8], {{{page}|0}}, DT_INT32)
            {line}  # <-
            """,
            X + 1,
            says="comes from a tensor's values",
        )
        for name, page, line in [
            ("in a view", 1, "out[:] = pypto.view(x, [10, 8], [table[0, 0] * 10, 0]) + 1.0"),
            ("that is negative", -1, "out[:] = pypto.view(x, [10, 8], [table[0, 0], 0], valid_shape=[n, 8]) + 1.0"),
            ("in an assemble", 1, "pypto.assemble(x[0:10, :] + 1.0, [table[0, 0] * 10, 0], out)"),
        ]
    },
    "iterations overlap beside a carried sum": Case(
        "overlap",
        """
        total = pypto.zeros(5, 8)
        for i in pypto.loop(2):
            total[:] = total + 1.0
            pypto.assemble(x[i * 5 : i * 5 + 5, :] + 1.0, [{0|i * 5}, 0], out)  # <-
        """,
        X + 1,
    ),
    "carried sums of two outer iterations overlap": Case(
        "overlap",
        """
        for i in pypto.loop(2):
            total = pypto.zeros(5, 8)
            for j in pypto.loop(2):
                total[:] = total + x[i * 5 : i * 5 + 5, :]
                if pypto.is_loop_end(j):
                    pypto.assemble(total + 0.0, [{0|i * 5}, 0], out)  # <-
        """,
        2 * X,
    ),
    "padding in a sum": Case(
        "padding",
        """
        t = pypto.view(x, [16, 8], [0, 0], valid_shape=[n, 8])
        s = {pypto.full([16, 8], 1.0, DT_FP32) + t|t + 1.0}  # <-
        out[:] = x[0:10, :] + pypto.sum(s, 0, True)
        """,
        X + (X + 1).sum(0),
        says="That reaches `out`",
    ),
    "view wider than its source": Case(
        "padding",
        """
        t = pypto.view(x, [10, 8], [0, 0], valid_shape=[10, 5]) + 1.0
        out[:] = pypto.view({t|pypto.fillpad(t)}, [10, 8], [0, 0], valid_shape=[10, 8])  # <-
        """,
        torch.nn.functional.pad(X[:, :5] + 1, (0, 3)),
    ),
    "padding not masked": Case(
        "padding",
        """
        t = pypto.view(x, [10, 8], [0, 0], valid_shape=[10, 5]) + 1.0
        wide = pypto.view(t, [10, 8], [0, 0], valid_shape=[10, 8])  # <-
        column = pypto.expand_clone(pypto.reshape(pypto.arange(8.0), [1, 8]), [10, 8])
        out[:] = pypto.where(column < {6.0|5.0}, wide, 0.0)
        """,
        torch.nn.functional.pad(X[:, :5] + 1, (0, 3)),
        says="in 10 of 80 elements",
    ),
    "reshape of a tail": Case(
        "padding",
        """
        t = pypto.view(x, [16, 8], [0, 0], valid_shape=[n, 8])
        pypto.set_vec_tile_shapes(16, 8, 8)
        top = pypto.amax(pypto.reshape(t, [16, 1, 8]{|, valid_shape=[n, 1, 8]}), 0, True)  # <-
        row = pypto.reshape(top, [1, 8])
        pypto.set_vec_tile_shapes(16, 8)
        out[:] = x[0:10, :] + row
        """,
        X + X.amax(0),
    ),
    "valid shape lost with its loop body": Case(
        "padding",
        """
        total = pypto.tensor([16, 8], DT_FP32)
        for i in pypto.loop(2):
            total[:] = pypto.view(x, [16, 8], [0, 0], valid_shape=[n, 8]) + 1.0  # <-
        out[:] = x[0:10, :] + pypto.sum(pypto.view(total, [16, 8], [0, 0]{|, valid_shape=[n, 8]}), 0, True)
        """,
        X + (X + 1).sum(0),
    ),
    "concat of tails": Case(
        "padding",
        """
        a, b = pypto.view(x, [16, 4], [0, 0]), pypto.view(x, [16, 4], [0, 4])
        pypto.assemble(pypto.concat([a{|[0:10, :]}, b{|[0:10, :]}], 1), [0, 0], out)  # <-
        """,
        X,
    ),
    "padding along K": Case(
        "padding",
        """
        a = pypto.full([10, 16], 1.0, DT_FP32{|, valid_shape=[10, n]})
        out[:] = pypto.matmul(a, pypto.view(x, [16, 8], [0, 0], valid_shape=[n, 8]), DT_FP32)  # <-
        """,
        X.sum(0).expand(10, 8),
    ),
    "read of a blank tensor": Case(
        "uninitialised",
        """
        total = pypto.{tensor([10, 8], DT_FP32)|zeros(10, 8)}
        out[:] = total + x[0:10, :]  # <-
        """,
        X,
    ),
    "read of a half-written tensor": Case(
        "uninitialised",
        """
        temp = pypto.tensor([16, 8], DT_FP32)
        temp[0:{8|10}, :] = x[0:{8|10}, :] + 1.0
        doubled = temp[0:10, :] * 2.0  # <-
        out[:] = doubled + 0.0
        """,
        2 * X + 2,
        says="in 16 of 80 elements",
    ),
    "iterations overlap": Case(
        "overlap",
        """
        LOOP
            TAIL
            pypto.assemble(t + 1.0, [i * {3|4}, 0], out)  # <-
        """,
        X + 1,
        says=r"\[3:4, 0:8\] of `out`",
    ),
    "iterations overwrite": Case(
        "overlap",
        """
        for i in pypto.loop(2):
            for _ in pypto.loop(1{|, submit_before_loop=True}):
                out[0:10, :] = x[0:10, :] + pypto.cast(pypto.full([10, 8], i, DT_INT32), DT_FP32)  # <-
        """,
        X + 1,
    ),
    "output rebound": Case("rebound", "out{|[:]} = x[0:10, :] + 1.0  # <-", X + 1, says="`out = ...`"),
    "output rebound from itself": Case("rebound", "out{|[:]} = out[0:10, :] + x[0:10, :]  # <-", X - 7),
    "output rebound in a nested function": Case(
        "rebound",
        "increment(x[0:10, :], out)",
        X + 1,
        before="""
        @pypto.frontend.function
        def increment(a: pypto.Tensor(), result: pypto.Tensor()):
            result{|[:]} = a + 1.0  # <-
        """,
    ),
    "value returned": Case("rebound", "{return|out[:] =} x[0:10, :] + 1.0  # <-", X + 1),
    "write to a view": Case(
        "view-write", "{part = out[0:10, :]|}\n{part[:]|out[0:10, :]} = x[0:10, :] + 1.0  # <-", X + 1
    ),
    "temporary read between its assembles": Case(
        "cycle",
        """
        first, second = pypto.tensor([10, 8], DT_FP32), pypto.tensor([10, 8], DT_FP32)
        first[0:10, :] = x[0:10, :] + 1.0
        {first|second}[0:10, :] = first[0:10, :] * 2.0  # <-
        out[:] = {first|second} + 0.0
        """,
        2 * X + 2,
    ),
    "counter": Case(
        "python-state",
        """
        start = 0
        for i in pypto.loop(5):
            pypto.assemble(x[i * 2 : i * 2 + 2, :] + 1.0, [{start|i * 2}, 0], out)
            start += 2  # <-
        """,
        X + 1,
        says="`start` is carried",
    ),
    "counter used after the loop": Case(
        "python-state",
        """
        count = 0
        for i in {pypto.loop|range}(3):
            count = count + 1  # <-
        out[:] = x[0:10, :] * count
        """,
        3 * X,
    ),
    "tensor rebound across iterations": Case(
        "python-state",
        """
        total = pypto.zeros(10, 8)
        for i in pypto.loop(2):
            total{|[:]} = total + x[0:10, :]  # <-
        pypto.assemble(total, [0, 0], out)
        """,
        2 * X,
        says="`total` is carried",
    ),
    "tensor rebound under a condition": Case(
        "python-state",
        """
        total = pypto.tensor([10, 8], DT_FP32)
        for i in pypto.loop(3):
            if pypto.is_loop_begin(i):
                total{|[:]} = x[0:10, :] + 0.0
            else:
                total{|[:]} = total + x[0:10, :]  # <-
        pypto.assemble(total, [0, 0], out)
        """,
        3 * X,
    ),
    "list grown in a loop": Case(
        "python-state",
        """
        parts = []
        for i in {pypto.loop|range}(2):
            parts.append(x[i * 5 : i * 5 + 5, :] + 1.0)  # <-
        out[:] = pypto.concat(parts, 0)
        """,
        X + 1,
    ),
    "state hidden in a helper": Case(
        "python-state",
        """
        for i in pypto.loop(5):
            pypto.assemble(x[i * 2 : i * 2 + 2, :] + 1.0, [{next(STARTS)|i * 2}, 0], out)  # <-
        """,
        X + 1,
        before="STARTS = iter(range(0, 10, 2))",
    ),
    "range over a dynamic size": Case(
        "symbolic",
        """
        for i in {range|pypto.loop}(n):  # <-
            out[i : i + 1, :] = x[i : i + 1, :] + 1.0
        """,
        X + 1,
    ),
    "Python's min in a helper": Case(
        "symbolic",
        "out[:] = pypto.view(x, [10, 8], [0, 0], valid_shape=[clamped(n), 8]) + 1.0",
        X + 1,
        before="def clamped(n): return {|pypto.}min(n, 10)  # <-",
    ),
    "mixed dtypes": whole("operands", "t + pypto.ones(10, 8, dtype={DT_FP16|DT_FP32})", X + 1),
    "output of another dtype": whole("operands", "pypto.cast(t, {DT_FP16|DT_FP32})", X),
    "two-axis broadcast": whole("operands", "t + pypto.ones(1, {1|8})", X + 1),
    "comparison with an int": whole("operands", "pypto.where(t > 0{|.0}, t, 0.0)", X),
    "fillpad value": whole("operands", "pypto.fillpad(t, 'constant', {1.0|0.0})", X),
    "an error of PyTorch's": whole("operands", "t - pypto.amax(t, {2|1}, True)", X - X[:, 7:]),
}

WARNINGS = {
    "sigmoid of a tail": Case(
        "padding",
        """
        LOOP
            TAIL
            pypto.assemble({pypto.sigmoid(t) * t|t / (pypto.exp(-t) + 1.0)}, [i * 4, 0], out)  # <-
        """,
        X * X.sigmoid(),
    ),
    "accumulator wider than its tail": Case(
        "padding",
        """
        LOOP
            total = pypto.tensor([4, 8], DT_FP32)
            for j in pypto.loop(2):
                TAIL
                if pypto.is_loop_begin(j):
                    total[:] = t + 0.0
                else:
                    both = {total|pypto.view(total, [4, 8], [0, 0], valid_shape=t.valid_shape)} + t  # <-
                    pypto.assemble(both, [i * 4, 0], out)
        """,
        2 * X,
    ),
    "zeros times padding": Case(
        "padding",
        """
        a = pypto.full([10, 16], 1.0, DT_FP32, valid_shape=[10, n])
        b = pypto.view(x, [16, 8], [0, 0], valid_shape=[n, 8])
        out[:] = pypto.matmul(pypto.fillpad(a), {b|pypto.fillpad(b)}, DT_FP32)  # <-
        """,
        X.sum(0).expand(10, 8),
    ),
    "view outside the tensor": Case(
        "bounds",
        """
        for i in pypto.loop({n // 4 + 2|(n + 3) // 4}):
            pypto.assemble(pypto.view(x, [4, 8], [i * 4, 0]) + 1.0, [i * 4, 0], out)  # <-
        """,
        X + 1,
    ),
    "valid shape past the block": Case(
        "bounds",
        """
        LOOP
            t = pypto.view(x, [4, 8], [i * 4, 0], valid_shape=[(n - i * 4){|.min(4)}, 8])  # <-
            pypto.assemble(t + 1.0, [i * 4, 0], out)
        """,
        X + 1,
    ),
    "overlap of equal values": Case(
        "overlap",
        """
        for i in pypto.loop(2):
            start = i * {4|5}
            out[start : start + {6|5}, :] = x[start : start + {6|5}, :] + 1.0  # <-
        """,
        X + 1,
    ),
    "overlap in one loop body": Case(
        "overlap", "out[0:{6|5}, :] = x[0:{6|5}, :] + 1.0\nout[5:10, :] = x[5:10, :] + 1.0  # <-", X + 1
    ),
    "state changed by a helper": Case(
        "python-state",
        """
        steps = [0]
        for i in {pypto.loop|range}(3):  # <-
            count(steps)
        out[:] = x[0:10, :] * steps[0]
        """,
        3 * X,
        before="def count(steps): steps[0] += 1",
    ),
    "iteration reads an earlier one": Case(
        "loop-order",
        """
        out[0:1, :] = x[0:1, :] + 0.0
        for i in pypto.loop(1, n):
            for _ in pypto.loop(1{|, submit_before_loop=True}):
                total = out[i - 1 : i, :] + x[i : i + 1, :]  # <-
                for _ in pypto.loop(1):
                    out[i : i + 1, :] = total + 0.0
        """,
        X.cumsum(0),
    ),
    "later loop reads a dynamic tensor": Case(
        "loop-order",
        """
        temp = pypto.tensor([n, 8], DT_FP32)
        for i in pypto.loop(n):
            temp[i : i + 1, :] = x[i : i + 1, :] + 1.0
        for i in pypto.loop(n{|, submit_before_loop=True}):
            out[i : i + 1, :] = temp[i : i + 1, :] * 2.0  # <-
        """,
        2 * X + 2,
    ),
    "input restated in a loop": Case(
        "python-state",
        """
        LOOP
            {x|t} = pypto.view(x, [4, 8], [i * 4, 0])  # <-
            pypto.assemble({x|t} + 1.0, [i * 4, 0], out)
        """,
        X + 1,
    ),
    "result left in an input's name": Case(
        "rebound", "out[:] = x[0:10, :] + 1.0\n{x|unused} = x[0:10, :] * 2.0  # <-", X + 1
    ),
    "nested function shadows its caller": Case(
        "shadowed",
        """
        t = x[0:5, :] + 1.0
        store(x[5:10, :] + 1.0, out)  # <-
        out[0:5, :] = t
        """,
        X + 1,
        before="""
        @pypto.frontend.function
        def store({t|part}: pypto.Tensor(), out: pypto.Tensor()):
            out[5:10, :] = {t|part}
        """,
    ),
    "output reshaped in place": Case(
        "inplace-reshape",
        """
        target = {pypto.reshape(out, [n, 8], inplace=True)|out}
        target[0:10, :] = x[0:10, :] + 1.0  # <-
        """,
        X + 1,
    ),
    "value moved from another loop body": Case(
        "stale-move",
        """
        total = pypto.zeros(10, 8)
        for i in pypto.loop(2):
            total[:] = total + x[0:10, :]
        {out[:] = total|pypto.assemble(total, [0, 0], out)}  # <-
        """,
        2 * X,
    ),
    "whole dynamic tensor": Case("dynamic-operand", "out[:] = x{|[0:10, :]} + 1.0  # <-", X + 1),
    "reciprocal": whole("reciprocal", "{1.0|pypto.ones(10, 8)} / t", 1 / X),
    "int32 comparison": whole(
        "int-compare", "pypto.where(pypto.ones(10, 8, dtype={DT_INT32|DT_FP32}) > 0.0, t, 0.0)", X
    ),
    "bf16 comparison": whole("bf16-compare", "pypto.where(pypto.cast(t, {DT_BF16|DT_FP32}) > 0.0, t, 0.0)", X),
    "1-D reduction": whole("reduce-rank", "t + pypto.amax(x[{0|0:1}], -1, True).expand_clone([{|1, }8])", X + 0.5),
    "fp16 sum": whole(
        "sum-dtype",
        "t + pypto.cast(pypto.sum(pypto.ones(10, 8, dtype={DT_FP16|DT_FP32}), 1, True), DT_FP32)",
        X + 8,
    ),
    "where with a Python float": whole(
        "where-scalar",
        "pypto.cast(pypto.where(t > 0.0, pypto.cast(t, DT_FP16), {0.0|pypto.Element(DT_FP16, 0.0)}), DT_FP32)",
        X,
    ),
    "negative slope": whole("lrelu-slope", "pypto.lrelu(t, {-|}0.5)", X),
    "slope rounded to fp16": whole(
        "lrelu-slope", "pypto.cast(pypto.lrelu(pypto.cast(t, DT_FP16), 0.{1|5}), DT_FP32)", X
    ),
    "infinite scalar": whole("scalar-range", "pypto.maximum(t, t - {float('inf')|1e30})", X),
    "scalar too large for fp16": whole(
        "scalar-range", "pypto.maximum(t, pypto.cast(pypto.cast(t, DT_FP16) - {1e5|1e4}, DT_FP32))", X
    ),
    "pad value": whole("pad-value", "pypto.pad(t, [0, 8, 0, 0], 'constant', {1.0|0.0})[:, 0:8] + 0.0", X),
    "cast that the chip lacks": whole(
        "cast-pair", "pypto.cast(pypto.cast(pypto.cast(t, DT_FP16), {DT_BF16|DT_FP32}), DT_FP32)", X
    ),
    "fractional arange": whole(
        "arange-step", "t + {pypto.arange(0.0, 0.75, 0.1)|pypto.arange(0.0, 4.0, 0.5) * 0.2}", X + torch.arange(8) / 10
    ),
    "matmul operand too wide": Case(
        "matmul-axis",
        "out[:] = pypto.matmul(pypto.ones(10, {65536|65535})[:, 0:10], x[0:10, :], DT_FP32)  # <-",
        X.sum(0).expand(10, 8),
    ),
    "combine_axis with a column": Case(
        "combine-axis",
        """
        pypto.experimental.set_operation_options(combine_axis={True|False})
        out[:] = x[0:10, :] - x[0:10, 0:1]  # <-
        """,
        X - X[:, :1],
    ),
}

# Each works on the chip, though it looks like one of the above.
SOUND = {
    "temporary shared by inner loops": Case(
        "",
        """
        for i in pypto.loop(2):
            temp = pypto.tensor([5, 8], DT_FP32)
            for j in pypto.loop(5):
                temp[j : j + 1, :] = x[i * 5 + j : i * 5 + j + 1, :] + 1.0
            for k in pypto.loop(5):
                pypto.assemble(temp[k : k + 1, :] * 2.0, [i * 5 + k, 0], out)
        """,
        2 * X + 2,
    ),
    "recurrence in an input's name": Case(
        "", "for _ in range(2):\n    t = x[0:10, :] * 2.0\n    x = x[0:10, :] - 1.0\nout[:] = t", 2 * X - 2
    ),
    "temporary updated by a later loop": Case(
        "",
        """
        temp = pypto.tensor([10, 8], DT_FP32)
        temp[0:10, :] = x[0:10, :] + 1.0
        for i in pypto.loop(2):
            temp[i * 5 : i * 5 + 5, :] = temp[i * 5 : i * 5 + 5, :] * 2.0
        out[:] = temp + 0.0
        """,
        2 * X + 2,
    ),
    "bf16 sum": whole("", "t + pypto.cast(pypto.sum(pypto.ones(10, 8, dtype=DT_BF16), 1, True), DT_FP32)", X + 8),
    "int32 to fp16": whole("", "pypto.cast(pypto.cast(pypto.cast(t, DT_INT32), DT_FP16), DT_FP32)", X.floor()),
    "log as a method": whole("", "t.log()", X.log()),
    "matmul of a matmul": whole("", "t @ pypto.ones(8, 16) @ pypto.ones(16, 8)", 16 * X.sum(1, True).expand(10, 8)),
}


def call(case, mended, folder):
    out = torch.full((10, 8), -7.0)
    with host_kernels():
        load(folder, case.source(mended))(X.clone(), out)
    return out


def assert_names(found, case):
    assert (found.kind, found.site.line) == (case.kind, case.line), str(found)
    assert re.match(rf"\S+kernel_0.py:{case.line}: .*{case.says}.*\nFix: \w", str(found), re.DOTALL), str(found)


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_named_by_line(name, tmp_path):
    with pytest.raises(KernelFault) as caught:
        call(FAULTS[name], False, tmp_path)
    assert_names(caught.value, FAULTS[name])


@pytest.mark.parametrize("name", WARNINGS)
def test_unproven_harm_warns_once_and_the_kernel_runs_on(name, tmp_path):
    case = WARNINGS[name]
    with pytest.warns(KernelWarning) as caught:
        out = call(case, False, tmp_path)
    (warning,) = caught
    assert_names(warning.message, case)
    assert (warning.filename, warning.lineno) == warning.message.site
    torch.testing.assert_close(out, case.wanted)


@pytest.mark.parametrize("name", [*FAULTS, *WARNINGS, *SOUND])
def test_mended_twin_is_silent_and_right(name, tmp_path):
    case = (FAULTS | WARNINGS | SOUND)[name]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(call(case, True, tmp_path), case.wanted)


# PyPTO miscompiles an offset from a computed tensor, as sim says. An operand 65,535 wide takes a minute to compile.
NOT_COMPILED = ("offset from data", "matmul operand too wide")


@pytest.mark.parametrize("name", [name for name in FAULTS | WARNINGS if not name.startswith(NOT_COMPILED)])
def test_mended_twin_is_right_as_device_code_too(name, tmp_path):
    case, out = (FAULTS | WARNINGS)[name], torch.full((10, 8), -7.0)
    on_chip(load(tmp_path, case.source(True)), X.clone(), out)
    torch.testing.assert_close(out, case.wanted)


def test_submit_before_loop_does_not_order_its_own_iterations(tmp_path):
    case = Case("", "for i in pypto.loop(2, submit_before_loop=True):\n    out[:] = pypto.tril(x[0:10, :], i * 8)", X)
    with pytest.raises(KernelFault, match=r"waits only once.*\[overlap\]"):
        run(load(tmp_path, case.source(False)), X, torch.empty_like(X))
    with pytest.warns(KernelWarning, match="waits only once"):
        assert torch.equal(call(case, False, tmp_path), X)


def test_the_manual_lists_exactly_the_kinds_that_emu_reports():
    source = "".join(path.read_text() for room in (emu, hosting) for path in Path(room.__file__).parent.rglob("*.py"))
    manual = (Path(__file__).parents[2] / "docs" / "faults.md").read_text()
    listed = set(re.findall(r"^\| `([\w-]+)` \| (?:fault|warning|either|chip) ", manual, re.MULTILINE))
    assert listed == set(re.findall(r'\b(?:fault|fault_on_chip|warn)\(\s*"([\w-]+)"', source))
    assert set(policy.WARNING_KINDS) == set(re.findall(r'(?:warn|warning|fault_on_chip)\(\s*"([\w-]+)"', source))
    assert listed - {case.kind for case in (FAULTS | WARNINGS).values()} == {
        "argument",
        "aliasing",
        "race",
        "parser",
        "recompile",
        *("unroll", "temporaries", "scheduler"),
        "cache-key",
        "release",
    }


def copy_kernel(folder, annotation, extra=""):
    source = f"""
import pypto
@pypto.frontend.jit
def kernel(x: pypto.Tensor({annotation}), out: pypto.Tensor({annotation}){extra}):
    out[:] = x + x
"""
    return load(folder, source)


@pytest.mark.parametrize(
    ("annotation", "x", "says"),
    [
        ("", X.T, "`x` is not contiguous"),
        ("", X.numpy(), "`x` is a ndarray"),
        ("[], pypto.DT_FP16", X, "read the bytes as DT_FP16"),
        ("[], pypto.DT_INT32", X, "read the bytes as DT_INT32"),
        ("[4, 8]", X, "PyPTO believes the annotation"),
        ("", torch.zeros(1).expand(2**31), "2,147,483,648 elements"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_argument_that_pypto_would_misread_is_a_fault(annotation, x, says, tmp_path):
    with pytest.raises(KernelFault, match=rf"kernel_0.py:4: .*{says}.*\[argument\]"):
        run(copy_kernel(tmp_path, annotation), x, torch.empty(10, 8))


@pytest.mark.parametrize(
    ("annotation", "x", "says"),
    [
        ("", torch.tensor(2.0), "has 0 axes"),
        ("", torch.ones([1] * 6), "has 6 axes"),
        ("[80]", X, "its annotation says"),
        ("[pypto.STATIC, 4]", X, "its annotation says"),
        ("[], pypto.DT_INT8", torch.ones(2, 8, dtype=torch.uint8), "read the bytes as DT_INT8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_doubtful_argument_warns(annotation, x, says, tmp_path):
    out = torch.empty_like(x)
    (warning,) = run(copy_kernel(tmp_path, annotation), x, out)
    assert warning.kind == "argument" and says in str(warning)
    assert torch.equal(out, x + x)


def test_pyptos_own_check_of_annotations_runs_when_it_is_asked_for(tmp_path):
    source = "import pypto\n@pypto.frontend.jit(debug_options={'runtime_debug_mode': 3})\n"
    with pytest.raises(ValueError, match="does not match the shape"):
        run(load(tmp_path, source + "def kernel(x: pypto.Tensor([4, 8])): ..."), X)


def test_sound_arguments_are_silent(tmp_path):
    assert run(copy_kernel(tmp_path, "[10, 8], pypto.DT_FP32", ", n=(1, 'a')"), X, torch.empty(10, 8)) == []


def test_argument_that_is_never_mentioned_warns(tmp_path):
    (warning,) = run(copy_kernel(tmp_path, "", ", second: pypto.Tensor()"), X, *torch.empty(2, 10, 8))
    assert warning.kind == "unwritten" and "`second`" in str(warning)


def test_string_annotations_are_explained(tmp_path):
    source = "from __future__ import annotations\nimport pypto\n@pypto.frontend.jit\ndef kernel(x: pypto.Tensor()): ..."
    with pytest.raises(KernelFault, match="remove `from __future__ import annotations`"):
        run(load(tmp_path, source), X)


@pytest.mark.parametrize(("decorator", "kinds"), [("jit", ["cache-key"]), ("jit()", [])])
def test_closure_that_the_cache_key_misses_warns(decorator, kinds, tmp_path):
    source = f"""
import pypto
def make(scale):
    @pypto.frontend.{decorator}
    def scaled(x: pypto.Tensor(), out: pypto.Tensor()):
        out[:] = x * scale
    return scaled
kernel = make(3.0)
"""
    out = torch.empty(10, 8)
    assert [warning.kind for warning in run(load(tmp_path, source), X, out)] == kinds
    assert torch.equal(out, 3 * X)


def test_option_known_only_by_its_address_warns(tmp_path):
    class Config:
        rows = 4

    (warning,) = run(copy_kernel(tmp_path, "", ", config"), X, torch.empty(10, 8), Config())
    assert warning.kind == "cache-key"
