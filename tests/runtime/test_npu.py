"""The npu mode from end to end, on the fake box: all of our code and PyPTO's call, down to its C++ launch."""

import json
import re
from pathlib import Path

from tilebook.contract import catalog

SOFTMAX = catalog.shipped_folder() / "softmax/softmax.py"
SMALL = ("--shape", "9x70", "--dtype", "fp16")
FAKE_BOX = Path(__file__).parents[1] / "fake_box"


def rows(done):
    return json.loads(done.stdout)


def test_a_sample_runs_on_the_named_device_and_its_stream(box):
    done = box.python(SOFTMAX, *SMALL, TILE_FWK_DEVICE_ID=1)
    assert done.returncode == 0, done.text
    assert "npu mode: Ascend910B3 (npu:1), CANN 9.0.0" in done.stdout
    assert "torch_npu µs" in done.stdout
    events = box.events()
    launches = {(e["device"], e["current_device"], e["stream"]) for e in events if e["event"] == "launch"}
    assert launches == {(1, 1, 1001)}
    assert {(e["device"], e["finished"]) for e in events if e["event"] == "read"} == {(1, True)}


def test_every_sample_passes_with_a_time_beside_the_peer(box):
    done = box.tilebook("check", "--shape", "3x10x20", "--dtype", "bf16", "--json", "-")
    assert done.returncode == 0, done.text
    shipped = {op.name for folder in catalog.samples_in(catalog.shipped_folder()) for op in catalog.operators(folder)}
    assert {row["op"] for row in rows(done)} == shipped
    for row in rows(done):
        assert (row["mode"], row["passed"]) == ("npu", True)
        assert row["time_us"] > 0
        assert row["peers_us"]["torch_npu"] > 0


def test_linspace_takes_its_ends_from_the_chip_without_reading_them(box):
    script = """
import torch, torch_npu
from tilebook import ops
got = ops.linspace(torch.tensor(1.0).to("npu:1"), torch.tensor(3).to("npu:1"), 3)
torch.npu.synchronize(1)
print(got.device, got.tolist())
"""
    done = box.python("-c", script)
    assert done.stdout == "npu:1 [1.0, 2.0, 3.0]\n", done.text
    assert [event["event"] for event in box.events()] == ["launch", "synchronize", "read"]


def test_a_wrong_kernel_fails(box, own_sample):
    copy = own_sample("wrong", powers="pypto.abs(block)") / "wrong.py"
    done = box.python(copy, *SMALL, "--json", "-")
    assert done.returncode == 1
    assert "worst at" in rows(done)[0]["problem"]


def test_an_operator_that_torch_npu_lacks_is_still_checked(box):
    done = box.python(SOFTMAX, *SMALL, "--json", "-", FAKE_NPU_LACKS="_softmax")
    assert done.returncode == 0, done.text
    assert rows(done)[0]["peers_us"] == {}


def test_bench_measures_beside_torch_npu(box):
    done = box.tilebook("bench", "softmax", *SMALL, "--json", "-")
    assert done.returncode == 0, done.text
    (row,) = rows(done)
    assert row["mode"] == "npu"
    assert "cycles" not in row
    assert list(row["peers_us"]) == ["torch_npu"]


def test_tune_keeps_a_measured_tiling_for_the_chip(box, own_sample):
    """One candidate, so that the search ends by itself."""
    folder = own_sample("tuned", space="Space(Tiling(4, width, 4, 80, 1))")
    done = box.tilebook("tune", folder, *SMALL, "--budget", "600", TILE_FWK_DEVICE_ID=1)
    assert done.returncode == 0, done.text
    (entry,) = json.loads((box.folder / "tilings.json").read_text())["entries"]
    assert (entry["operator"], entry["basis"], entry["chip"]) == ("tuned", "measured", "Ascend910B3")
    assert {event["device"] for event in box.events() if event["event"] == "launch"} == {1}


