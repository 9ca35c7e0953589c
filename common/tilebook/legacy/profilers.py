"""Lets a script that imports its siblings run under a profiler, as the main files of released samples must."""

import sys
import traceback

from tilebook.contract.loading import adopt_script


def adopt_profiled_script() -> None:
    """cProfile runs a script in globals of its own, which are on the stack but not in sys.modules."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        adopt_script(frame.f_globals)
