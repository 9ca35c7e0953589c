"""What a sample's process has done so far. It is kept in a file, so that it outlives a crash."""

import dataclasses
import json
import os
from pathlib import Path

from tilebook.report import Row


@dataclasses.dataclass
class Progress:
    rows: list[Row] = dataclasses.field(default_factory=list)
    running: Row | None = None  # the keys that name the case in hand
    stderr_offset: int = 0  # where that case's words begin, if stderr is a file
    spoiled: bool = False  # the process gave up after its last row, and a new one is to go on from there
    finished: bool = False

    @classmethod
    def load(cls, file: Path | None) -> "Progress":
        return cls(**json.loads(file.read_bytes())) if file and file.exists() else cls()

    def save(self, file: Path | None) -> None:
        if file:
            file.with_suffix(".new").write_text(json.dumps(vars(self)))
            file.with_suffix(".new").replace(file)

    def begin(self, case: Row, file: Path | None) -> None:
        self.running, self.stderr_offset = case, os.fstat(2).st_size
        self.save(file)

    def end(self, row: Row, file: Path | None) -> None:
        self.rows.append(row)
        self.running = None
        self.save(file)
