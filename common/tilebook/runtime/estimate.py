"""How long a call should take on a chip: the cost model's time, but no less than its bytes take to move."""

import collections
import dataclasses
import warnings
from typing import Any, NamedTuple

from tilebook import emu
from tilebook.ascend import costmodel, private
from tilebook.ascend.compiler import KernelCall
from tilebook.ascend.transfers import Transfer
from tilebook.contract import catalog
from tilebook.contract.operator import Arguments, Launch, Operator
from tilebook.emu import fullness
from tilebook.errors import KernelError
from tilebook.runtime import call
from tilebook.runtime.copies import CopyCounter
from tilebook.runtime.emu import BACKEND as EMU
from tilebook.tiling import chip

# What a launch seems to cost on a chip, whatever it computes. No estimate includes it; see docs/performance.md.
LAUNCH_US = 40.0
# If no pipe is at work for this share of the time, taken over all the cores that have it, then the cores are idle.
_BUSY = 0.5


class Times(NamedTuple):
    """Of one launch, in µs. It takes the longer."""

    cores: float
    memory: float


@dataclasses.dataclass
class Estimate:
    modelled: costmodel.Modelled
    microseconds: float
    traffic_bytes: int  # all that is loaded and stored
    copied_bytes: int  # the part of that which the launch function moves with PyTorch
    bound_by: str  # "memory", a pipe, or "idle cores"
    launch_times: list[Times] = dataclasses.field(default_factory=list)


def estimate(
    operator: Operator,
    arguments: Arguments,
    gbps: float = chip.ASSUMED_GBPS,
    *,
    timeline: bool = False,
    memory: int | None = None,
    kernel: Launch | None = None,
) -> Estimate:
    """On the cores of `chip.current()`. The operator runs, so it may change its arguments.

    `kernel` replaces the sample's launch function.
    """
    kernel = kernel or catalog.launcher(operator, False)
    copied = copied_bytes(operator, arguments, kernel)
    calls, tallies = _rehearse(operator, arguments, kernel)
    if not calls:
        raise KernelError(f"{operator.name} launched no kernel, so there is nothing to model.")
    modelled = costmodel.model(calls, timeline=timeline, memory=memory)
    traffic, memory_us, cores_us = copied, copied / (gbps * 1e3), 0.0
    launch_times = []
    for kernel_call, tally, launch in zip(calls, tallies, modelled.launches, strict=True):
        sizes = {name: t.nbytes for name, t in zip(kernel_call.code.co_varnames, kernel_call.tensors, strict=False)}
        moved = _at_valid_shapes(launch.moved, tally, sizes)
        traffic += moved.total()
        moving = _from_memory(moved, sizes, launch.workspace_bytes) / (gbps * 1e3)
        working = launch.work_cycles / chip.CYCLES_PER_US
        launch_times.append(Times(working, moving))
        if moving >= working:
            memory_us += moving
        else:
            cores_us += working
    bound_by = "memory" if memory_us >= cores_us else _busiest_pipe(modelled)
    return Estimate(modelled, memory_us + cores_us, traffic, copied, bound_by, launch_times)


def copied_bytes(operator: Operator, arguments: Arguments, kernel: Launch | None = None) -> int:
    outputs = call.allocate(operator, arguments)
    with EMU.kernels_off(), CopyCounter() as counter:
        call.launch(operator, outputs, arguments, EMU.name, kernel)
    return counter.bytes


def _rehearse(operator: Operator, arguments: Arguments, own: Launch) -> tuple[list[KernelCall], list[fullness.Tally]]:
    """Runs the operator in emu, since a valid shape or a trip count can come from what an earlier kernel wrote."""
    calls, tallies = [], []

    def run_kernel(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Its warnings are for the check to give.
        with fullness.counting() as tally, warnings.catch_warnings():
            warnings.simplefilter("ignore", emu.KernelWarning)
            emu.run_kernel(kernel, args, kwargs)
        calls.append(KernelCall(kernel, args, kwargs))
        tallies.append(tally)

    def launch(*values: Any) -> None:
        with private.intercept(run_kernel):
            own(*values)

    call.launch(operator, call.allocate(operator, arguments), arguments, EMU.name, launch)
    return calls, tallies


def _at_valid_shapes(
    moved: collections.Counter[Transfer], tally: fullness.Tally, arguments: dict[str, int]
) -> collections.Counter[Transfer]:
    """An argument's tiles are as full as emu found its blocks. A temporary's count as full as the outputs'."""
    outputs = [blocks for (_, written), blocks in tally.items() if written]
    result: collections.Counter[Transfer] = collections.Counter()
    for transfer, size in moved.items():
        key = transfer.tensor, transfer.kind == "store"
        found = outputs if transfer.tensor not in arguments else [tally[key]] if key in tally else []
        declared = sum(blocks.declared for blocks in found)
        result[transfer] = size * sum(blocks.valid for blocks in found) // declared if declared else size
    return result


def _from_memory(moved: collections.Counter[Transfer], arguments: dict[str, int], workspace: int) -> float:
    """The bytes less the cube's repeated loads. Every matmul counts on the L2 cache to serve those.

    Temporaries move at that cache's rate if the whole workspace fits in it.
    """
    pooled: collections.Counter[Transfer] = collections.Counter()
    for (tensor, kind), size in moved.items():
        pooled[Transfer(tensor if tensor in arguments else "", kind)] += size
    distinct = arguments | {"": pooled[Transfer("", "store")]}
    speeds = {"": chip.L2_SPEED_UP if workspace <= chip.L2_BYTES else 1}
    return sum(
        (min(size, distinct[tensor]) if kind == "cube load" else size) / speeds.get(tensor, 1)
        for (tensor, kind), size in pooled.items()
    )


def _busiest_pipe(modelled: costmodel.Modelled) -> str:
    cores = {"vector": chip.current().vector_cores, "cube": chip.current().cube_cores}
    busy: dict[tuple[str, str], float] = collections.defaultdict(float)
    for core, pipe, start, end in modelled.spans:
        kind = core.split()[0]
        busy[kind, pipe] += (end - start) / cores[kind]
    busiest = max(busy, key=busy.__getitem__)
    return busiest[1] if busy[busiest] >= _BUSY * sum(each.work_cycles for each in modelled.launches) else "idle cores"
