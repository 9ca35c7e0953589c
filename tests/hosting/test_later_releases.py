"""What later releases of PyPTO added runs, with one note that names the release."""

import pypto
import pytest
import torch

from emu.support import load, run
from tilebook.emu import KernelFault, KernelWarning
from tilebook.errors import UnsupportedError
from tilebook.hosting import host_kernels

X = torch.randn(5, 8, generator=torch.Generator().manual_seed(0)).clamp(-0.9, 0.9)
ROW = X.amax(1).abs() + 20
SOURCE = """\
import pypto
@pypto.frontend.jit
def kernel(x: pypto.Tensor([pypto.DYNAMIC, 8]), out: pypto.Tensor()):
    t = pypto.view(x, [8, 8], [0, 0])
    row = pypto.abs(pypto.amax(t, 1)) + 20.0
    pypto.assemble({}, [0] * out.dim, out)
"""
FUNCTIONS = ("erf", "erfc", "tanh", "sinh", "cosh", "tan", "asin", "acos", "atan", "asinh", "atanh")
EXPRESSIONS = {
    **{f"pypto.{name}(t)": getattr(X, name)() for name in FUNCTIONS},
    "(t + 2.0).acosh()": (X + 2).acosh(),
    "pypto.atan2(t, t + 0.5)": X.atan2(X + 0.5),
    "pypto.floor_div(t, 0.25)": (4 * X).floor(),
    "pypto.argmax(t)": X.argmax(1).int(),
    "t.argmin(0, True)": X.argmin(0, True).int(),
    "pypto.permute(t, [1, 0])": X.T,
    "pypto.cumprod(t, 1)": X.cumprod(1),
    "(t + 1.0).axpy_(t, alpha=2.0)": 3 * X + 1,
    "pypto.quantize(t, row * 10.0, pypto.DT_INT8, -1)": (X * (ROW * 10)[:, None]).round().clamp(-128, 127).char(),
    "pypto.dequantize(pypto.quantize(t, row, pypto.DT_UINT8, -1, row), row, pypto.DT_FP32, -1, row)": (
        ((X * ROW[:, None] + ROW[:, None]).round() - ROW[:, None]) * ROW[:, None]
    ),
    "t.div(3.0, pypto.PrecisionType.INTRINSIC).exp(precision_type=pypto.PrecisionType.INTRINSIC)": (X / 3).exp(),
    "pypto.view(t, [8, 8], [0, 0], valid_shape=[max(min(x.shape[0], 3), 1), min(8, 9, 10)])": X[:3],
}
ON_MASTER = {
    "pypto.isnan(pypto.sqrt(t))": X < 0,
    "pypto.unpack(pypto.pack(x[0:5, :]), pypto.DT_INT32)": X.flatten().view(torch.int32),
}


@pytest.mark.parametrize("expression", EXPRESSIONS | ON_MASTER)
def test_operation_on_a_tail(expression, tmp_path):
    wanted = (EXPRESSIONS | ON_MASTER)[expression]
    out = torch.zeros(wanted.shape, dtype=wanted.dtype)
    with pytest.warns(KernelWarning) as caught, host_kernels():
        load(tmp_path, SOURCE.format(expression))(X, out)
    torch.testing.assert_close(out, wanted)
    (note,) = caught
    assert ":6: this script needs PyPTO" in str(note.message)
    assert ("master" in str(note.message)) == (expression in ON_MASTER)


def test_one_note_names_the_newest_release_and_all_that_needs_one():
    with pytest.warns(KernelWarning) as caught, host_kernels():

        @pypto.jit(new_ir=False)
        def column_sums(x: pypto.Tensor(), out: pypto.Tensor()):
            pypto.set_pass_options(ooo_sched_mode=1)
            for i in pypto.loop(5, parallel=True):
                pypto.atomic_add(x[i : i + 1, :], [1, 0], out)

        with pypto.options(pass_options={"enable_slice": True}):
            column_sums(X, out := torch.ones(2, 8))
    torch.testing.assert_close(out, torch.stack([torch.ones(8), X.sum(0) + 1]))
    (note,) = caught
    assert all(word in str(note.message) for word in ("master", "pypto.jit", "enable_slice", "atomic_add", "parallel"))
    assert not hasattr(pypto, "jit") and not hasattr(pypto.frontend.jit, "installed")


@pytest.mark.parametrize("expression", ["pypto.erf(t)", "t.tanh()"])
def test_a_check_holds_a_kernel_to_the_installed_release(expression, tmp_path):
    with pytest.raises(KernelFault, match=r":6: pypto\.\w+ needs PyPTO 9\.1\.0.*\[release\]"):
        run(load(tmp_path, SOURCE.format(expression)), X, torch.empty_like(X))


def test_what_only_another_chip_has_is_refused_with_a_way_on(tmp_path):
    with pytest.raises(UnsupportedError, match=r":6: .*pypto\.quant_mx.*Ascend 950.*int8"), host_kernels():
        load(tmp_path, SOURCE.format("pypto.quant_mx(t)"))(X, torch.empty_like(X))


def test_a_broadcast_along_two_axes_needs_a_later_release():
    @pypto.frontend.jit
    def weigh(x: pypto.Tensor(), weight: pypto.Tensor(), out: pypto.Tensor()):
        out[:] = x * weight

    tensors = torch.randn(2, 4, 8), torch.randn(1, 1, 8), torch.empty(2, 4, 8)
    with pytest.raises(KernelFault, match=r"one axis only(?s:.*)PyPTO 9\.1"), host_kernels():
        weigh(*tensors)
    with pytest.warns(KernelWarning, match="enable_slice, a broadcast along several axes"), host_kernels():
        pypto.set_pass_options(enable_slice=True)
        weigh(*tensors)
    assert torch.equal(tensors[2], tensors[0] * tensors[1])


def test_an_option_that_changed_its_type():
    with pytest.warns(KernelWarning, match=r"9\.1\.0.*compile_monitor_enable"), host_kernels():
        pypto.set_host_options(compile_monitor_enable=0)
    assert pypto.get_host_options()["compile_monitor_enable"] is False


def test_the_classes_of_errors():
    with pytest.warns(KernelWarning, match=r"9\.1\.0.*pypto\.error"), host_kernels():
        from pypto.error import FeError

        assert issubclass(FeError, pypto.error.PyptoError)
    with pytest.raises(ImportError):
        import pypto.error as _  # noqa: F401


def test_a_kernel_in_the_style_of_the_first_release():
    with pytest.warns(KernelWarning, match=r"test_later_releases.py:\d+: this script needs PyPTO 0\.1"), host_kernels():

        @pypto.jit
        def scale(x, factor, out):
            for row in pypto.loop(x.shape[0]):
                if pypto.cond(row >= 0):
                    out[row : row + 1, :] = x[row : row + 1, :] * factor

        out = torch.empty_like(X)
        scale(pypto.from_torch(X, dynamic_axis=[0]), 3.0, out=pypto.from_torch(out))
    assert torch.equal(out, X * 3)
