"""Measure a sample's cases: make one small change at a time to its PyPTO kernels, and see which run catches it.

    python3 scripts/mutate_kernels.py softmax my/own_sample --most 60

It runs in emu. Read the survivors that it lists: each either changes no result, or shows a case that is missing.
"""

import argparse
import ast
import collections
import math
import multiprocessing
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from tilebook.check import runner, selection
from tilebook.cli.export.text import Edit, Text
from tilebook.contract import catalog
from tilebook.runtime import backend_for

OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.Mult: "/", ast.Div: "*"}
RENAMED = {"maximum": "minimum", "minimum": "maximum", "amax": "amin", "min": "max", "max": "min", "sum": "amax"}
RENAMED |= {"gt": "ge", "ge": "gt", "lt": "le", "le": "lt", "eq": "ne", "ne": "eq"}
DROPPED = {"maximum", "minimum", "abs", "exp", "sqrt", "log", "round", "neg", "fillpad", "clip"}
LARGEST = 1_000_000  # elements of a case; the model-sized ones would take most of the time
SECONDS = 300
OUTCOMES = ("survived", "default run", "--all")


def changes(text: Text, node: ast.AST, counters: set[str]) -> Iterator[Edit]:
    def code(part: ast.expr) -> str:
        return f"({text.at(text.span(part))})"

    callee = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    if isinstance(node, ast.Raise) or "set_" in callee or callee == "merge_tiles":  # these decide speed alone
        return
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        yield *text.span(node), f"({code(node.left)} {OPERATORS[type(node.op)]} {code(node.right)})"
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        yield *text.span(node), code(node.operand)
    elif isinstance(node, ast.Constant) and isinstance(node.value, float):
        yield *text.span(node), repr(node.value * 2 or 1.0)
    elif isinstance(node, ast.Name) and node.id in counters and isinstance(node.ctx, ast.Load):
        yield *text.span(node), "0"
    elif isinstance(node, ast.If | ast.IfExp):
        yield *text.span(node.test), f"(not {code(node.test)})"
    elif isinstance(node, ast.Call) and callee.startswith("pypto."):
        name = callee.removeprefix("pypto.")
        if name in RENAMED:
            yield *text.span(node.func), f"pypto.{RENAMED[name]}"
        if name in DROPPED:
            yield *text.span(node), code(node.args[0])
        if name == "loop":
            stop = node.args[min(1, len(node.args) - 1)]
            yield *text.span(stop), f"{code(stop)} - 1"
        yield from (text.without_item(*text.span(k)) for k in node.keywords if k.arg == "valid_shape")
    for child in ast.iter_child_nodes(node):
        yield from changes(text, child, counters)


def mutants(folder: Path) -> Iterator[tuple[str, str, str]]:
    """Each one's file, its new source, and the changed line. Kernels and their helpers are the functions on tiles."""
    for file in catalog.files_of(folder, cuda=False)[1:]:
        text = Text(file.read_text(encoding="utf-8"))
        for function in text.tree.body:
            if isinstance(function, ast.FunctionDef) and "pypto." in ast.unparse(function.args):
                counters = {ast.unparse(loop.target) for loop in ast.walk(function) if isinstance(loop, ast.For)}
                for edit in (edit for statement in function.body for edit in changes(text, statement, counters)):
                    source, line = text.edited([edit]), text.data[: edit[0]].count(b"\n")
                    name = str(file.relative_to(folder))
                    yield name, source, f"{name}:{line + 1}: {source.splitlines()[line].strip()}"


def judge(folder: Path) -> None:
    """Exits with the index of the outcome."""
    operators = catalog.operators(folder)
    rest = [one for one in selection.checks(operators, "emu", everything=True) if math.prod(one.case.shape) <= LARGEST]
    rest.sort(key=lambda one: (one.case.dtypes.index(one.dtype), math.prod(one.case.shape)))
    for outcome, chosen in enumerate((selection.checks(operators, "emu"), rest), 1):
        for one in chosen:
            row = runner.check(*one, "emu", torch.device("cpu"))
            if not row["passed"] or any("padding" in note for note in row["notes"]):  # sim fails on that warning
                sys.exit(outcome)


def outcome_of(folder: Path, file: str, source: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, folder.name), ignore=shutil.ignore_patterns("__pycache__"))
        (copy / file).write_text(source, encoding="utf-8")
        process = multiprocessing.get_context("fork").Process(target=judge, args=(copy,))
        process.start()
        process.join(SECONDS)
        process.kill()
        process.join()
    return OUTCOMES[process.exitcode] if process.exitcode in (0, 1, 2) else "no verdict"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME|DIR", help="default: every sample")
    parser.add_argument("--most", type=int, default=40, help="mutants of each sample, drawn at random (default: 40)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # a fork cannot use its parent's threads
    backend_for("emu").prepare()
    for folder in [folder for name in args.names for folder, _ in catalog.resolve(name)] or catalog.all_samples():
        if outcome_of(folder, "spec.py", (folder / "spec.py").read_text(encoding="utf-8")) != "survived":
            sys.exit(f"{folder} fails as it is. Make it pass `tilebook check --all --run_mode emu` first.")
        found, counts = list(mutants(folder)), collections.Counter[str]()
        for file, source, line in random.Random(args.seed).sample(found, min(args.most, len(found))):
            counts[outcome := outcome_of(folder, file, source)] += 1
            if outcome != "default run":
                print(f"  {outcome}: {line}", flush=True)
        print(f"{folder.name}: {counts.total()} of {len(found)} mutants: {dict(counts.most_common())}", flush=True)


if __name__ == "__main__":
    main()
