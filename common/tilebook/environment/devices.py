"""Asks torch_npu which chips there are, and picks the one that TILE_FWK_DEVICE_ID names."""

import os
import re

from tilebook.environment import cann
from tilebook.environment.imports import import_torch_npu
from tilebook.errors import SetupError

# The 310 family and the first 910. A bare "910B" is that first one; the Atlas A2's chips are 910B1 to 910B4.
_UNSUPPORTED_CHIP = re.compile(r"Ascend(310.*|910(Pro|Premium)?[AB]?)")


def device_id() -> int:
    """The NPU or GPU that the commands use."""
    text = os.environ.get("TILE_FWK_DEVICE_ID", "").strip() or "0"
    if not (text.isascii() and text.isdigit()):
        raise SetupError(f"TILE_FWK_DEVICE_ID is {text!r}, not a device number. Try `export TILE_FWK_DEVICE_ID=0`.")
    return int(text)


def count_npus() -> int:
    """At least 1. No chip is opened, so a bad one does no harm."""
    try:
        count, cause = import_torch_npu().npu.device_count(), ""
    except SetupError:
        raise
    except RuntimeError as error:
        count, cause = 0, f" ({first_lines(error)})"
    if count == 0:
        raise SetupError(
            f"torch_npu sees no NPU{cause}.{_renumbering()} Check the driver with `npu-smi info`. A container needs "
            "/dev/davinci* and the driver's folder passed in, and a user needs the driver's group (HwHiAiUser). "
            f"{cann.HOST_MODES}"
        )
    return count


def numbers_of(count: int) -> str:
    return "only device 0" if count == 1 else f"devices 0 to {count - 1}"


def _renumbering() -> str:
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return f" ASCEND_RT_VISIBLE_DEVICES={visible} limits the devices and renumbers them from 0." if visible else ""


def select_npu() -> int:
    """Make the chosen chip current, and return its index."""
    index, count, npu = device_id(), count_npus(), import_torch_npu().npu
    if index >= count:
        raise SetupError(
            f"TILE_FWK_DEVICE_ID is {index}, but torch_npu sees {numbers_of(count)}.{_renumbering()} "
            "Try `export TILE_FWK_DEVICE_ID=0`."
        )
    try:
        npu.set_device(index)
        name = npu.get_device_name(index)
    except RuntimeError as error:
        raise SetupError(
            f"NPU {index} cannot be opened: {first_lines(error)}\nSee whether `npu-smi info` shows it healthy and "
            "free, or name another with TILE_FWK_DEVICE_ID."
        ) from None
    if _UNSUPPORTED_CHIP.fullmatch(name):
        raise SetupError(
            f"NPU {index} is an {name}, and PyPTO runs on the Atlas A2 (910B1 to 910B4) and A3. "
            "Use such a chip, or `--run_mode sim`."
        )
    return index


def first_lines(error: BaseException) -> str:
    """The head of a message from CANN, which goes on with pages of C++ stack."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:3])[:600] or type(error).__name__
