"""What PyPTO's parser refuses, emu refuses first. `{refused|mended}` marks what differs, and `# <-` the line."""

import linecache
import os
import re
import textwrap
import warnings

import pypto
import pytest
import torch

from emu.support import load, run
from tilebook.emu import KernelFault, KernelWarning
from tilebook.hosting import host_kernels

X = torch.arange(32.0).view(4, 8)
TEMPLATE = """\
import dataclasses, functools, typing
import pypto
AXES = [pypto.DYNAMIC, pypto.STATIC]
{before}
@pypto.frontend.jit(runtime_options=dict(run_mode=pypto.RunMode.SIM))
def kernel({signature}:
    pypto.set_vec_tile_shapes(4, 8)
    t = x[0:4, :]
{body}
"""
SIGNATURE = "x: pypto.Tensor(AXES), out: pypto.Tensor(AXES))"
DOUBLE = "out[0:4, :] = t * 2.0"
LOOP = "for i in pypto.loop(4):\n    "
ROW = "out[i : i + 1, :] = x[{} : {} + 1, :] * 2.0".format


def case(body=DOUBLE, says="", before="", signature=SIGNATURE, kind="parser"):
    body = textwrap.indent(body if "out" in body else f"{body}\n{DOUBLE}", "    ")
    text = TEMPLATE.format(before=before, signature=signature, body=body)
    text = text if "# <-" in text else text.replace(f"{signature}:", f"{signature}:  # <-")
    refused, mended = (re.sub(r"\{([^{}|]*)\|([^{}|]*)\}", side, text) for side in (r"\1", r"\2"))
    return refused, mended, f":{text[: text.index('# <-')].count(chr(10)) + 1}: .*{says}.*\\[{kind}\\]"


CASES = {
    "return": case(f"{DOUBLE}\n{{return|pass}}  # <-", kind="rebound"),
    "return that is never reached": case("if False:\n    {return|pass}  # <-", kind="rebound"),
    "return annotation": case(signature=SIGNATURE + "{ -> None|}", says="return annotation"),
    "keyword-only parameter": case(signature=SIGNATURE[:-1] + ", {*, |}n=1)"),
    "shared annotation": case(
        signature="x: {ROWS|pypto.Tensor(AXES)}, out: ROWS)", before="ROWS = pypto.Tensor(AXES)", says="`x` and `out`"
    ),
    "while": case("{while|if} False:  # <-\n    pass", "`while`"),
    "break": case("for _ in range(1):\n    {break|pass}  # <-", "`break`"),
    "continue, only where it is reached": case("for n in range({2|1}):\n    if n == 1:\n        continue  # <-"),
    "with": case("{with pypto.options()|if True}:  # <-\n    pass", "`with`"),
    "import": case("{import math|pass}  # <-"),
    "def": case("{def helper()|if True}:  # <-\n    pass", "`def`"),
    "annotated variable": case("n{: int|} = 2  # <-"),
    "starred target": case("n, {*|}m = 1, 2  # <-"),
    "unpacked iterator": case("n, m = {|list}(map(abs, (1, 2)))  # <-"),
    "for with else": case("for _ in range(1):  # <-\n    pass\n{else|if True}:\n    pass"),
    "if on an int": case("if 3 % 2{| != 0}:  # <-\n    pass", "not int"),
    "if on pypto.cond": case(f"{LOOP}if {{pypto.cond|}}(i >= 0):  # <-\n        {ROW('i', 'i')}", "pypto.cond"),
    "for over pairs": case("for n, m in {|iter}([(1, 2), (3, 4), (5, 6)]):  # <-\n    pass"),
    "for over nothing": case("for n in {|iter}(range(0)):  # <-\n    pass", "empty"),
    "for over a dict": case("for n in {|iter}(dict(a=1)):  # <-\n    pass", "dict"),
    "generator that uses a variable": case("n = 2\nm = sum(k * {n|2} for k in range(n))  # <-", "`n`"),
    "lambda that uses pypto": case("out[0:4, :] = (lambda a: {pypto.add(a, a)|a + a})(t)  # <-", "`pypto`"),
    "call of a lambda": case(
        "out[0:4, :] = {twice|doubled}(t)  # <-", "`twice`", "twice = lambda a: a + a\ndef doubled(a): return a + a"
    ),
    "call of a partial": case(
        "out[0:4, :] = twice(t){| + 0.0}  # <-", "`twice`", "twice = functools.partial(pypto.mul, other=2.0)"
    ),
    "NamedTuple": case(
        "out[0:4, :] = t * SETTINGS.scale  # <-",
        "`scale`",
        "{|@dataclasses.dataclass}\nclass Settings({typing.NamedTuple|}):\n    scale: float\nSETTINGS = Settings(2.0)",
    ),
    "keyword to a nested function": case(
        "store(t, {result=|}out)  # <-",
        "by position",
        "@pypto.frontend.function\ndef store(a: pypto.Tensor(), result: pypto.Tensor()):\n    result[0:4, :] = a + a",
    ),
    "symbolic ternary": case(
        f"{LOOP}n = {{0 if i == 0 else i|pypto.max(i, 0)}}  # <-\n    {ROW('n', 'n')}", kind="symbolic"
    ),
    "symbolic and": case(f"{LOOP}if i >= 0{{ and i < 4|}}:  # <-\n        {ROW('i', 'i')}", kind="symbolic"),
    "symbolic not": case(f"{LOOP}if {{not i < 0|i >= 0}}:  # <-\n        {ROW('i', 'i')}", kind="symbolic"),
    "symbolic chain": case(f"{LOOP}if {{0 <= |}}i < 4:  # <-\n        {ROW('i', 'i')}", kind="symbolic"),
    "symbolic assert": case("assert x.shape[{0|1}] > 0  # <-", kind="symbolic"),
}


