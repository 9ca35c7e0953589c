"""How an operator's work divides among the processes that hold the shards of its DTensors."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Sharding:
    """Each function takes the operator's arguments by name. Whatever is not allowed here is gathered first."""

    # cut(axis, **arguments) names the arguments that are cut along `axis` when the first tensor is. The outputs are
    # then cut there too. It names none if the parts depend on one another.
    cut: Callable[..., Sequence[str]]
    # For tensor parallelism: the axis at which each of these weights is cut. Each process then has a part of a sum.
    summed: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # What replaces arguments in every process but the first, so that the sum has a bias only once.
    once: Callable[..., dict[str, Any]] | None = None
    # For a loss with PyTorch's `reduction`: which of its items a mean counts.
    counted: Callable[..., Any] | None = None

    @classmethod
    def elements(cls, *names: str) -> "Sharding":
        """These arguments may be cut along any axis."""
        return cls(lambda axis, /, **_: names)

    @classmethod
    def rows(cls, *names: str, **fields: Any) -> "Sharding":
        """These may be cut along any axis but the first one's last."""
        return cls(lambda axis, /, **named: names * (axis < named[names[0]].dim() - 1), **fields)

    @classmethod
    def batch(cls, *names: str, **fields: Any) -> "Sharding":
        """These may be cut along the first of several axes."""
        return cls(lambda axis, /, **named: names * (axis == 0 and named[names[0]].dim() > 1), **fields)
