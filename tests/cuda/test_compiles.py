"""The interpreter runs code that Triton's compiler refuses, and hides lost 16-byte accesses. Compiling needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HOPPER = [
    "geglu:64x4099:bfloat16",
    "prelu:2x5x56x56:float8_e5m2",
    "linspace:1000003:bfloat16",
    "linspace:1001:int64",
    "softmax:200x781:bfloat16",
    "softmax:200x50257:bfloat16",
    "softmax:8x131072:bfloat16",
    "ffn:1x4096x14336:bfloat16",
    "ffn:64x4096x14336:float16",
    "ffn:100x4096x14336:bfloat16",
    "ffn:512x4096x14336:bfloat16",
    "ffn:512x4096x14336:float16",
]


def compiled(capability, shared_memory, labels):
    script = Path(__file__).with_name("compile_for_gpu.py")
    command = [sys.executable, str(script), str(capability), str(shared_memory), *labels]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def hopper(cuda):
    return compiled(90, 232_448, HOPPER)


@pytest.mark.parametrize("label", HOPPER)
def test_fits_hopper_and_moves_16_bytes_at_a_time(hopper, label):
    for kernel in hopper[label]:
        assert kernel["shared"] <= 232_448
        assert any(word in text for text in kernel["instructions"] for word in (".v4.", ".v2.b64", "cp.async"))


@pytest.mark.parametrize("label", HOPPER)
def test_a_remembered_launch_passes_what_triton_passes(hopper, label):
    assert all(kernel["repeats_alike"] for kernel in hopper[label])


def test_ffn_fits_an_older_gpu_with_less_shared_memory(cuda):
    (kernels,) = compiled(86, 101_376, ["ffn:16x4096x14336:bfloat16"]).values()
    assert 0 < max(kernel["shared"] for kernel in kernels) <= 101_376
