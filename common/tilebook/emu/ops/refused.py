"""What emu leaves out. Each is refused by name, before it can touch PyPTO's own state."""

import inspect
from typing import Any

import pypto

from tilebook.emu.faults import here
from tilebook.emu.tile import OPERATIONS
from tilebook.errors import UnsupportedError

ONLY_ON_950 = "Only the Ascend 950 has it, and emu models Atlas A2 and A3."
_SEVERAL_CHIPS = "It joins several chips. Move one chip's share of the work into a kernel of its own, and run that."
_ADVICE = {
    ("conv", "set_conv_tile_shapes", "get_conv_tile_shapes"): f"{ONLY_ON_950} There, unfold the input and use matmul.",
    ("scaled_mm", "quant_mx"): f"{ONLY_ON_950} There, quantise to int8 and use matmul.",
    ("interleave", "deinterleave"): f"{ONLY_ON_950} There, use reshape with transpose, or gathermask.",
    ("experimental.online_softmax", "experimental.online_softmax_update"): (
        f"{ONLY_ON_950} There, use amax, exp and sum, as samples/attention does."
    ),
    ("uniform", "normal"): f"{ONLY_ON_950} There, draw the numbers with PyTorch, and pass them as an argument.",
}


def refusal(what: str, advice: str) -> UnsupportedError:
    return UnsupportedError(f"{here()}: emu does not run {what}. {advice}")


def _refuse(name: str, advice: str) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise refusal(f"pypto.{name}", advice)

    OPERATIONS[name] = refuse


for _names, _advice in _ADVICE.items():
    for _name in _names:
        _refuse(_name, _advice)
for _name in ("shmem_load", "shmem_store"):
    _refuse(f"experimental.{_name}", _SEVERAL_CHIPS)
for _name, _function in inspect.getmembers(pypto.distributed, inspect.isfunction):
    if _function.__module__ == pypto.distributed.__name__ and _name[0] != "_":
        _refuse(f"distributed.{_name}", _SEVERAL_CHIPS)
