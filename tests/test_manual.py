"""The manual stays true: the tutorial is run block by block, and every link leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tilebook.contract.loading import import_file

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("samples/*/README.md")])


def test_the_tutorial(tmp_path):
    pytest.importorskip("pypto")
    text = (ROOT / "docs/writing-an-operator.md").read_text()
    blocks = re.findall(r"(?:Make `(\S+)` read:\n\n)?```(\w+)\n(.*?)```", text, re.DOTALL)
    assert [language for _, language, _ in blocks] == ["sh", *["python"] * 3, *["sh"] * 4]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for file, _, body in blocks:
        if file:
            (tmp_path / file).write_text(body)
        else:
            done = subprocess.run(["bash", "-ec", body], cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "timeline.png").exists() and '"unit_rows"' in (tmp_path / "tilings.json").read_text()


def test_the_primers_kernel(tmp_path):
    pytest.importorskip("pypto")
    from tilebook import emu
    from tilebook.ascend import private

    (kernel,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/primer.md").read_text(), re.DOTALL)
    (tmp_path / "primer.py").write_text(f"import pypto\n{kernel}")
    x, out = torch.randn(60, 32), torch.empty(60, 32)
    with private.intercept(emu.run_kernel):
        import_file(tmp_path / "primer.py").double(x, out)
    assert torch.equal(out, 2 * x)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