SAMPLE = [str(SOFTMAX), "--run_mode", "npu"]
BROKEN_BOXES = [
    (SAMPLE, {"TILE_FWK_DEVICE_ID": "npu:0"}, "not a device number.*export TILE_FWK_DEVICE_ID=0"),
    (SAMPLE, {"TILE_FWK_DEVICE_ID": "2", "ASCEND_RT_VISIBLE_DEVICES": "2,3"}, "sees devices 0 to 1.*renumbers"),
    (SAMPLE, {"FAKE_NPU_COUNT": "0"}, "sees no NPU.*npu-smi info"),
    (SAMPLE, {"FAKE_NPU_BROKEN": "1"}, "NPU 0 cannot be opened.*507033.*\n.*npu-smi info"),
    (SAMPLE, {"FAKE_NPU_NAME": "Ascend310P3"}, "is an Ascend310P3.*Atlas A2"),
    (SAMPLE, {"FAKE_NPU_MISSING_LIBRARY": "libhccl.so"}, "libhccl.so.*set_env.sh"),
    (SAMPLE, {"FAKE_NPU_VERSION": "2.1.0.post8"}, "2.1.0.post8 is not built for torch.*pip install 'torch_npu=="),
    (SAMPLE, {"ASCEND_HOME_PATH": ""}, "CANN is not set up.*set_env.sh"),
    (SAMPLE, {"ASCEND_HOME_PATH": "."}, "pto-isa headers are not in.*PTO_TILE_LIB_CODE_PATH"),
    # With no --run_mode, these must not drop to the host.
    ([str(SOFTMAX)], {"FAKE_NPU_COUNT": "0"}, "sees no NPU"),
    (["tilebook", "check"], {"FAKE_NPU_COUNT": "0"}, "sees no NPU"),
    (["tilebook", "bench", "softmax"], {"FAKE_NPU_COUNT": "0"}, "sees no NPU"),
    (["tilebook", "tune", "softmax", *SMALL], {"FAKE_NPU_COUNT": "0"}, "sees no NPU"),
]
# Each case runs in a fork of one process, to pay for importing torch once.
RUN_EACH = """
import json, os, runpy, sys, pypto

for number, (argv, changes, _) in enumerate(json.loads(sys.argv[1])):
    if os.fork() == 0:
        sys.stdout = sys.stderr = open(f"{number}.txt", "w", buffering=1)
        sys.argv = argv
        os.environ.update(changes)
        try:
            (runpy.run_module if argv[0] == "tilebook" else runpy.run_path)(argv[0], run_name="__main__")
        except SystemExit as end:
            os._exit(end.code)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_broken_box_exits_2_with_the_fix_and_nothing_else(box):
    done = box.python("-c", RUN_EACH, json.dumps(BROKEN_BOXES))
    for number, (*_, expected) in enumerate(BROKEN_BOXES):
        said = (box.folder / f"{number}.txt").read_text()
        assert re.fullmatch(f"tilebook: .*{expected}.*\n", said), said
    assert done.stdout.split() == ["2"] * len(BROKEN_BOXES)


def test_a_box_without_torch_npu(box):
    done = box.python(SOFTMAX, PYTHONPATH=FAKE_BOX / "chip")
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch("tilebook: torch_npu is not installed. Run `pip install 'torch_npu==.*\n", done.stderr)


def test_a_fault_on_the_chip_fails_the_case_with_a_hint(box):
    done = box.python(SOFTMAX, *SMALL, FAKE_NPU_FAULT="synchronize stream failed, retcode 507018")
    assert done.returncode == 1
    assert "507018" in done.text
    assert "too old for PyPTO" in done.text
    assert "Traceback" not in done.text


COMPILE_FAILURES = """
import pypto, torch
from tilebook.ascend import npu
from tilebook.errors import KernelError

@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def too_big(x: pypto.Tensor([], pypto.DT_FP32), out: pypto.Tensor([], pypto.DT_FP32)):
    pypto.set_vec_tile_shapes(256, 512)
    out[:] = pypto.exp(x)

device = npu.device()
x = torch.ones(256, 512, device=device)
for launch in too_big, too_big, lambda *_: 1 / 0:
    try:
        with npu.scope(device):
            launch(x, torch.empty_like(x))
    except (KernelError, ZeroDivisionError) as error:
        print("caught", type(error).__name__, repr(str(error)))
"""


def test_a_failed_compile_is_explained_and_leaves_no_output_folder(box):
    done = box.python(box.write("kernel.py", COMPILE_FAILURES), FAKE_NPU_COMPILES=1)
    first, second, own = (line for line in done.stdout.splitlines() if line.startswith("caught"))
    assert "kernel.py:8: in too_big" in first
    assert "exceeds MEM_UB" in first
    assert "An earlier compile failed" in second
    assert "ZeroDivisionError" in own
    assert not (box.folder / "output").exists()


THREADS_AND_STREAMS = """
from concurrent.futures import ThreadPoolExecutor
import torch, torch_npu
from tilebook import ops

def work(index):
    x = torch.randn(5, 33 + index)
    if index % 2:
        with torch.npu.device(1), torch.npu.stream(torch.npu.Stream()):
            got = ops.softmax(x.to("npu:1"))
    else:
        got = ops.softmax(x.to("npu:1"))
    assert got.device == torch.device("npu:1") and torch.npu.current_device() == 0
    torch.testing.assert_close(got.cpu(), x.softmax(-1))

with ThreadPoolExecutor(4) as pool:
    list(pool.map(work, range(8)))
"""


def test_launches_from_threads_follow_their_tensors_and_never_overlap(box):
    done = box.python("-c", THREADS_AND_STREAMS)
    assert done.returncode == 0, done.text
    last, waits = None, set()
    for event in box.events():
        if event["event"] == "wait":
            waits.add((event["stream"], event["after"]))
        elif event["event"] == "launch":
            assert event["current_device"] == 1
            assert last in (None, event["stream"]) or (event["stream"], last) in waits
            last, waits = event["stream"], set()
    assert len({event["stream"] for event in box.events() if event["event"] == "launch"}) == 5


TIMING = """
import time
from tilebook.ascend import npu

npu.device()
from torch_npu import npu as runtime

clock, queued = 0.0, []
costs = iter([30.0])  # the first call compiles

def finish(device=None):
    global clock
    clock += sum(queued)
    queued.clear()

runtime.synchronize, time.perf_counter = finish, lambda: clock
queued.append(5.0)  # earlier work, still running
print(round(npu.time_us(lambda: queued.append(next(costs, 40e-6))), 3))
"""


def test_a_time_counts_the_work_on_the_chip_and_not_the_warm_up(box):
    """On a made-up clock, which moves only when the chip is waited for."""
    assert box.python("-c", TIMING).stdout == "40.0\n"
