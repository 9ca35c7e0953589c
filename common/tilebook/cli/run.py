"""Run any PyPTO script or test suite, unmodified, with real values and no chip.

A stand-in NPU serves torch_npu and tensors on "npu:0". Everything after SCRIPT or MODULE goes to it, and its exit
status is kept. A fault in a kernel exits 1, even if the script catches it. So does an output that is still partly
unwritten when the script ends.
"""

import argparse
import atexit
import contextlib
import functools
import importlib.util
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tilebook.cli import options
from tilebook.errors import SetupError, TilebookError
from tilebook.runtime import backend_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION...] (SCRIPT | -m MODULE) [ARG...]"
    parser.allow_abbrev = False  # or a script's own `--run` would be refused as ambiguous
    explanation = "emu (the default) runs real sizes; sim runs the code that PyPTO generates for the chip"
    options.add_run_mode(parser, ("emu", "sim"), explanation, default="emu")
    add = parser.add_argument
    add("--allow-partial", "--allow_partial", action="store_true", help="accept outputs that are left partly unwritten")
    add("--ignore", action="append", default=[], metavar="KIND[,KIND]", help="silence the warnings of these kinds")
    add("--strict", action="store_true", help="make every other warning a fault")
    add("--no-npu", action="store_true", help="leave out the stand-in NPU: the script must pass CPU tensors")
    add("-m", dest="is_module", action="store_true", help="run a module, as in `-m pytest tests/`")
    add("argv", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG...]", help="as for python")


def run(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv:
        raise SetupError("name a script or a module: tilebook run SCRIPT [ARG...], or tilebook run -m pytest tests/")
    if not args.is_module and not Path(argv[0]).is_file():
        raise SetupError(f"there is no script at {argv[0]}.")
    from unittest import mock

    # A real torch_npu stays out.
    with mock.patch.dict(os.environ, {} if args.no_npu else {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}):
        backend_for(args.run_mode)
    from tilebook.hosting import host_kernels

    ignore = [kind for kinds in args.ignore for kind in kinds.split(",")]
    hosted = host_kernels(
        args.run_mode, allow_partial=args.allow_partial, ignore=ignore, strict=args.strict, lenient=False
    )
    try:
        with hosted as faults, _without_a_chip(args.run_mode, args.no_npu):
            with _exit_handlers_at_the_end():
                _run_as_main(argv, args.is_module)
            if faults:
                print("tilebook: the script carried on after a kernel failed.", file=sys.stderr)
                raise faults[0]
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


def _without_a_chip(run_mode: str, no_npu: bool) -> contextlib.AbstractContextManager[None]:
    from tilebook.hosting import standin

    absence = "--no-npu was given." if no_npu else standin.why_unavailable()
    about = f"There is no stand-in NPU: {absence}" if absence else "torch_npu and its devices are stand-ins."
    print(f"tilebook: no chip is in use; kernels run on the CPU in {run_mode} mode. {about}", file=sys.stderr)
    if absence:
        return contextlib.nullcontext()
    os.environ.setdefault("TILE_FWK_DEVICE_ID", "0")  # without it, PyPTO's examples run nothing and exit 0
    return standin.stand_in()


@contextlib.contextmanager
def _exit_handlers_at_the_end() -> Iterator[None]:
    """What the script gives to atexit runs while its kernels and the stand-in NPU still work."""
    from unittest import mock

    handlers: list[functools.partial[Any]] = []

    def register(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        handlers.append(functools.partial(function, *args, **kwargs))
        return function

    def unregister(function: Callable[..., Any], theirs: Callable[..., None] = atexit.unregister) -> None:
        handlers[:] = [handler for handler in handlers if handler.func != function]
        theirs(function)

    try:
        with mock.patch.multiple(atexit, register=register, unregister=unregister):
            yield
    finally:
        while handlers:
            try:
                handlers.pop()()
            except Exception:  # as Python treats it
                traceback.print_exc()


def _run_as_main(argv: list[str], is_module: bool) -> None:
    """As `python SCRIPT` or `python -m MODULE` would. Returns if it succeeds, however it says so."""
    saved = sys.argv, sys.path[:]
    sys.argv = list(argv)
    sys.path.insert(0, str(Path.cwd() if is_module else Path(argv[0]).resolve().parent))
    earlier = set(threading.enumerate())
    try:
        if is_module:
            _require_module(argv[0])
            runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(argv[0]).absolute()), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    finally:
        sys.argv, sys.path[:] = saved
    for thread in set(threading.enumerate()) - earlier:  # they may still call kernels
        if not thread.daemon and not thread.name.startswith("ThreadPoolExecutor"):  # an idle pool never ends
            thread.join()


def _require_module(name: str) -> None:
    package = name.partition(".")[0]
    if not (package and importlib.util.find_spec(package) and importlib.util.find_spec(name)):
        raise SetupError(f"there is no module named {name!r} in the current folder or in {sys.executable}.")


def _users_frames(error: BaseException) -> traceback.StackSummary:
    import torch

    from tilebook.emu.faults import PYPTO_FOLDER

    folders = Path(__file__).parents[1], Path(torch.__file__).parent / "_dynamo", Path(threading.__file__).parent
    ours = (*(f"{folder}/" for folder in folders), PYPTO_FOLDER, "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    return traceback.StackSummary.from_list([frame for frame in frames if not frame.filename.startswith(ours)])
