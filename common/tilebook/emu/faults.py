"""Faults and warnings, each pinned to the user's line."""

import contextlib
import linecache
import os
import sys
import traceback
from types import FrameType

import pypto

from tilebook.errors import KernelFault as KernelFault
from tilebook.errors import Site as Site

PYPTO_FOLDER = os.path.dirname(pypto.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_NOT_THE_USER = (*(os.path.join(_PACKAGE, room, "") for room in ("emu", "hosting")), PYPTO_FOLDER, contextlib.__file__)


class KernelWarning(UserWarning):
    """The kernel does something that may give wrong values on the chip. `kind` is its row in docs/faults.md."""

    kind: str
    site: Site


def is_ours(file: str) -> bool:
    return file.startswith(_NOT_THE_USER)


def user_frame() -> FrameType:
    """The innermost frame of the kernel or of one of its helpers."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USER):
        frame = frame.f_back
    return frame


def here() -> Site:
    frame = user_frame()
    return Site(frame.f_code.co_filename, frame.f_lineno)


def raised_at(error: BaseException) -> Site:
    places = [Site(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next(site for site in reversed(places) if not site.file.startswith(_NOT_THE_USER))


def fault(kind: str, problem: str, fix: str, site: Site | None = None) -> KernelFault:
    site = site or here()
    source = linecache.getline(*site).strip()
    error = KernelFault(f"{site}: {problem} [{kind}]\n" + (f"    {source}\n" if source else "") + f"Fix: {fix}")
    error.kind, error.site = kind, site
    return error
