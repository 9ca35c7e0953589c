"""Check, benchmark, tune and write PyPTO operators, with or without an NPU."""

import argparse
import importlib
from collections.abc import Sequence

from tilebook import __version__
from tilebook.errors import plainly

COMMANDS = ("check", "bench", "tune", "run", "new", "export", "doctor")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tilebook", description=__doc__, epilog="Exit status: 0 passed, 1 a check failed, 2 usage or environment."
    )
    parser.add_argument("--version", action="version", version=f"tilebook {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(command=module.run)
    return plainly(lambda: (args := parser.parse_args(argv)).command(args))
