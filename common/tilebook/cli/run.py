"""Run any PyPTO script, unmodified, so that its kernels compute real values on CPU tensors.

Everything after SCRIPT goes to the script, and its exit status is kept. A fault in a kernel exits 1, even if the
script catches it. So does an output that is still partly unwritten when the script ends.
"""

import argparse
import runpy
import sys
import threading
import traceback
from pathlib import Path

from tilebook.cli import options
from tilebook.errors import SetupError, TilebookError
from tilebook.runtime import backend_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--run_mode {emu,sim}] [--allow-partial] SCRIPT [ARG...]"
    parser.allow_abbrev = False  # or a script's own `--run` would be refused as ambiguous
    explanation = "emu (the default) runs real sizes; sim uses PyPTO's own compiler and interpreter"
    options.add_run_mode(parser, ("emu", "sim"), explanation, default="emu")
    parser.add_argument(
        "--allow-partial", "--allow_partial", action="store_true", help="accept outputs that are left partly unwritten"
    )
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG...]", help="as for python")


def run(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv:
        raise SetupError("name a script: tilebook run SCRIPT [ARG...]")
    if not Path(argv[0]).is_file():
        raise SetupError(f"there is no script at {argv[0]}.")
    backend_for(args.run_mode)
    from tilebook.emu import host_kernels

    try:
        with host_kernels(args.run_mode, allow_partial=args.allow_partial) as failures:
            _run_as_main(argv)
            if failures:
                print("tilebook: the script carried on after a kernel failed.", file=sys.stderr)
                raise failures[0]
    except SystemExit as stop:
        if isinstance(stop.code, int):
            return stop.code
        print(stop.code, file=sys.stderr)
        return 1
    except TilebookError as error:
        if frames := _users_frames(error):
            print("Traceback (most recent call last):\n", *frames.format(), sep="", end="", file=sys.stderr)
        raise
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        return 1
    return 0


def _run_as_main(argv: list[str]) -> None:
    """As `python SCRIPT` would. Returns if the script succeeds, however it says so."""
    saved = sys.argv, sys.path[:]
    sys.argv = list(argv)
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    earlier = set(threading.enumerate())
    try:
        runpy.run_path(str(Path(argv[0]).absolute()), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    finally:
        sys.argv, sys.path[:] = saved
    for thread in set(threading.enumerate()) - earlier:  # they may still call kernels
        if not thread.daemon and not thread.name.startswith("ThreadPoolExecutor"):  # an idle pool never ends
            thread.join()


def _users_frames(error: BaseException) -> traceback.StackSummary:
    from tilebook.emu.faults import PYPTO_FOLDER

    ours = (str(Path(__file__).parents[1]) + "/", PYPTO_FOLDER, "<frozen", str(Path(threading.__file__).parent) + "/")
    frames = traceback.extract_tb(error.__traceback__)
    return traceback.StackSummary.from_list([frame for frame in frames if not frame.filename.startswith(ours)])
