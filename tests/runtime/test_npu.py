"""The npu mode from end to end, on the fake box: all of our code and PyPTO's call, down to its C++ launch."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

from machines import FAKE_BOX, ROOT
from tilebook.contract import catalog

SOFTMAX = catalog.shipped_folder() / "softmax/softmax.py"
SMALL = ("--shape", "9x70", "--dtype", "fp16")


def rows(done):
    return json.loads(done.stdout)


def test_a_sample_runs_on_the_named_device_and_its_stream(box):
    (box.folder / "my tmp").mkdir()
    done = box.python(SOFTMAX, *SMALL, "--json", "-", TILE_FWK_DEVICE_ID=1, TMPDIR=box.folder / "my tmp")
    assert done.returncode == 0, done.text
    assert done.stderr.count("npu mode: Ascend910B3 (npu:1), CANN 9.0.0") == 1
    assert "torch_npu µs" in done.stderr
    (row,) = rows(done)
    assert row["time_us"] > 0 and row["peers_us"]["torch_npu"] > 0
    events = box.events()
    launches = {(e["device"], e["current_device"], e["stream"]) for e in events if e["event"] == "launch"}
    assert launches == {(1, 1, 1001)}
    assert {(e["device"], e["finished"]) for e in events if e["event"] == "read"} == {(1, True)}


LIBRARY = """
import json, os, torch, torch_npu
from tilebook import ops
from tilebook.ascend import npu
from tilebook.check import runner, selection

got = ops.linspace(torch.tensor(1.0).to("npu:1"), torch.tensor(3).to("npu:1"), 3)
torch.npu.synchronize(1)
print(got.device, got.tolist())
del os.environ["FAKE_NPU_EVENTS"]

os.environ["FAKE_NPU_LACKS"] = "_softmax"
row = runner.check(*selection.own_shape(ops.softmax.operator, "9x70", "fp16"), "npu", npu.device(), gradients=False)
print(row["passed"], row["peers_us"])

for name, cores in ("Ascend910B4-1", ""), ("Ascend910B2C", "0 0"), ("Ascend910_9362", "20 40"):
    os.environ.update(FAKE_NPU_NAME=name, FAKE_NPU_CORES=cores)
    print(*npu.chip_of.__wrapped__(npu.device())[:2])
"""


def test_the_library_on_a_box(box):
    done = box.python("-c", LIBRARY, TILE_FWK_DEVICE_ID=1)
    assert done.returncode == 0, done.text
    linspace, without_a_peer, *cores = done.stdout.splitlines()
    assert linspace == "npu:1 [1.0, 2.0, 3.0]"
    assert [event["event"] for event in box.events()] == ["launch", "synchronize", "read"]  # it never read its ends
    assert without_a_peer == "True {}"
    assert cores == ["20 40", "24 48", "20 40"]
    assert not (box.folder / "output").exists() and not box.left_behind()


SECOND_CHIP = """
import torch, torch_npu
from tilebook import ops
from tilebook.errors import UnsupportedError

for index in 1, 0, 1:
    try:
        print(ops.softmax(torch.ones(1, 2, device=f"npu:{index}")).tolist())
    except UnsupportedError as error:
        print(error)
"""


def test_a_second_chip_is_refused_and_the_first_goes_on(box):
    first, second, again = box.python("-c", SECOND_CHIP).stdout.splitlines()
    assert first == again == "[[0.5, 0.5]]"
    assert re.match("This process has launched on npu:1, so it cannot launch on npu:0.*a process for each chip", second)
    assert [event["device"] for event in box.events() if event["event"] == "launch"] == [1, 1]


CAPTURE = """
import os, pypto, torch, torch_npu
from tilebook import ops
from tilebook.errors import UnsupportedError

def first(tensor):
    return tensor[0]

