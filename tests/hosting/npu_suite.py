"""A team's own tests, written for a chip. test_run_command.py runs them with `tilebook run -m pytest`."""

import copy
import io
import os

import pypto
import pytest
import torch
import torch_npu

from tilebook import cli
from tilebook.emu import KernelFault
from tilebook.environment.imports import import_torch_npu
from tilebook.hosting import host_kernels

X = torch.arange(32.0).view(4, 8)


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def double(x: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(4, 8)
    out[:] = x * 2.0


@pytest.mark.parametrize("index", [0, 5])
def test_kernel_on_any_device(index):
    with torch.npu.device(index):
        x, out = X.npu(), torch.empty(4, 8, device="npu")
        double(x, out)
        torch.npu.synchronize()
    assert (x.is_npu, out.device, os.environ["TILE_FWK_DEVICE_ID"]) == (True, torch.device("npu", index), "0")
    assert torch.equal(out.cpu(), 2 * X)


@pypto.frontend.jit
def patch(x: pypto.Tensor(), out: pypto.Tensor()):
    pypto.assemble(x, [1, 0], out)


def test_one_write_may_patch_a_tensor_that_has_values_but_not_an_empty_one():
    with host_kernels():
        patch(X.npu(), out := torch.zeros(6, 8, device="npu"))
    assert torch.equal(out.cpu(), torch.nn.functional.pad(X, (0, 0, 1, 1)))
    with pytest.raises(KernelFault, match="16 of the 48 elements"), host_kernels():
        patch(X.npu(), torch.empty(6, 8, device="npu"))


def test_matmul_gives_a_kernels_bits():
    @pypto.frontend.jit
    def gram(x: pypto.Tensor(), out: pypto.Tensor()):
        out[:] = pypto.matmul(x, x, x.dtype, b_trans=True)

    x = torch.randn(256, 2048, generator=torch.Generator().manual_seed(0)).bfloat16().npu()
    gram(x, out := x.new_empty(256, 256))
    assert torch.equal(out, x @ x.T)


def test_topk_is_always_sorted():
    assert torch.randperm(160).npu().topk(8, sorted=False).values.tolist() == list(range(159, 151, -1))


def test_the_device_has_random_numbers_of_its_own():
    def draw(*devices):
        torch.manual_seed(0)
        return [torch.rand(4, device=device).tolist() for device in devices]

    first, second, host = draw("npu", "npu", "cpu")
    assert draw("cpu", "npu") == [host, first] and host != first != second
    assert torch.rand(3, dtype=torch.int32, device="npu").tolist() == [0, 0, 0]


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        X.npu() + X
    with pytest.raises(ValueError, match="on cpu and npu:0"):
        double(X.npu(), torch.empty(4, 8))
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
        X.npu().numpy()


def test_a_view_shares_memory_and_a_transfer_does_not():
    host = X.clone()
    x = host.npu()
    x[1:3].zero_()
    x[0, x[0] > 5] = -1
    assert (x.sum().item(), host.tolist()) == (233, X.tolist())


def test_graph_runs_at_replay_on_the_memory_that_it_captured():
    x, out, graph = X.npu(), torch.zeros(4, 8, device="npu:0"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        double(x + 1, out)
        total = out.sum()
    assert not out.any()
    x.fill_(2)
    graph.replay()
    assert total.item() == 32 * 6


def test_streams_and_events():
    side, start = torch.npu.Stream(), torch.npu.Event(enable_timing=True)
    with torch.npu.stream(side):
        start.record()
        assert torch.npu.current_stream() == side != torch.npu.default_stream()
    torch.npu.current_stream().wait_stream(side)
    assert torch.npu.current_stream() == torch.npu.default_stream() and start.query()


def test_modules_train_copy_and_save():
    layer = torch.nn.Linear(8, 2)
    moved = copy.deepcopy(copy.deepcopy(layer).npu())
    for module, x in ((layer, X), (moved, X.npu())):
        module(x).square().sum().backward()
    torch.testing.assert_close(moved.weight.grad.cpu(), layer.weight.grad)
    torch.save(moved.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="npu:0")
    assert torch.equal(loaded["weight"], moved.weight)


@pytest.mark.filterwarnings("error:Dynamo")
def test_torch_compile_stays_out_of_kernels_and_of_the_stand_in():
    def model(x):
        double(x + 1, out := torch.empty_like(x))
        return out - 2

    assert torch.equal(torch.compile(model, backend="eager")(X.npu()).cpu(), 2 * X)


def test_a_model_that_torchair_would_compile_runs_eagerly():
    import torchair
    from torchair.configs.compiler_config import CompilerConfig

    config = CompilerConfig()
    config.mode, config.debug.graph_dump.type = "reduce-overhead", "py"
    for backend in torchair.get_npu_backend(compiler_config=config), "npugraph_ex":
        model = torch.compile(torch.nn.ReLU(), backend=backend, fullgraph=True)
        assert torch.equal(model((X - 9).npu()).cpu(), (X - 9).relu())


def test_the_chip_is_a_910b():
    assert torch_npu.npu.get_soc_version() == 220 and torch.npu.memory_reserved() == 0


def test_rows_that_the_data_pass_over_keep_the_callers_values():
    @pypto.frontend.jit
    def some_rows(x: pypto.Tensor(), wanted: pypto.Tensor(), out: pypto.Tensor()):
        for row in pypto.loop(4):
            if wanted[row] > 0:
                pypto.assemble(x[row : row + 1, :] * 2.0, [row, 0], out)

    wanted = torch.tensor([1, 0, 0, 1], dtype=torch.int32)
    with host_kernels():
        some_rows(X.npu(), wanted.npu(), out := torch.zeros(4, 8, device="npu"))
    assert torch.equal(out.cpu(), 2 * X * wanted[:, None])
    with pytest.raises(KernelFault, match="never written"), host_kernels():
        some_rows(X.npu(), wanted.npu(), torch.empty(4, 8, device="npu"))


def test_a_data_loader_may_pin_memory():
    assert next(iter(torch.utils.data.DataLoader(X, batch_size=4, pin_memory=True))).tolist() == X.tolist()


def test_a_format_cast_keeps_the_values():
    nz = torch_npu.npu_format_cast(x := X.npu(), torch_npu.Format.FRACTAL_NZ)
    assert (torch_npu.get_npu_format(nz), torch_npu.get_npu_format(x)) == (29, 2) and torch.equal(nz, x)


def test_operators_follow_their_formulas():
    x, weight = (X - 9).npu(), torch.arange(-8, 8, dtype=torch.int8).view(8, 2).npu()
    values, scale = torch_npu.npu_dynamic_quant(x)
    assert (values.abs().amax(1) == 127).all() and ((values * scale[:, None] - x).abs() <= scale[:, None] / 2).all()
    columns = torch.tensor([0.5, 2.0]).npu()
    product = torch_npu.npu_quant_matmul(values, weight, columns, pertoken_scale=scale, output_dtype=torch.float32)
    torch.testing.assert_close(product, (values * scale[:, None]) @ (weight * columns))
    scales = torch.full([8], 16.0).npu()
    assert torch.equal(
        torch_npu.npu_quantize(x, scales, None, torch.qint8, -1, False), (16 * x).clamp(-128, 127).char()
    )
    torch.testing.assert_close(torch_npu.npu_swiglu(x), x[:, :4] * x[:, :4].sigmoid() * x[:, 4:])
    normed, _, total = torch_npu.npu_add_rms_norm(x, x, scales)
    torch.testing.assert_close((normed, total), (torch.rms_norm(2 * x, [8], scales, 1e-6), 2 * x))
    quarter_turn = torch_npu.npu_rotary_mul(x, x * 0, x * 0 + 1)
    assert torch.equal(quarter_turn, torch.cat([-x[:, 4:], x[:, :4]], 1))


def test_any_other_is_refused_by_name():
    from torch_npu import npu_fusion_attention

    assert not hasattr(torch_npu, "npu_fusion_attention")
    with pytest.raises(NotImplementedError, match=r"no torch_npu\.npu_fusion_attention"):
        npu_fusion_attention()
    with pytest.raises(NotImplementedError, match=r"no torch\.npu\.memory_snapshot"):
        torch.npu.memory_snapshot()


def test_the_stand_in_passes_no_check(capsys):
    assert cli.main(["check", "softmax", "--run_mode", "npu"]) == 2
    assert "PASS" not in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="needs a chip"):
        import_torch_npu()
