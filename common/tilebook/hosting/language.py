"""Adds to the installed PyPTO, for the length of a block, what emu runs beyond its own jit kernels."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from unittest import mock

from tilebook.emu import hooks, policy
from tilebook.hosting import graphs, later, releases, standin

_blocks_lock = threading.Lock()  # blocks in several threads may end in any order
_patches = contextlib.ExitStack()
_graph_runners: list[graphs.Runner] = []


@contextlib.contextmanager
def whole_language(run_graph: graphs.Runner) -> Iterator[None]:
    """Serve `with pypto.function` and the other releases in the block, and end with one note on the release."""
    used: dict[str, releases.Use] = {}
    with _blocks_lock:
        if not releases.open_blocks:
            filled = hooks, "is_filled", standin.is_filled
            for owner, name, value in (*later.patches(), *graphs.patches(_graph_runners), filled):
                _patches.enter_context(mock.patch.object(owner, name, value, create=True))
            for name, module in later.MODULES.items():
                sys.modules[name] = module
                _patches.callback(sys.modules.pop, name, None)
        releases.open_blocks.append(used)
        _graph_runners.append(run_graph)
    try:
        yield
    finally:
        with _blocks_lock:
            index = _graph_runners.index(run_graph)
            del releases.open_blocks[index], _graph_runners[index]
            if not releases.open_blocks:
                _patches.close()
        if used:
            policy.emit_warning("release", *releases.summary(used))
