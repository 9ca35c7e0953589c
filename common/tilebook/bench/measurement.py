"""What a run mode is asked to time, and what it reports."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

from tilebook.contract.operator import Arguments, Operator
from tilebook.report import Row
from tilebook.tiling import chip


@dataclasses.dataclass
class Measurement:
    time_us: float
    # The same work by others, such as {"eager": ..., "compile": ...}, timed in the same run.
    peers_us: dict[str, float] = dataclasses.field(default_factory=dict)
    # The limit that bounds this case ("copy", "fill", "matmul", ...), and the time that the case takes at that limit.
    limit: str | None = None
    limit_us: float | None = None
    # Further JSON keys for the row.
    details: dict[str, Any] = dataclasses.field(default_factory=dict)


class Work(NamedTuple):
    """One case's call, and the least that any kernel must do for it."""

    operator: Operator
    arguments: Arguments
    least_bytes: int
    flops: int


@dataclasses.dataclass
class Timer(abc.ABC):
    """How a run mode times a case. The fields are the flags of `tilebook bench`."""

    gbps: float = chip.ASSUMED_GBPS
    example_tiles: bool = False
    timeline: str | None = None
    trace: str | None = None

    checked_in: ClassVar[str]  # the mode in which a case must pass first
    modelled: ClassVar[bool] = False

    @abc.abstractmethod
    def measure(self, work: Work, checked: Row) -> Measurement:
        """`checked` is the row that the check gave."""
