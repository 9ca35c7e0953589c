"""What the samples ask of PyPTO: few compiles, tensors within the chip's limits, and the modelled speed."""

import random

import pytest
import torch

pytest.importorskip("pypto")

from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.contract.operator import Case
from tilebook.errors import UnsupportedError
from tilebook.runtime import call
from tilebook.runtime.estimate import copied_bytes
from tilebook.runtime.sim import kernel_calls
from tilebook.tiling import chip

BF16, FP32 = torch.bfloat16, torch.float32


def calls(name, shape, dtype=BF16, **replace):
    (operator,) = catalog.select(name)
    return kernel_calls(operator, operator.arguments(Case("test", shape, **replace), dtype))


def calls_on_meta(name, *arguments, **options):
    """Meta tensors cost nothing at any size."""
    (operator,) = catalog.select(name)
    return kernel_calls(operator, operator.bind(*arguments, **options))


def meta(*shape):
    return torch.empty(shape, dtype=BF16, device="meta")


def compile_key(launch):
    """What PyPTO compiles anew for: the kernel, its constants, each dtype, and each size that is not DYNAMIC."""
    annotations = launch.kernel._cached_signature[0]
    static = [
        (tensor.dtype, *(size for size, kind in zip(tensor.shape, note.shape, strict=True) if "DYN" not in str(kind)))
        for tensor, note in zip(launch.tensors, annotations, strict=True)
    ]
    return launch.kernel, repr(launch.constants), *static


LAUNCHES = {
    "softmax": lambda n: calls_on_meta("softmax", meta(n, 1000)),
    "long softmax": lambda n: calls_on_meta("softmax", meta(n % 9999 + 1, 50_257)),
    "swiglu": lambda n: calls_on_meta("swiglu", meta(n, 1001), meta(n, 1001)),
    "inner softmax": lambda n: calls_on_meta("softmax", meta(n % 9999 + 1, 127, 257), 1),
    "rms_norm": lambda n: calls_on_meta("rms_norm", meta(n, 576), meta(576)),
    "packed swiglu": lambda n: calls_on_meta("swiglu", *meta(n % 65_536 + 1, 2 * 11008).chunk(2, -1)),
    "prelu": lambda n: calls_on_meta("prelu", meta(n, 16, 49), meta(16)),
    "linspace": lambda n: calls_on_meta("linspace", 0.5, n * 1.5, 1000 * n, device="meta"),
    "ffn": lambda n: calls_on_meta("ffn", meta(n, 2048), meta(5632, 2048), None, meta(2048, 5632), None),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_100_row_counts_need_at_most_16_kernels(name):
    draw = random.Random(0)
    counts = [int(2 ** draw.uniform(0, 19)) + i for i in range(100)]
    assert len({compile_key(launch) for n in counts for launch in LAUNCHES[name](n)}) <= 16


ONE_MODEL = {
    "rope": lambda n: (meta(1, n, 14, 64), meta(1, n, 2, 64), meta(n, 32), meta(n, 32)),
    "cross_entropy": lambda n: (meta(n, 32_000), torch.empty(n, dtype=torch.int64, device="meta")),
    "moe_gate": lambda n: (meta(n, 256), 8),
}


@pytest.mark.parametrize("name", ONE_MODEL)
def test_up_to_2048_tokens_need_at_most_3_kernels(name):
    counts = [*range(1, 2048, 41), 2048]
    assert len({compile_key(launch) for n in counts for launch in calls_on_meta(name, *ONE_MODEL[name](n))}) <= 3


def test_linspace_never_reads_a_device_tensor():
    for dtype in FP32, torch.int32:
        ends = (torch.empty((), dtype=dtype, device="meta") for _ in range(2))  # reading a meta tensor raises
        assert len(calls_on_meta("linspace", *ends, 1000, dtype=dtype)) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ("softmax", meta(2**19 + 1, 4096)),
        ("swiglu", meta(2**31 + 4096), meta(2**31 + 4096)),
        ("prelu", meta(2**15 + 1, 16, 4096), meta(16)),
        ("ffn", meta(2**25 + 1, 64), meta(16, 64), None, meta(64, 16), None),
    ],
    ids=lambda arguments: arguments[0],
)
def test_tensors_past_the_chips_limit_are_split(arguments):
    launches = calls_on_meta(*arguments)
    assert all(tensor.numel() <= chip.MAX_ELEMENTS for launch in launches for tensor in launch.tensors)
    assert sum(launch.tensors[-1].numel() for launch in launches) == arguments[1].numel()


@pytest.mark.parametrize("name", ["softmax", "swiglu", "prelu", "rms_norm"])
def test_the_pieces_of_a_split_tensor_are_right(name, monkeypatch):
    monkeypatch.setattr(chip, "MAX_ELEMENTS", 1000)
    (operator,) = catalog.select(name)
    case = Case("split", (9, 11, 37), **({"dim": 1} if name == "softmax" else {}))
    assert runner.check(operator, case, FP32, "emu", torch.device("cpu"))["problem"] is None


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("linspace", 1, 2, 2**32 + 7), {"dtype": torch.float16, "device": "meta"}, "up to 2,147,483,647 steps"),
        (("linspace", 0, 2**53 + 1, 5), {"dtype": torch.int64}, "`end` must lie within"),
        (("linspace", torch.empty((), dtype=torch.int64, device="meta"), 9, 5), {"dtype": torch.int64}, "tensor.int"),
        (("softmax", meta(2**31)), {}, "A row of 2,147,483,648"),
        (("prelu", *(torch.zeros(2).to(torch.float8_e4m3fn),) * 2), {}, "no torch.float8_e4m3fn"),
        (("ffn", meta(2, 16), meta(65536, 16), None, meta(16, 65536), None), {}, "sizes up to 65,535"),
    ],
)
def test_what_the_chip_cannot_do_is_refused(arguments, options, message):
    with pytest.raises(UnsupportedError, match=message):
        calls_on_meta(*arguments, **options)


def test_an_empty_output_launches_nothing():
    assert calls("softmax", (0, 5)) == []
    assert call.call(catalog.shipped("softmax"), (torch.empty(0, 5), -1), "sim").shape == (0, 5)


def zeros(*shape):
    return torch.zeros(shape, dtype=BF16)


LAYOUTS = {
    "transposed": zeros(40, 300).t(),
    "transposed batch": zeros(3, 40, 50).mT,
    "channels_last": zeros(2, 24, 5, 40).contiguous(memory_format=torch.channels_last),
    "swapped heads": zeros(2, 9, 4, 64).transpose(1, 2),
    "first half": zeros(2, 9, 128)[..., :64],
    "second half": zeros(2, 9, 128)[..., 64:],
    "every other row": zeros(20, 64)[::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_read_where_they_lie(layout):
    x = LAYOUTS[layout]
    uses = [("softmax", x, dim) for dim in range(x.dim())]
    uses += [("rms_norm", x, zeros(x.shape[-1])), ("silu", x), ("swiglu", x, x), ("prelu", x, zeros(1))]
    for name, *arguments in uses:
        (launch,) = calls_on_meta(name, *arguments)
        assert launch.tensors[0].untyped_storage().data_ptr() == x.untyped_storage().data_ptr(), name
        (operator,) = catalog.select(name)
        assert copied_bytes(operator, operator.bind(*arguments)) <= 0.05 * x.nbytes, name
