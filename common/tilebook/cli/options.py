"""The flags that several commands share."""

import argparse
import logging
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from tilebook import files, runtime
from tilebook.tiling import chip

if TYPE_CHECKING:
    import torch

    from tilebook.runtime.backend import Backend


def add_run_mode(
    parser: argparse.ArgumentParser, choices: tuple[str, ...], help: str, default: str | None = None
) -> None:
    parser.add_argument("--run_mode", "--run-mode", type=str.lower, choices=choices, default=default, help=help)


def add_target(parser: argparse.ArgumentParser, run_modes: tuple[str, ...] = runtime.MODES) -> None:
    add_run_mode(parser, run_modes, "where the kernel runs (default: npu on an NPU box, else sim)")
    parser.add_argument("--shape", help="a shape of your own, such as 2048x2048; for ffn, TOKENSxHIDDENxINNER")
    parser.add_argument("--dtype", help="fp32, fp16, bf16, ...")
    parser.add_argument(
        "--set", metavar="NAME=VALUE", type=setting, action="append", default=[], help="an argument, such as dim=1"
    )
    parser.add_argument("--chip", help=f"on the host, the chip to tile for: {', '.join(chip.CUBE_CORES_OF)}")
    parser.add_argument("--json", metavar="FILE", type=output_file, help="write the rows as JSON; - is stdout")
    parser.add_argument(
        "--keep-output",
        "--keep_output",
        metavar="DIR",
        type=output_folder,
        help="keep what PyPTO's compiler writes, in DIR",
    )


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--list", action="store_true", help="list the cases, and run nothing")
    parser.add_argument(
        "--all", action="store_true", help="every case in every dtype; in sim, also the benchmarks' shapes"
    )
    parser.add_argument(
        "--relative-errors", "--relative_errors", action="store_true", help="add MERE and MARE to the table"
    )
    parser.add_argument("--seed", metavar="N", type=seed, default=0, help="for the random inputs (default: 0)")
    parser.add_argument("--pdb", action="store_true", help="start Python's debugger on each case that fails")


def add_timed_cases(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--case", action="append", default=[], help="a case of the spec's; give it again for another")
    parser.add_argument("--backward", action="store_true", help="the backward kernels, in place of the forward ones")


def output_file(text: str) -> str:
    """Refuses now, not after a long run, a file that cannot be written."""
    path = Path(text)
    places = [path] * path.exists() + [path.resolve().parent] * (not files.is_stream(path))
    if text != "-" and (path.is_dir() or not all(os.access(place, os.W_OK) for place in places)):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: name a file in a writable folder that exists")
    return text


def output_folder(text: str) -> str:
    nearest = next(path for path in (Path(text), *Path(text).absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{str(nearest)!r} is no writable folder: name one, or one that can be made")
    return text


def setting(text: str) -> str:
    name, _, value = text.partition("=")
    if not (name.strip().isidentifier() and value.strip()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as dim=1, got {text!r}")
    return text


def seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**32):  # PyTorch's CPU generator ignores the higher bits
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 to {2**32 - 1}, got {text!r}")
    return int(text)


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")


def start(args: argparse.Namespace) -> tuple["torch.device", str]:
    """Settle `args.run_mode` and check that it can run here. Returns its device and description."""
    return settle(args).prepare()


def settle(args: argparse.Namespace) -> "Backend":
    """Settle `args.run_mode`, and load it without opening a device."""
    logging.basicConfig(level=logging.WARNING, force=True)  # importing pypto turns on DEBUG for every library
    args.run_mode = args.run_mode or runtime.default_mode()
    if args.chip:
        chip.named(args.chip)
        os.environ[chip.VARIABLE] = args.chip  # the processes that this one starts follow it too
    if args.keep_output:
        os.environ["TILEBOOK_KEEP_OUTPUT"] = os.path.abspath(args.keep_output)
    return runtime.backend_for(args.run_mode)
