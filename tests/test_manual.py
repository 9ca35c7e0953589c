"""The manual stays true: the tutorial is run block by block, and every link leads somewhere."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tilebook.contract.loading import import_file

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("samples/*/README.md")])
ENDINGS = ".md", ".zh.md"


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


@pytest.mark.parametrize("page", sorted(ROOT.glob("samples/*/README.md")), ids=lambda page: page.parent.name)
def test_a_samples_commands(page, command):
    """A script with no arguments is a default run or an example, which other tests make."""
    pytest.importorskip("pypto")
    lines = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).splitlines()
    assert lines
    for program, *words in (shlex.split(line, comments=True) for line in lines):
        if program == "tilebook":
            status, _, text = command(*words)
            assert status == 0, text
        elif words[1:]:
            done = subprocess.run(
                [sys.executable, *words, "--run_mode", "emu"], cwd=ROOT, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
        else:
            assert (ROOT / words[0]).is_file()


@pytest.mark.parametrize(
    ("page", "name", "out_rows", "expected"),
    [
        ("primer", "double", 60, lambda x: 2 * x),
        ("pitfalls", "add_blocks", 20, lambda x: x[:20] + x[20:40] + x[40:]),
    ],
)
def test_a_pages_kernel(tmp_path, page, name, out_rows, expected):
    pytest.importorskip("pypto")
    from tilebook import emu
    from tilebook.ascend import private

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    (kernel,) = [block for block in blocks if f"def {name}(" in block]
    (tmp_path / f"{page}.py").write_text(f"import pypto\n{kernel}")
    x, out = torch.randn(60, 32), torch.empty(out_rows, 32)
    with private.intercept(emu.run_kernel):
        getattr(import_file(tmp_path / f"{page}.py"), name)(x, out)
    assert torch.equal(out, expected(x))


def test_the_page_of_operations_is_current_and_whole():
    pypto = pytest.importorskip("pypto")
    script = import_file(ROOT / "scripts/operations_page.py")
    assert (ROOT / "docs/operations.md").read_text() == f"{script.page()}\n", script.__doc__
    listed = {name for rows in script.SECTIONS.values() for row in rows for name in row.names.split()}
    public = {name for name, each in vars(pypto).items() if inspect.isfunction(each) and "pypto.op" in each.__module__}
    assert public - listed == {"conv", "scaled_mm", "convert_to_element", "get_scatter_mode"}  # not for A2; private
    for kind in re.findall(r" \[([a-z-]+)\]", script.page().replace("| [", "")):
        assert f"| `{kind}` |" in (ROOT / "docs/faults.md").read_text()


@pytest.mark.parametrize("page", ["primer", "writing-an-operator"])
def test_a_chinese_page_has_the_code_of_the_english_one(page):
    english, chinese = (re.findall(r"```.*?```", (ROOT / f"docs/{page}{end}").read_text(), re.S) for end in ENDINGS)
    assert english and english == chinese


def test_every_helper_is_described():
    pytest.importorskip("pypto")
    from tilebook import tiles

    described = re.findall(r"`@?(\w+)", (ROOT / "docs/helpers.md").read_text())
    current = {name for name in tiles.__all__ if ".legacy" not in getattr(getattr(tiles, name), "__module__", "")}
    assert current <= set(described)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
