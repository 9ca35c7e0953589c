"""Accesses to an argument's memory that the chip may make in the wrong order.

The chip orders a read after a write through the same argument, and an operation after those that made its operands.
It orders nothing else, except that all work ends before a loop with submit_before_loop starts.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tilebook.emu.alias import owner_of
from tilebook.emu.arguments import is_published
from tilebook.emu.dataflow import Access, Dataflow, Use
from tilebook.emu.state import fault_on_chip, warn
from tilebook.emu.writes import describe

_IN_PLACE_FIX = (
    "write only the block that this iteration read, with a value that every use of that block feeds. Or give the "
    "output a tensor of its own."
)
_EARLIER_FIX = "write it in an earlier launch, or with PyTorch."
_LATER_FIX = "write to another tensor, or give the later loop `submit_before_loop=True`."


def check(flow: Dataflow) -> None:
    for accesses in _by_memory(flow.accesses):
        writes = [access for access in accesses if access.writes]
        names = {id(owner_of(access.tensor)) for access in accesses}
        if not writes or (len(writes) == len(accesses) and len(names) == 1):
            continue
        live = flow.before([access.operation for access in flow.accesses if access.writes])
        accesses = [access for access in accesses if access.operation in live or access.use is not Use.READ]
        exact = [access for access in accesses if flow.is_exact(access)]
        for first, second in _meetings(exact):
            _judge(flow, first, second)
        _warn_of_indexed(flow, accesses)


def _span(access: Access) -> tuple[int, int]:
    home = access.tensor.home
    assert home is not None
    return home.data_ptr(), home.data_ptr() + home.nbytes


def _by_memory(accesses: Sequence[Access]) -> Iterator[list[Access]]:
    """In groups whose tensors overlap."""
    spans = {key: _span(access) for key, access in {id(a.tensor): a for a in accesses}.items()}
    groups, reach = list[set[int]](), 0
    for key, (start, stop) in sorted(spans.items(), key=lambda item: item[1]):
        if start >= reach:
            groups.append(set())
        groups[-1].add(key)
        reach = max(reach, stop)
    for group in groups:
        yield [access for access in accesses if id(access.tensor) in group]


def _meetings(accesses: Sequence[Access]) -> list[tuple[Access, Access]]:
    """Each access with the last write of its elements before it, and with the first after it. The earlier is first."""
    if not any(access.writes for access in accesses):
        return []
    spans = [_span(access) for access in accesses]
    start = min(spans)[0]
    unit = math.gcd(*(a.tensor.data.element_size() for a in accesses), *(first - start for first, _ in spans))
    pairs = set()
    for order in (range(len(accesses)), reversed(range(len(accesses)))):
        writers = np.zeros((max(stop for _, stop in spans) - start) // unit, np.int32)  # counted from 1
        for number in order:
            access, (first, stop) = accesses[number], spans[number]
            cells = writers[(first - start) // unit : (stop - start) // unit].reshape(*access.tensor.static, -1)
            cells = cells[access.box]
            found = [int(most)] if (most := cells.max()) == cells.min() else np.unique(cells).tolist()
            pairs |= {(min(number, writer - 1), max(number, writer - 1)) for writer in found if writer}
            if access.writes:
                cells[...] = number + 1
    return [(accesses[first], accesses[second]) for first, second in sorted(pairs)]


def _is_one_name(first: Access, second: Access) -> bool:
    return owner_of(first.tensor) is owner_of(second.tensor)


def _judge(flow: Dataflow, first: Access, second: Access) -> None:
    early, late = flow.operations[first.operation], flow.operations[second.operation]
    if second.use is Use.SCHEDULE:
        problem = (
            f"the chip's scheduler reads {describe(second.box)} of {second.tensor.label}, which {first.site} writes "
            "in the same launch. It waits for no task, even with submit_before_loop, so it gets the old value."
        )
        return fault_on_chip("scheduler", problem, _EARLIER_FIX, second.site)
    if first.use is Use.SCHEDULE:
        return  # before the write's task is started
    if _is_one_name(first, second):
        if first.writes or second.use is Use.REPLACE or early.graph == late.graph:
            return  # PyPTO orders these, or `memory` has judged them
    elif early.barriers != late.barriers and not second.writes:
        if is_published(first.tensor) and not second.tensor.is_written:  # else it has a copy of its own
            return
        problem = f"this reads through {second.tensor.label} what {first.site} wrote through {first.tensor.label}."
        fix = f"read it through {first.tensor.label}; emu gives the old values here, and the chip the new."
        return warn("aliasing", problem, fix, second.site)
    if early.barriers != late.barriers:
        return

    waited = flow.before([second.operation], first.operation)
    if first.operation in waited:
        is_in_step = _corner(first) == _corner(second) and _extent(first) == _extent(second)
        if flow.feeds_each_element(first.operation, second.operation, is_in_step):
            return
    problem = f"this {_deed(second)}, and {first.site} {_deed(first)}"
    problem += "." if _is_one_name(first, second) else ", which is the same memory."
    fix = _LATER_FIX if _is_one_name(first, second) else _IN_PLACE_FIX
    if first.operation in waited or _may_share_a_task(flow, first, second):
        problem += " Their order on the chip depends on how PyPTO cuts them into tasks, which `sim` shows."
        warn("aliasing", problem, fix, second.site)
    else:
        fault_on_chip("race", f"{problem} Neither waits for the other on the chip.", fix, second.site)


def _may_share_a_task(flow: Dataflow, first: Access, second: Access) -> bool:
    """Whether any result joins the operation of one with what the other waits for."""
    graph = flow.operations[first.operation].graph
    of_graph = itertools.takewhile(lambda n: flow.operations[n].graph == graph, range(first.operation, 0, -1))
    start = min(of_graph)
    theirs = flow.before([second.operation], start)
    if flow.operations[second.operation].graph != graph:
        return any(flow.operations[number].graph == graph for number in theirs)
    ours = flow.before([first.operation], start)
    for number in range(second.operation, len(flow.operations)):
        if flow.operations[number].graph != graph:
            break
        if (joined := flow.before([number], start)) & ours and joined & theirs:
            return True
    return False


def _corner(access: Access) -> int:
    """The address of its first element."""
    place = np.ravel_multi_index([side.start for side in access.box], access.tensor.static)
    return _span(access)[0] + int(place) * access.tensor.data.element_size()


def _extent(access: Access) -> list[int]:
    return [side.stop - side.start for side in access.box if side.stop - side.start > 1]


def _deed(access: Access) -> str:
    return f"{'writes' if access.writes else 'reads'} {describe(access.box)} of {access.tensor.label}"


def _warn_of_indexed(flow: Dataflow, accesses: Sequence[Access]) -> None:
    """A gather or a scatter may touch any element."""
    last = {(id(access.tensor), access.use, flow.is_exact(access)): access for access in accesses}
    for first, second in itertools.combinations(last.values(), 2):
        is_sure = flow.is_exact(first) and flow.is_exact(second)
        if not is_sure and first.writes and second.use is Use.SCHEDULE:
            problem = f"the chip's scheduler reads {second.tensor.label} without waiting for the write at {first.site}."
            warn("scheduler", problem, _EARLIER_FIX, second.site)
        early, late = sorted((first, second), key=lambda access: access.operation)
        is_after = flow.operations[early.operation].barriers < flow.operations[late.operation].barriers
        is_ordered = is_after and not late.writes and is_published(early.tensor) and not late.tensor.is_written
        if (first.writes or second.writes) and not (is_sure or is_ordered or _is_one_name(first, second)):
            problem = (
                f"{first.tensor.label} and {second.tensor.label} share memory, but PyPTO orders its work as if they "
                "did not."
            )
            warn("aliasing", problem, "give the output a tensor of its own.", second.site)
