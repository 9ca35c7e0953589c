"""Which release of PyPTO is in use, and what follows from that."""

import pytest

from tilebook.cli.doctor import probes
from tilebook.contract import catalog
from tilebook.environment import cann, imports, versions
from tilebook.errors import SetupError


@pytest.fixture
def release(host, monkeypatch):
    """Makes a PyPTO of that number and that entry.py the one in use."""

    def install(number, entry=""):
        host.install("pypto", version=number)
        folder = host.write("site/pypto/frontend/parser/entry.py", entry).parents[2]
        monkeypatch.setattr(imports, "location", lambda _: folder)
        monkeypatch.setattr(versions, "in_use", versions.in_use.__wrapped__)

    return install


@pytest.mark.parametrize(("number", "entry", "name"), [("0.2.0", "", "0.2.0"), ("0.2.1", "ACCURACY_LEVEL", "9.1")])
def test_a_release_is_known_by_its_own_files(release, number, entry, name):
    release(number, entry)
    assert versions.require_tried().name == name


@pytest.mark.parametrize(("number", "entry"), [("0.2.1", "new_ir"), ("0.1.2", ""), ("0.3.0", "ACCURACY_LEVEL")])
def test_the_host_modes_refuse_any_other(release, number, entry):
    release(number, entry)
    with pytest.raises(SetupError, match=rf"0\.2\.0 and 9\.1, but .*site/pypto .* {number}\. The npu mode runs"):
        versions.require_tried()


@pytest.mark.parametrize(
    ("number", "entry", "too_old", "enough"),
    [("0.2.0", "", "24.1.rc3", "25.2.0"), ("0.2.1", "ACCURACY_LEVEL", "25.3.1", "25.5.0"), ("9", "", "25.2.0", "26.0")],
)
def test_the_driver_is_held_to_the_release(release, host, monkeypatch, number, entry, too_old, enough):
    release(number, entry)
    monkeypatch.setattr(cann, "DRIVER_INFO", host.write("version.info", f"Version={enough}\n"))
    assert probes.driver().startswith(enough)
    host.write("version.info", f"Version={too_old}\n")
    with pytest.raises(SetupError, match=f"The driver is {too_old}, and this PyPTO needs 25"):
        probes.driver()


UNTRIED = """
import sys, traceback
from tilebook.cli import sample
from tilebook.environment import versions

def in_use():  # the fake chip computes with emu, which must know the truth
    in_chip = any("sitecustomize" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return versions.V0_2 if in_chip else None

versions.in_use = in_use
sys.exit(sample.main(None))
"""


@pytest.mark.parametrize(("mode", "status"), [("npu", 0), ("sim", 2), ("emu", 2)])
def test_an_untried_release_still_runs_on_a_box(box, mode, status):
    pytest.importorskip("pypto")
    words = f"--sample={catalog.shipped_folder() / 'prelu'}", "--shape=9x70", "--pdb", f"--run_mode={mode}"
    done = box.python("-c", UNTRIED, *words)
    assert (done.returncode, "another release" in done.text) == (status, bool(status)), done.text
