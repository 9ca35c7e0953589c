"""Write a sample as one Python file that needs only torch and pypto.

It holds the kernels, the tiling rules with your tuned tilings, and a function to call for each operator. Before it
is written, it passes the sample's quick cases in emu.
"""

import argparse
import os
from pathlib import Path

from tilebook import runtime
from tilebook.cli import options
from tilebook.contract import catalog, layout
from tilebook.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME|DIR", help="an operator, a sample or a folder")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=options.output_file, help="default: NAME_pypto.py here; - is stdout"
    )
    parser.add_argument("--force", action="store_true", help="overwrite the file if it exists")
    parser.add_argument("--plain", action="store_true", help="leave fast/ out: shorter, and right for every input")
    parser.add_argument("--forward-only", action="store_true", help="leave the backward out; a gradient then raises")
    parser.add_argument("--chip", help="the chip to tile for, such as 910B3 (default: the one that you tuned on)")


def run(args: argparse.Namespace) -> int:
    runtime.backend_for("emu")

    from tilebook import report
    from tilebook.cli.export import function, program, proof, tunings
    from tilebook.pytorch.registry import identifier

    operators = catalog.select(args.name)
    if len({operator.folder for operator in operators}) > 1:
        raise SetupError(f"{args.name} holds several samples. Name one of them.")
    title = operators[0].name if len(operators) == 1 else operators[0].folder.name
    target = args.output or options.output_file(f"{identifier(title)}_pypto.py")
    if target != "-" and os.path.lexists(target) and not args.force:
        raise SetupError(f"{target} exists, and was left as it is. Name another file with -o, or add --force.")
    if target != "-" and Path(target).resolve() in layout.files_of(operators[0].folder):
        raise SetupError(f"{target} is one of the sample's own files. Name another file with -o.")

    exported = [function.plan(catalog.plain(op) if args.plain else op, not args.forward_only) for op in operators]
    text, tuned = program.write(exported, tunings.chip_for(operators, args.chip))
    cases = proof.run(text, exported)
    report.write(target, text.rstrip("\n"))
    names = ", ".join(identifier(operator.name) for operator in operators)
    report.console(target).print(
        f"Wrote {target} with {names}: {len(text.splitlines())} lines, {tuned} tuned tilings. "
        f"It passed {cases} cases in emu.",
        *map(str, exported),
        sep="\n",
    )
    return 0
