"""Kernels built by `with pypto.function(...)`."""

import pypto
import pytest
import torch

from tilebook.emu import KernelFault
from tilebook.errors import UnsupportedError
from tilebook.hosting import host_kernels

pytestmark = pytest.mark.filterwarnings("error::tilebook.emu.KernelWarning")
X = torch.arange(48.0).view(6, 8)


def launch(*tensors):
    pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, tensors))
    return tensors[-1]


def build(scale, rows_read=None):
    tensors = {"x": pypto.tensor([-1, 8], pypto.DT_FP32), "out": pypto.tensor([-1, 8], pypto.DT_FP32)}
    ones, parts = pypto.tensor([4, 8], pypto.DT_FP32), []
    with pypto.function("SCALE", *tensors.values()):
        pypto.set_vec_tile_shapes(4, 8)
        parts.append(scale)
        scale = scale * len(parts)
        for start in pypto.loop(0, tensors["x"].shape[0], 4):
            rows = rows_read or (tensors["x"].shape[0] - start).min(4)
            ones.move(pypto.full([4, 8], 1.0, pypto.DT_FP32))
            block = pypto.view(tensors["x"], [4, 8], [start, 0], valid_shape=[rows, 8])
            pypto.assemble(block * scale + ones, [start, 0], tensors["out"])
            del block
    scale = None
    return tensors["out"]


def test_the_last_one_built_runs_at_any_size_with_the_variables_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with host_kernels():
        build(2.0)
        declared = build(3.0)
        for x in (X, X[:3]):
            assert torch.equal(launch(x, torch.empty_like(x)), 3 * x + 1)
    assert type(declared) is pypto.Tensor and not list(tmp_path.iterdir())


def test_the_lines_after_the_block_see_its_shapes():
    x, out = pypto.tensor([6, 8], pypto.DT_FP32), pypto.tensor([6, 8], pypto.DT_FP32)
    with host_kernels(), pypto.function("SHAPES", x, out):
        sums = pypto.sum(x, 1, True)
        out[:] = pypto.unsqueeze(x, 0)
    assert (sums.shape, out.shape) == ([6, 1], [1, 6, 8])


def test_the_block_may_loop_over_what_it_binds():
    x, out = pypto.tensor([6, 8], pypto.DT_FP32), pypto.tensor([6, 8], pypto.DT_FP32)
    with host_kernels():
        with pypto.function("ONCE", x, out) as recorder:
            for _ in recorder:
                out[:] = out + x
            del recorder
        assert torch.equal(launch(X, X.clone()), 2 * X)


def test_a_fault_is_named_by_line():
    with host_kernels() as failures, pytest.raises(KernelFault, match=r"reads \[4:8, 0:8\].*\n +block = pypto.view"):
        build(2.0, rows_read=4)
        launch(X, torch.empty_like(X))
    assert len(failures) == 1


def test_the_wrong_number_of_tensors_is_a_fault():
    with host_kernels(), pytest.raises(KernelFault, match="built for 2 tensors, and is run on 1"):
        build(2.0)
        launch(X)


@pytest.mark.parametrize(("mode", "says"), [("emu", "the last kernel that"), ("sim", "only `--run_mode emu`")])
def test_what_cannot_run_is_refused(mode, says):
    with host_kernels(mode), pytest.raises(UnsupportedError, match=says):
        if mode == "sim":
            build(2.0)
        launch(X, torch.empty_like(X))
