"""The headers and the programs that a launch needs."""

import pytest

from machines import FAKE_BOX
from tilebook.environment import device_compiler, imports
from tilebook.errors import SetupError

RELEASES = {"8.5": "", "9.0": "SaturationMode TSETFMATRIX", "9.1": "SaturationMode SETFMATRIX DivAlgorithm"}


@pytest.fixture
def cann(host, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(host.folder))
    monkeypatch.delenv("PTO_TILE_LIB_CODE_PATH", raising=False)
    return lambda release: host.write("include/pto/common/pto_instr.hpp", RELEASES[release])


def test_the_installed_pypto_needs_the_headers_of_9_0(cann, host):
    if not imports.location("pypto"):
        pytest.skip("pypto is not installed")
    cann("9.0")
    assert str(host.folder) in device_compiler.require_matching_headers()
    for release, lacking in ("8.5", "SaturationMode and TSETFMATRIX"), ("9.1", "TSETFMATRIX"):
        cann(release)
        with pytest.raises(SetupError, match=f"lack {lacking}, so no kernel.*git clone -b 9.0.0"):
            device_compiler.require_matching_headers()
    host.write("python/site-packages/pypto/__init__.py")
    with pytest.raises(SetupError, match=f"this CANN brings.*PYTHONPATH={host.folder}/python/site-packages:"):
        device_compiler.require_matching_headers()


def test_canns_own_pypto_needs_its_own_headers(cann, host, monkeypatch):
    host.write("pypto/lib/include/tileop/binary.h", "pto::SaturationMode pto::DivAlgorithm")
    monkeypatch.setattr(imports, "location", lambda _: host.folder / "pypto")
    cann("9.1")
    assert str(host.folder) in device_compiler.require_matching_headers()
    cann("9.0")
    with pytest.raises(SetupError, match=r"lack DivAlgorithm.*unset PTO_TILE_LIB_CODE_PATH"):
        device_compiler.require_matching_headers()


def test_each_missing_program_is_named_with_its_source(cann, host, monkeypatch):
    monkeypatch.setenv("PATH", str(FAKE_BOX / "bin"))
    with pytest.raises(SetupError, match=r": make, g\+\+, ld, objcopy. Run `apt-get install binutils g\+\+ make`"):
        device_compiler.require_programs()
    for name in "make", "g++", "ld", "objcopy":
        host.write(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(host.folder))
    with pytest.raises(SetupError, match=r"on PATH: bisheng, ld.lld. CANN's toolkit brings"):
        device_compiler.require_programs()
    with pytest.raises(SetupError, match="AI CPU"):
        device_compiler.require_control_compiler()


@pytest.mark.parametrize(("release", "pair"), [("9.0.0", "2.8.0 torch_npu==2.8.0.post4"), ("9.1.0", "2.12.0")])
def test_the_install_command_fits_the_cann_and_names_the_cpu_index(cann, host, release, pair):
    if imports.location("torch_npu"):
        pytest.skip("torch_npu is installed")
    host.write("compiler/version.info", f"Version={release}")
    with pytest.raises(SetupError, match=f"pip install torch=={pair}.* --extra-index-url .*/whl/cpu`"):
        imports.import_torch_npu()
