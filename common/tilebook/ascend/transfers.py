"""What a modelled launch moves between memory and the cores, from PyPTO's last graph and its list of tasks."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilebook.ascend.private import pypto
from tilebook.ascend.taskgraph import Graph, Listing

_VECTOR_BUFFER, _MEMORY = 0, 15  # in PyPTO's numbering of the places that a tensor can be in


class Transfer(NamedTuple):
    tensor: str  # PyPTO's name for what is in memory. For a kernel's argument, that is the parameter's name.
    kind: str  # "load", "cube load" or "store"


def read(listing: Listing) -> collections.Counter[Transfer]:
    """The bytes of each transfer over all tasks, with every tile taken to be full."""
    counts = collections.Counter((task["rootHash"], int(task["opmagic"])) for task in listing.rows)
    graphs = listing.graphs
    moved: collections.Counter[Transfer] = collections.Counter()
    for root in {root for root, _ in counts}:
        tensors = _tensors(graphs[root])
        for call in graphs[root]["operations"]:
            if times := counts[root, call["opmagic"]]:
                # Tasks that differ only in their operands share one graph, so the names come from the call.
                task = graphs[call["calleehash"]]
                parameters = [number for number, _ in task["incasts"] + task["outcasts"]]
                operands = [tensors[number].get("symbol", "") for number in call["ioperands"] + call["ooperands"]]
                names = dict(zip(parameters, operands, strict=False))
                for number, kind, size in _copies(task):
                    moved[Transfer(names.get(number, ""), kind)] += size * times
    return moved


def _tensors(graph: Graph) -> dict[int, dict[str, Any]]:
    """A graph's tensors by number, each with the name and dtype of the storage that it is part of."""
    storage = {raw["rawmagic"]: raw for raw in graph["rawtensors"]}
    return {tensor["magic"]: storage[tensor["rawtensor"]] | tensor for tensor in graph["tensors"]}


def _copies(task: Graph) -> Iterator[tuple[int, str, int]]:
    """Each operation with one side in memory, be it a copy, a gather or a scatter: that side, its kind, its bytes."""
    tensors = _tensors(task)

    def split(numbers: list[int]) -> tuple[list[Any], list[Any]]:
        in_memory = [tensors[n] for n in numbers if tensors[n]["mem_type"]["asis"] == _MEMORY]
        return in_memory, [tensors[n] for n in numbers if tensors[n]["mem_type"]["asis"] != _MEMORY]

    for operation in task["operations"]:
        (sources, inputs), (targets, results) = split(operation["ioperands"]), split(operation["ooperands"])
        if targets and inputs:
            far, kind, elements = targets[0], "store", max(math.prod(tile["validshape"]) for tile in inputs)
        elif sources and results:
            kind = "load" if results[0]["mem_type"]["asis"] == _VECTOR_BUFFER else "cube load"
            far, elements = sources[0], math.prod(results[0]["validshape"])
        else:
            continue
        yield far["magic"], kind, elements * pypto.bytes_of(pypto.DataType(far["datatype"]))
