"""The manual stays true: the tutorial is run block by block, and every link leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("samples/*/README.md")])


def test_the_tutorial(tmp_path):
    pytest.importorskip("pypto")
    text = (ROOT / "docs/writing-an-operator.md").read_text()
    blocks = re.findall(r"(?:Make `(\S+)` read:\n\n)?```(\w+)\n(.*?)```", text, re.DOTALL)
    assert [language for _, language, _ in blocks] == ["sh", "python", "python", "sh", "sh", "sh"]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for file, _, body in blocks:
        if file:
            assert body == (ROOT / "samples/rms_norm" / Path(file).name.replace("my_norm", "rms_norm")).read_text()
            (tmp_path / file).write_text(body)
        else:
            done = subprocess.run(["bash", "-ec", body], cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "timeline.png").exists() and '"my_norm"' in (tmp_path / "tilings.json").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
