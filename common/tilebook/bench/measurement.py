"""What a back end reports about one benchmark case."""

import dataclasses
from typing import Any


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
