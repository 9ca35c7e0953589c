"""The library that build.py makes from core/, as a worker calls it."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_uint64
from pathlib import Path
from typing import Any

from tilebook.errors import SetupError
from tilebook.softchip.build import Leaf
from tilebook.softchip.findings import Finding
from tilebook.softchip.memory import Memory


class _Finding(ctypes.Structure):
    _fields_ = [("kind", c_char_p), ("problem", c_char_p), ("site", c_int), ("other_site", c_int)]


class Chip:
    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)  # for the kernels to link against
        self._library.chip_map.restype = self._library.chip_was_read.restype = c_bool
        self._library.chip_attempt.restype = ctypes.POINTER(_Finding)

    def map(self, memory: Memory, names: Sequence[str], workspace_bytes: int) -> None:
        count, sizes = len(names), [tensor.nbytes for tensor in memory.tensors()]
        arrays = (c_char_p * count)(*map(str.encode, names)), *((c_int64 * count)(*x) for x in (memory.places, sizes))
        if not self._library.chip_map(
            memory.file.fileno(), c_int64(memory.size), count, *arrays, c_int64(workspace_bytes)
        ):
            raise SetupError(
                f"The software chip could not reserve addresses for {memory.size + workspace_bytes:,} bytes of tensors "
                "and workspace. Raise `ulimit -v`, or use a smaller shape."
            )

    def load(self, kernel: Path, leaves: Sequence[Leaf]) -> None:
        code = ctypes.CDLL(str(kernel))
        for leaf in leaves:
            self._library.chip_add_leaf(c_uint64(leaf.hash), code[leaf.symbol], leaf.first_site)

    def watch_scheduler(self, task_list: Path) -> None:
        self._library.chip_watch_scheduler(bytes(task_list))

    def run(self, task_seconds: float, work: Any = None) -> Finding | None:
        """Run the tasks that the scheduler listed, or else `work`, a C function. Returns the first fault."""
        found = self._library.chip_attempt(work or self._library.chip_run_tasks, c_double(task_seconds))
        if not found:
            return None
        return Finding(found[0].kind.decode(), found[0].problem.decode(), found[0].site, found[0].other_site)

    def was_read(self, argument: int) -> bool:
        """Whether the run used what the argument held before it."""
        return self._library.chip_was_read(argument)
