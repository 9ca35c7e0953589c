"""Runs other people's scripts unchanged: a stand-in NPU, PyPTO's later releases, and kernels built as graphs."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilebook.hosting.kernels import host_kernels

__all__ = ["host_kernels"]


def __getattr__(name: str) -> Any:
    """It imports pypto, which `standin` does without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tilebook.hosting.kernels import host_kernels

    return host_kernels
