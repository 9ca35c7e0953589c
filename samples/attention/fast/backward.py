"""The plain backward, with no copy of a tensor that has its heads first in memory."""

from typing import Any

from .. import attention_backward as plain
from .forward import as_matrix


def launch(*arguments: Any) -> None:
    plain.launch(*arguments, read=as_matrix)  # type: ignore[misc]
