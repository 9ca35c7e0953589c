"""A worker's start and end, which run code that other libraries left in the process."""

import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
import time

import pytest
import torch

from tilebook.ascend.worker import Worker
from tilebook.errors import KernelError


def test_it_ends_cleanly_after_the_profiler_with_what_c_printed():
    with torch.profiler.profile():
        torch.ones(3).sum()
    with Worker(lambda: ctypes.CDLL(None).printf(b"unflushed")) as worker:
        assert worker.result() == len("unflushed")
        assert worker.screen.read_text() == "unflushed"


def test_a_library_that_calls_exit_is_reported_with_its_status():
    with Worker(lambda: ctypes.CDLL(None).exit(3)) as worker, pytest.raises(KernelError, match="exit status 3"):
        worker.result()


def test_a_crash_after_the_job_has_returned_is_still_a_crash():
    libc = ctypes.CDLL(None)
    with Worker(lambda: libc.on_exit(libc.abort, None)) as worker, pytest.raises(KernelError, match="crashed"):
        worker.result()


def test_ctrl_c_during_the_fork_is_not_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    presses = [signal.SIGINT]  # a hook cannot be removed, so it fires once
    os.register_at_fork(after_in_parent=lambda: presses and signal.raise_signal(presses.pop()))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Worker(lambda: None)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert not list(tmp_path.glob("tilebook-*"))


@pytest.mark.parametrize(
    ("job", "limits", "message"),
    [
        (lambda: time.sleep(600), {"seconds": 0.2}, "stopped after 0.2 s"),
        (lambda: (b"x" * 2**28, time.sleep(600)), {"memory": 2**26}, "GB of memory"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), {}, r"crashed \(Segmentation fault\)"),
        (lambda: sys.exit(0), {}, "crashed"),
        (lambda: 1 / 0, {}, "ZeroDivisionError"),
    ],
)
def test_a_worker_that_goes_wrong_is_reported_and_cleared_away(job, limits, message):
    with Worker(job, **limits) as worker, pytest.raises(KernelError, match=message):
        worker.result()
    assert not worker.folder.exists() and not os.path.exists(f"/proc/{worker.pid}")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_when_its_owner_is_killed_its_folder_and_its_programs_go_too(tmp_path, how):
    started, alive = os.pipe()  # reads as ended once every process that holds it has gone

    def job():
        subprocess.run(["sh", "-c", "echo; exec sleep 600"], stdout=alive)

    def own():
        tempfile.tempdir = str(tmp_path)
        Worker(job).result()

    with Worker(own) as owner:
        os.close(alive)
        assert os.read(started, 1) == b"\n" and list(tmp_path.glob("tilebook-*"))
        os.kill(owner.pid, how)
        assert select.select([started], [], [], 300)[0] and os.read(started, 1) == b""
        assert any(not list(tmp_path.glob("tilebook-*")) or time.sleep(0.01) for _ in range(30_000))
    os.close(started)
