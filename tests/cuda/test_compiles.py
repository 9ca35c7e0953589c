"""The interpreter runs code that Triton's compiler refuses, and hides lost 16-byte accesses. Compiling needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tilebook.environment.imports import release

HOPPER = [
    "geglu:4093x11007:bfloat16",
    "geglu:1023x4099:bfloat16:backward",
    "prelu:255x511x7x7:float8_e5m2",
    "prelu:64x256x56x56:bfloat16:backward",
    "prelu:8x64x28x28:bfloat16:backward",
    "prelu:1001x5001:bfloat16:backward",
    "prelu:401x333x13x13:bfloat16:backward",
    "linspace:1000003:bfloat16",
    "linspace:1001:int64",
    "rms_norm:8192x5120:bfloat16",
    "rms_norm:2x40000:bfloat16",
    "rms_norm:8192x5120:bfloat16:backward",
    "rms_norm:8192x128:bfloat16:backward",
    "rms_norm:256x16384:float16:backward",
    "softmax:100000x24:bfloat16",
    "softmax:2000x781:bfloat16",
    "softmax:200x50257:bfloat16",
    "softmax:8x131071:bfloat16",
    "softmax:2000x4096:bfloat16:backward",
    "softmax:49152x197:float16:backward",
    "softmax:8x131072:bfloat16:backward",
    "softmax:200x50257:bfloat16:backward",
    "ffn:1x4096x14336:bfloat16",
    "ffn:64x4096x14336:float16",
    "ffn:16x4096x32768:bfloat16:backward",
    "ffn:4096x4096x14336:bfloat16:backward",
]
PLAIN = [f"{name}:64x64x64:float16:plain" for name in ("geglu", "prelu", "rms_norm", "softmax", "ffn")]
UNTRIED = "silu:64x64:float32:untried"


def compiled(capability, shared_memory, labels):
    script = Path(__file__).with_name("compile_for_gpu.py")
    command = [sys.executable, str(script), str(capability), str(shared_memory), *labels]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def hopper(cuda):
    return compiled(90, 232_448, [*HOPPER, *PLAIN, UNTRIED])


@pytest.mark.parametrize("label", HOPPER)
def test_fits_hopper_and_moves_16_bytes_at_a_time(hopper, label):
    for kernel in hopper[label]:
        assert kernel["shared"] <= 232_448
        if kernel["name"] != "sum_kernel":
            # A wide store of partial sums would hide narrow loads, so stores count only in a kernel that loads nothing.
            moves = [text for text in kernel["instructions"] if not text.startswith("st.")] or kernel["instructions"]
            assert any(word in text for text in moves for word in (".v4.", ".v2.b64", "cp.async")), kernel["name"]


@pytest.mark.parametrize("label", [label for label in HOPPER if label.startswith("softmax")])
def test_a_rows_body_is_not_laid_out_like_its_fringe(hopper, label):
    """Every thread would then compute the whole body, which is ten times slower."""
    assert max(kernel["relaid"] for kernel in hopper[label]) <= 128


def test_a_tile_of_narrow_rows_is_not_laid_out_like_the_weight(hopper):
    """The whole tile would then pass through shared memory twice, which is four times slower."""
    assert max(kernel["relaid"] for kernel in hopper["rms_norm:8192x128:bfloat16:backward"]) <= 128


@pytest.mark.parametrize("label", HOPPER)
def test_a_remembered_launch_passes_what_triton_passes(hopper, label):
    import triton

    from tilebook.cuda.private import TRIED

    for kernel in hopper[label]:
        assert kernel["repeats_alike"]
        assert kernel["remembered"] == (release(triton.__version__) in TRIED)


@pytest.mark.parametrize("label", PLAIN)
def test_the_plain_kernels_compile_and_fit_an_older_gpu(hopper, label):
    assert max(kernel["shared"] for kernel in hopper[label]) <= 101_376


def test_an_untried_triton_gets_the_public_launch(hopper):
    assert [(kernel["remembered"], kernel["repeats_alike"]) for kernel in hopper[UNTRIED]] == [(False, True)]


def test_ffn_fits_an_older_gpu_with_less_shared_memory(cuda):
    (kernels,) = compiled(86, 101_376, ["ffn:64x4096x14336:bfloat16"]).values()
    assert 0 < max(kernel["shared"] for kernel in kernels) <= 101_376
