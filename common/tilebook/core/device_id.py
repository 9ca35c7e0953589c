"""The device that TILE_FWK_DEVICE_ID names, for both the NPU and the GPU."""

import os

from tilebook.errors import SetupError


def device_id() -> int:
    text = os.environ.get("TILE_FWK_DEVICE_ID", "").strip() or "0"
    if not (text.isascii() and text.isdigit()):
        raise SetupError(f"TILE_FWK_DEVICE_ID is {text!r}, not a device number. Try `export TILE_FWK_DEVICE_ID=0`.")
    return int(text)
