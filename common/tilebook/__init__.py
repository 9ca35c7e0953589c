"""Worked Ascend NPU operators in the PyPTO tile DSL, and the tools that check and tune them.

Importing this package loads neither torch nor pypto, so that `tilebook doctor` works where they are broken.
PYTEST_DONT_REWRITE keeps pytest, which sees our plugin, from warning that it was imported too early.
"""

import sys
from typing import NoReturn

from tilebook import moved
from tilebook.contract.loading import adopt_script
from tilebook.legacy.profilers import adopt_profiled_script

__version__ = "0.3.0"

sys.meta_path.append(moved.Finder())
adopt_script(vars(sys.modules["__main__"]))
adopt_profiled_script()


def main(kernel_file: str) -> NoReturn:
    """The last line of a sample: check the kernels in `kernel_file` against the spec.py beside it, and exit."""
    from tilebook.cli import sample

    raise SystemExit(sample.main(kernel_file))
