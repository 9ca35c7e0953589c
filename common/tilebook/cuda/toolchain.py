"""The one place that imports Triton, so that its absence is explained and its interpreter is mended before use."""

import sys

from tilebook.environment.imports import release
from tilebook.errors import SetupError

try:
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor

    from tilebook.cuda import private
except ImportError as error:
    _problem = f"The CUDA kernels need Triton, which did not load ({error}). Install it: pip install 'triton>=3.6'"
    if str(getattr(sys.modules["__main__"], "__file__", "")).endswith("_cuda.py"):
        # A sample run as a script fails on its imports, before it reaches the harness that would print this.
        print(_problem, file=sys.stderr)
        raise SystemExit(SetupError.exit_status) from None
    raise SetupError(_problem) from None

__all__ = ["INTERPRETED", "TensorDescriptor", "private", "tl", "triton"]

if release(triton.__version__) < (3, 6):
    raise SetupError(f"The CUDA kernels need Triton 3.6 or later, not {triton.__version__}: pip install 'triton>=3.6'")

# TRITON_INTERPRET=1 runs kernels on the CPU, with NumPy. It is a constexpr so that kernels can read it too.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

if INTERPRETED:
    private.mend_interpreter()
