"""CI has only PyPTO 0.2.0, so what keeps the samples the same on 9.1 is held in their source."""

import ast
from pathlib import Path

SAMPLES = Path(__file__).parents[2] / "samples"


def test_every_kernel_sets_the_option_whose_default_differs():
    kernels = {
        f"{path.relative_to(SAMPLES)}: {node.name}": ast.unparse(node)
        for path in SAMPLES.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and "pypto.frontend.jit" in "".join(map(ast.unparse, node.decorator_list))
    }
    assert len(kernels) > 40
    assert [name for name, source in kernels.items() if "combine_axis=" not in source] == []


def test_cumsum_gets_no_tile_that_could_be_used_again():
    operands = [
        node.args[0]
        for path in SAMPLES.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("pypto.cumsum", "pypto.cumprod")
    ]
    assert operands and all(isinstance(operand, ast.BinOp) for operand in operands)
