"""PyPTO 0.2.0 remembers the largest unroll_list that a process has compiled. No sample's workspace may follow it."""

import shutil

import pytest
import torch

pypto = pytest.importorskip("pypto")

from tilebook.ascend import private  # noqa: E402
from tilebook.ascend.compiler import KernelCall, compiled  # noqa: E402
from tilebook.contract import catalog  # noqa: E402
from tilebook.tiles import in_flight  # noqa: E402

ROWS = [pypto.DYNAMIC, pypto.STATIC]


@pypto.frontend.jit
def unrolled(x: pypto.Tensor(ROWS), out: pypto.Tensor(ROWS)):
    pypto.set_vec_tile_shapes(1, 32)
    for row in pypto.loop(x.shape[0], unroll_list=[4, 1]):
        pypto.assemble(pypto.view(x, [1, 32], [row, 0]) * 2.0, [row, 0], out)


def through_memory(options):
    @pypto.frontend.jit(runtime_options=options)
    def kernel(x: pypto.Tensor(ROWS), weight: pypto.Tensor([32, 32]), out: pypto.Tensor(ROWS)):
        pypto.set_cube_tile_shapes([128, 128], [32, 32], [32, 32])
        pypto.set_vec_tile_shapes(128, 32)
        for row in pypto.loop(0, x.shape[0], 128):
            product = pypto.matmul(pypto.view(x, [128, 32], [row, 0]), weight, pypto.DT_FP32)
            pypto.assemble(product * 2.0, [row, 0], out)

    return KernelCall(kernel, (torch.empty(128, 32), torch.empty(32, 32), torch.empty(128, 32)), {})


def workspace(call):
    with compiled(call, then=lambda program: program.schedule()) as result:
        return result.outcome


@pytest.mark.parametrize(("options", "grows"), [({"stitch_function_max_num": 64}, True), (in_flight(64), False)])
def test_an_earlier_unroll_list_does_not_swell_what_is_in_flight(options, grows, monkeypatch):
    call, compile_on_host = through_memory(options), private.compile_on_host
    fresh = workspace(call)

    def after_another(*arguments):
        compile_on_host(unrolled, (torch.empty(4, 32), torch.empty(4, 32)), {}, lambda program: program.schedule())
        shutil.rmtree("cann")
        compile_on_host(*arguments)

    monkeypatch.setattr(private, "compile_on_host", after_another)
    later = workspace(call)
    assert later > fresh if grows else later == fresh


def test_no_sample_sets_the_option_that_swells():
    files = [file for folder in catalog.samples_in(catalog.shipped_folder()) for file in folder.rglob("*.py")]
    assert files and [file for file in files if "stitch_function_max_num" in file.read_text()] == []
