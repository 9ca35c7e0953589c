"""A worker's start and end, which run code that other libraries left in the process."""

import ctypes
import os
import signal
import tempfile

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
