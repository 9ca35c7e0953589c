"""The cache of built files: damage is mended, and a disk that is full or closed is named."""

import errno
import os
import tempfile
import threading

import pytest
import torch

pypto = pytest.importorskip("pypto")

from emu.support import on_chip  # noqa: E402
from tilebook.ascend.worker import Worker  # noqa: E402
from tilebook.environment import builds, host_compiler  # noqa: E402
from tilebook.errors import SetupError, UnsupportedError  # noqa: E402
from tilebook.softchip import build, launch  # noqa: E402


@pytest.fixture
def made(tmp_path, monkeypatch):
    """Gives a file of a fresh cache, and lists each build."""
    monkeypatch.setenv("TILEBOOK_CACHE_DIR", str(tmp_path / "a cache"))

    def get(name="file"):
        return builds.kept(name, lambda _, path: get.builds.append(path.write_bytes(b"built" * 100)))

    get.builds = []
    return get


@pytest.mark.parametrize("damage", [lambda data: bytes(len(data)), lambda data: data[:-1], lambda _: b""])
@pytest.mark.parametrize("suffix", ["", ".sum"])
def test_a_damaged_file_is_built_again(made, damage, suffix):
    path = made()
    assert made() == path and len(made.builds) == 1
    victim = path.with_name(path.name + suffix)
    (spoiled := path.with_name("spoiled")).write_bytes(damage(victim.read_bytes()))
    spoiled.replace(victim)
    assert made().read_bytes() == b"built" * 100 and len(made.builds) == 2


def test_rivals_build_once(made):
    threads = [threading.Thread(target=made) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(made.builds) == 1


def test_the_oldest_kernels_make_room(made, monkeypatch):
    monkeypatch.setattr(builds, "MOST_FILES", 24)
    library = made("chip")
    kernels = [made(f"kernel-{number}") for number in range(20)]
    assert len(os.listdir(library.parent)) <= 24
    assert library.exists() and kernels[-1].exists() and not kernels[0].exists()


def test_a_cache_that_cannot_be_written_is_named(made, tmp_path):
    (tmp_path / "a cache").touch()
    with pytest.raises(SetupError, match="Set TILEBOOK_CACHE_DIR"):
        made()


def test_a_disk_that_fills_under_the_compiler_is_named_and_nothing_half_built_stays(made, tmp_path, monkeypatch):
    (compiler := tmp_path / "g++").write_text("#!/bin/sh\necho 'as: No space left on device' >&2; exit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"The disk is full.*TILEBOOK_CACHE_DIR"):
        builds.kept("file", lambda supervisor, path: host_compiler.compile_source(supervisor, "", path, []))
    assert {path.name for path in (tmp_path / "a cache/builds").iterdir()} <= {"file.lock"}


def test_a_disk_that_fills_under_pypto_is_named_and_blames_no_kernel(monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with Worker(lambda: os.abort()) as worker, pytest.raises(SetupError, match=r"The disk is full.*TMPDIR"):
        monkeypatch.setattr(tempfile, "TemporaryFile", full)
        worker.result()


@pypto.frontend.jit
def scaled(x: pypto.Tensor([8, 8]), out: pypto.Tensor([8, 8]), factor):
    pypto.set_vec_tile_shapes(8, 8)
    out[:] = x * factor


def test_a_zeroed_kernel_in_the_cache_still_runs_as_device_code(tmp_path, monkeypatch):
    shared = launch.prepare().parent
    monkeypatch.setenv("TILEBOOK_CACHE_DIR", str(tmp_path))
    (tmp_path / "builds").mkdir()
    for path in shared.glob("[chs]*-*"):  # all but the kernels
        if not path.name.endswith(".lock"):
            (tmp_path / "builds" / path.name).symlink_to(path)
    on_chip(scaled, torch.randn(8, 8), torch.zeros(8, 8), 3.0)
    (kernel,) = tmp_path.glob("builds/kernel-*.so")
    kernel.write_bytes(bytes(kernel.stat().st_size))
    x, out = torch.randn(8, 8), torch.zeros(8, 8)
    on_chip(scaled, x, out, 3.0)
    assert torch.equal(out, 3 * x) and kernel.read_bytes().startswith(b"\x7fELF")


def test_code_that_the_software_chip_lacks_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="TIMG2COL") as caught:
        build.shared_object("void task() { pto::TIMG2COL(); }")
    assert caught.value.exit_status == 2
