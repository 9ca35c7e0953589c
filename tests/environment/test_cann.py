"""Finding CANN and pto-isa on disk."""

import pytest

from tilebook.environment import cann
from tilebook.errors import SetupError


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "ascend-toolkit/latest").mkdir(parents=True)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(folder))
    monkeypatch.delenv("PTO_TILE_LIB_CODE_PATH", raising=False)
    return folder


def test_a_home_that_is_no_folder(home):
    home.rmdir()
    with pytest.raises(SetupError, match=r"latest, which is no folder.*unset ASCEND_HOME_PATH"):
        cann.require_home()


def test_the_script_is_found_beside_the_home(home):
    (home.parent / "set_env.sh").touch()
    assert cann.how_to_load() == f"Run `source {home.parent}/set_env.sh`."


def test_a_wrong_pto_isa_variable_does_not_fall_back(home, monkeypatch):
    (home / "include/pto").mkdir(parents=True)
    assert cann.require_pto_isa() == home / "include/pto"
    monkeypatch.setenv("PTO_TILE_LIB_CODE_PATH", str(home.parent))
    with pytest.raises(SetupError, match="which has no include/pto"):
        cann.require_pto_isa()


def test_headers_where_pypto_does_not_look_are_pointed_to(home, monkeypatch):
    (home / "aarch64-linux/include/pto").mkdir(parents=True)
    with pytest.raises(SetupError, match=f"export PTO_TILE_LIB_CODE_PATH={home}/aarch64-linux`"):
        cann.require_pto_isa()
    monkeypatch.setenv("PTO_TILE_LIB_CODE_PATH", str(home / "aarch64-linux"))
    assert cann.require_pto_isa() == home / "aarch64-linux/include/pto"