@pypto.frontend.jit
def double(x: pypto.Tensor(), lengths: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(1, 8)
    for i in pypto.loop(first(lengths)):
        out[i : i + 1, :] = x[i : i + 1, :] * 2.0

@pypto.frontend.jit
def triple(x: pypto.Tensor(), lengths: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(1, 8)
    out[:] = x * 3.0

def attempt(kernel, capturing):
    torch.npu.is_current_stream_capturing = lambda: capturing
    try:
        print(ops.Plan(ops.silu, x, kernel_map={"npu": lambda out, x: kernel(x, lengths, out)})(x).sum().item())
    except UnsupportedError as error:
        print(error)

x, lengths = torch.ones(2, 8).npu(), torch.tensor([2], dtype=torch.int32).npu()
for call in (double, True), (double, False), (double, True), (triple, True):
    attempt(*call)
os.environ["TILEBOOK_LENGTHS_SET_BEFORE_REPLAY"] = "1"
attempt(double, True)
"""


def test_a_graph_may_not_capture_a_kernel_whose_scheduler_reads_lengths(box):
    (box.folder / "cann/toolkit/toolchain/hcc/bin/aarch64-target-linux-gnu-g++").unlink()
    done = box.python(box.write("capture.py", CAPTURE), FAKE_NPU_COMPILES=1)
    assert done.returncode == 0, done.text
    cold, eager, warm, without_lengths, promised = done.stdout.splitlines()
    assert cold == warm and re.match("double cannot be captured.*reads `lengths`.*outside the graph", warm)
    assert (eager, without_lengths, promised) == ("32.0", "48.0", "32.0")


TRANSFERRED = """
import torch, torch_npu
from torch_npu.contrib import transfer_to_npu
from tilebook import ops
from tilebook.pytorch.huggingface.known import require_kernel

x = torch.ones(2, 2, device="cuda", requires_grad=True)
assert x.is_cuda
ops.softmax(x)[0, 0].backward()
print(x.grad.tolist(), ops.Plan(ops.softmax, x)(x.detach()).device)
print(ops.linspace(0, 1, 3, device="cuda").device)
require_kernel(ops.attention, torch.nn.Linear(2, 2).cuda())  # it has no Triton twin
"""


def test_tensors_that_claim_to_be_on_a_gpu_run_the_pypto_kernels(box):
    done = box.python("-c", TRANSFERRED)
    assert (done.returncode, done.stdout) == (0, "[[0.25, -0.25], [0.0, 0.0]] npu:0\nnpu:0\n"), done.text
    assert sum(event["event"] == "launch" for event in box.events()) == 4


def test_every_chip_is_checked_and_the_bad_ones_are_named(box, own_sample):
    own_sample("first")
    folder = own_sample("second").parent
    flags = "--devices", "all", "--case", "matrix", "--dtype", "fp32", "--json", "-", "--junit", "r.xml"
    done = box.tilebook("check", folder, *flags, FAKE_NPU_COUNT=3, FAKE_NPU_BROKEN=0, FAKE_NPU_WRONG=2)
    assert done.returncode == 2, done.text
    verdicts = [(row["device"], row["op"], row["passed"]) for row in rows(done)]
    assert verdicts == [(device, name, device == 1) for device in range(3) for name in ("first", "second")]
    assert "worst at" in rows(done)[-1]["problem"]
    assert re.search(r"second +FAIL not run +PASS 1 of 1 +FAIL 0 of 1", done.stderr)
    assert re.search(r"FAIL device 0 did not start: .*\n.*NPU 0 cannot be opened", done.stderr)
    assert done.stderr.endswith("FAIL device 2: first, second\nFAIL 1 of 3 devices in npu mode\n")
    suites = ElementTree.parse(box.folder / "r.xml").getroot()
    failures = [(suite.find("*/property").get("value"), suite.get("failures")) for suite in suites]
    assert failures[::2] == [("0", "1"), ("1", "0"), ("2", "1")]
    assert {event["device"] for event in box.events() if event["event"] == "launch"} == {1, 2}
    assert not box.left_behind()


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
    (SAMPLE, {"FAKE_NPU_BROKEN": "0"}, "NPU 0 cannot be opened.*507033.*\n.*npu-smi info"),
    (SAMPLE, {"FAKE_NPU_NAME": "Ascend310P3"}, "is an Ascend310P3.*Atlas A2"),
    (SAMPLE, {"FAKE_NPU_MISSING_LIBRARY": "libhccl.so"}, "libhccl.so.*set_env.sh"),
    (SAMPLE, {"FAKE_NPU_VERSION": "2.1.0.post8"}, "2.1.0.post8 is not built for torch.*pip install 'torch_npu=="),
    (SAMPLE, {"ASCEND_HOME_PATH": ""}, "CANN is not set up.*set_env.sh"),
    (SAMPLE, {"ASCEND_HOME_PATH": "."}, "pto-isa headers are not in.*PTO_TILE_LIB_CODE_PATH"),
    ([*SAMPLE, "--keep-output", "my files"], {}, "cannot compile in .*my files.*no space"),
    (["tilebook", "check", "--devices", "0,2"], {}, "--devices names 2, but the npu mode sees devices 0 to 1"),
    (["tilebook", "check", "--devices", "all", "--run_mode", "emu"], {}, "runs on the host"),
    (["tilebook", "check", "--devices", "all"], {"FAKE_NPU_COUNT": "0"}, "sees no NPU"),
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


def test_the_stand_in_never_mends_a_broken_box(box):
    """The box has no torch_npu, and `tilebook run` provides one."""
    box.env |= {"PYTHONPATH": FAKE_BOX / "chip", "PATH": f"{Path(sys.executable).parent}:{box.env['PATH']}"}
    done = box.tilebook("run", "-m", "tilebook", "check", "--run_mode", "npu")
    assert done.returncode == 2 and "the npu mode needs a chip" in done.stderr and "PASS" not in done.text
    done = box.run(ROOT / "scripts/run_all.sh", LD_LIBRARY_PATH=box.env["ASCEND_HOME_PATH"])
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch("tilebook: torch_npu is not installed. Run `pip install 'torch_npu==.*/cpu`.*\n", done.stderr)


def test_a_fault_on_the_chip_fails_the_case_with_a_hint(box):
    done = box.tilebook("bench", "softmax", *SMALL, FAKE_NPU_FAULT="synchronize stream failed, retcode 507018")
    assert done.returncode == 1
    assert "507018" in done.text
    assert "too old for PyPTO" in done.text
    assert "Traceback" not in done.text


def compiling(box, own_sample, **parts):
    """A sample whose kernel PyPTO really compiles, down to running the fake bisheng."""
    (box.folder / "cann/toolkit/toolchain/hcc/bin/aarch64-target-linux-gnu-g++").unlink()
    box.env |= {"FAKE_NPU_COMPILES": 1, "FAKE_NPU_REFUSES": "TAbs"}
    return own_sample("mine", **parts) / "mine.py"


def test_failed_compiles_are_explained_and_spoil_no_later_case(box, own_sample):
    """The device compiler refuses the first case, and PyPTO's own passes the second."""
    powers = "pypto.abs(block) if width == 50 else pypto.exp(block - pypto.amax(block, -1, True))"
    space = "Space(Tiling(256, width, 256, 512, 1) if width == 512 else Tiling(8, width, 8, 64, 1))"
    file = compiling(box, own_sample, powers=powers, space=space)
    with file.with_name("spec.py").open("a") as spec:
        spec.write("CASES.insert(1, Case('too_big', (256, 512), quick=True))\n")
    done = box.python(file, "matrix", "too_big", "rank_3", "--dtype=fp32", "--json", "-")
    assert done.returncode == 1 and done.stderr.endswith("FAIL mine: 1 of 3 cases in npu mode\n"), done.text
    refused, too_big, last = rows(done)
    assert "error: static assertion failed: no TAbs on this chip" in refused["problem"]
    kept = Path(re.search("The source is kept in (.*)", refused["problem"])[1])
    assert any("TAbs" in source.read_text() for source in kept.glob("kernel_aicore/*.cpp"))
    assert re.search(r"mine.py:\d+: in kernel", too_big["problem"])
    assert last["passed"]
    assert box.left_behind() == [kept.parent] and not (box.folder / "output").exists()


def test_a_program_of_the_users_own_is_told_where_the_source_is(box, own_sample):
    compiling(box, own_sample)
    box.write("bin/objcopy", "#!/bin/sh\necho 'objcopy: error: out of space' >&2; exit 1").chmod(0o755)
    program = "import torch, torch_npu; from tilebook import ops; ops.softmax(torch.ones(4, 64, device='npu'))"
    done = box.python("-c", program, PATH=f"{box.folder}/bin:{box.env['PATH']}")
    assert "objcopy: error: out of space" in done.stderr
    kept = re.search("KernelError: .*has said why on stderr.\nThe source is kept in (.*)", done.stderr)
    assert kept and list(Path(kept[1]).glob("*/*.cpp")), done.text


def test_a_box_on_which_nothing_compiles_stops_at_the_first_case(box, own_sample):
    file = compiling(box, own_sample, powers="pypto.abs(block)")
    box.write("cann/include/pto/common/pto_instr.hpp", "SaturationMode DivAlgorithm")
    done = box.tilebook("check", file, "--json", "-")
    assert done.returncode == 2
    assert [(row["case"], row["device"]) for row in rows(done)] == [("matrix", 0), ("process", 0)]
    assert re.search("lack TSETFMATRIX.*git clone -b 9.0.0", done.stderr)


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
