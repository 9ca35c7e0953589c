"""Which operation of a call waits for which, and where each touched an argument's memory."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tilebook.emu.faults import Site, here
from tilebook.emu.tile import Tile
from tilebook.emu.writes import Box

_REDUCING = frozenset({"sum", "amax", "amin", "prod", "var"})
# An element of their result need not wait for the operand's element in the same place.
_REARRANGING = frozenset(
    {"view", "transpose", "concat", "pad", "matmul", "experimental.transposed_batchmatmul", "gathermask"}
    | {"argsort", "topk", "sort32", "mrgsort", "permute", "gather", "index_select"}
)
# A tensor's values choose which elements these touch.
_INDEXED = frozenset(
    {"gather", "index_select", "experimental.gather_in_ub", "experimental.gather_in_l1", "scatter_update", "index_put_"}
)


class Operation(NamedTuple):
    name: str
    graph: int
    barriers: int  # how many came before it
    waits_for: list[int]


class Use(enum.Enum):
    READ = enum.auto()
    SCHEDULE = enum.auto()  # the scheduler reads an element
    ASSEMBLE = enum.auto()
    REPLACE = enum.auto()  # a write that gives the tensor a new value, as `tensor[:] = ...` does


class Access(NamedTuple):
    use: Use
    tensor: Tile
    box: Box
    operation: int
    site: Site

    @property
    def writes(self) -> bool:
        return self.use in (Use.ASSEMBLE, Use.REPLACE)


@dataclass
class Dataflow:
    operations: list[Operation] = field(default_factory=lambda: [Operation("", 0, 0, [])])  # the first is no operation
    accesses: list[Access] = field(default_factory=list)
    barriers: int = 0

    @property
    def now(self) -> int:
        return len(self.operations) - 1

    def begin(self, name: str, graph: int) -> None:
        self.operations.append(Operation(name, graph, self.barriers, []))

    def wait_for(self, operations: Iterable[int]) -> None:
        self.operations[-1].waits_for.extend(operations)

    def touch(self, use: Use, tensor: Tile, box: Box) -> None:
        if all(side.start < side.stop for side in box):
            self.accesses.append(Access(use, tensor, box, self.now, here()))

    def is_exact(self, access: Access) -> bool:
        """Whether it touched all of its box."""
        return self.operations[access.operation].name not in _INDEXED

    def before(self, last: Iterable[int], first: int = 1) -> set[int]:
        """The operations `last`, and those from `first` on that they wait for."""
        pending = list(found := set(last))
        while pending:
            new = {earlier for earlier in self.operations[pending.pop()].waits_for if earlier >= first} - found
            found |= new
            pending += new
        return found

    def feeds_each_element(self, read: int, write: int, same_place: bool) -> bool:
        """Whether the write waits for the read in each tile, however PyPTO cuts the two into tiles."""
        found, pending = set[tuple[int, bool]](), [(write, same_place)]
        while pending:
            number, covered = pending.pop()
            operation = self.operations[number]
            covered |= operation.name in _REDUCING
            from_memory = [n for n in operation.waits_for if self.operations[n].graph != operation.graph]
            if read in self.before(from_memory, read):
                return True  # a value comes to a later loop body only when its task has ended
            if operation.name in _REARRANGING:
                continue
            if number == read and covered:
                return True
            new = {(earlier, covered) for earlier in operation.waits_for if earlier >= read} - found
            found |= new
            pending += new
        return False
