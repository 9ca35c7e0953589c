"""Runs `python ARGUMENTS` in a fork of a process that has imported torch, which saves seconds each time."""

import atexit
import contextlib
import importlib
import multiprocessing
import os
import runpy
import sys
import tempfile
import traceback


def run(arguments, folder, env):
    """Returns the exit status, stdout and stderr."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "sympy"])
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        process = context.Process(target=_as_python, args=(arguments, folder, env, out.name, err.name))
        process.start()
        process.join()
        return process.exitcode, out.read(), err.read()


def _as_python(arguments, folder, env, *outputs):
    for number, name in enumerate(outputs, 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    atexit._clear()
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules.pop("sitecustomize", None)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("sitecustomize")
    sys.argv = arguments[1:] if arguments[0] in ("-c", "-m") else arguments
    try:
        if arguments[0] == "-c":
            exec(arguments[1], {"__name__": "__main__"})
        else:
            (runpy.run_module if arguments[0] == "-m" else runpy.run_path)(sys.argv[0], run_name="__main__")
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()
