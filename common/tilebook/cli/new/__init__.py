"""Start a new operator: a folder of its own, from a template or a sample, which passes at once.

Of a sample it copies the plain files. The places to edit are marked `# EDIT:`. Nothing is written if the folder
exists or the name cannot be used.
"""

import argparse
from pathlib import Path

from tilebook.cli.new import draft, guide
from tilebook.contract import catalog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the operator's name, such as rms_norm")
    parser.add_argument(
        "--from", dest="source", metavar="SAMPLE", help="a sample or a folder (default: a small elementwise operator)"
    )
    parser.add_argument(
        "--dir",
        metavar="PARENT",
        type=Path,
        help="where to make the folder (default: samples/ at a checkout's root, else here)",
    )
    parser.add_argument(
        "--fast", action="store_true", help="copy fast/ too; it must then be kept in step with the formula"
    )
    parser.add_argument(
        "--cuda", action="store_true", help="copy the Triton kernel too; it must then be kept in step with the formula"
    )


def run(args: argparse.Namespace) -> int:
    at_root = Path("samples").resolve() == catalog.shipped_folder()
    parent = args.dir.expanduser() if args.dir else Path("samples" if at_root else ".")
    sample = draft.of(args.name, args.source, args.cuda, args.fast)
    folder = draft.write(sample, parent, guide.readme(sample))
    print(guide.next_steps(sample, folder))
    return 0