def pypto_parses(kernel):
    """In a child, since a refusal spoils PyPTO for the process."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        kernel._host_options = {"compile_stage": pypto.CompStage.TENSOR_GRAPH}
        kernel._run_with_cpu = lambda *_: os._exit(0)
        kernel(X, torch.empty_like(X))
    finally:
        os._exit(1)


@pytest.mark.parametrize("name", CASES)
def test_emu_refuses_by_line_what_pypto_refuses_and_both_take_its_twin(name, tmp_path, monkeypatch):
    *sources, says = CASES[name]
    refused, mended = (load(tmp_path, source) for source in sources)
    with pytest.raises(KernelFault, match=says + r"\n.*\nFix: \w"):
        run(refused, X, torch.empty_like(X))
    assert run(mended, X, out := torch.empty_like(X)) == []
    assert torch.equal(out, 2 * X)
    monkeypatch.chdir(tmp_path)
    assert (pypto_parses(refused), pypto_parses(mended)) == (False, True)


def test_a_script_for_a_later_release_is_not_held_to_this_parser(tmp_path):
    source = CASES["symbolic ternary"][0].replace("    t = x", "    while False:\n        pass\n    t = x")
    with pytest.warns(KernelWarning, match="needs PyPTO's master"), host_kernels():
        load(tmp_path, source.replace("pypto.frontend.jit", "pypto.jit"))(X, out := torch.empty_like(X))
    assert torch.equal(out, 2 * X)


def define(source, name, as_a_cell, monkeypatch):
    """A notebook keeps a cell's lines in linecache, under the name of a file that does not exist."""
    if as_a_cell:
        monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(keepends=True), name))
    exec(compile(source, name, "exec"), names := {"__name__": "__main__"})
    return names["kernel"]


@pytest.mark.parametrize("mode", ["emu", "sim"])
@pytest.mark.parametrize("name", ["<ipython-input-3-8c1f>", "/no/such/ipykernel_71/2490.py"])
def test_a_kernel_from_a_notebooks_cell_runs_and_its_faults_show_the_line(mode, name, monkeypatch):
    refused, mended, says = CASES["symbolic ternary"]
    with warnings.catch_warnings(), host_kernels(mode):
        warnings.simplefilter("error")
        define(mended, name, True, monkeypatch)(X, out := torch.empty_like(X))
        assert torch.equal(out, 2 * X)
        with pytest.raises(KernelFault, match=says + r"\n +n = 0 if i == 0"):
            define(refused, name, True, monkeypatch)(X, out)


def test_a_kernel_with_no_source_runs_with_a_warning(monkeypatch):
    kernel = define(CASES["symbolic and"][1], "<stdin>", False, monkeypatch)
    (warning,) = run(kernel, X, out := torch.empty_like(X))
    assert "source of kernel cannot be found" in str(warning) and torch.equal(out, 2 * X)
