"""Lays out an exported file: its heading, the gathered code, and a function to call for each operator."""

import ast
import inspect
import re
import subprocess
import sys
import textwrap
from collections.abc import Sequence

from tilebook.cli.export import trim, tunings
from tilebook.cli.export.bundle import Bundle
from tilebook.cli.export.function import Exported, Writer
from tilebook.cli.export.text import Text
from tilebook.contract import catalog
from tilebook.contract.loading import import_file
from tilebook.errors import SetupError
from tilebook.pytorch.registry import identifier
from tilebook.tiling import chip


def write(exported: Sequence[Exported], target: chip.Chip) -> tuple[str, int]:
    """The file's text, and how many tuned tilings it holds."""
    operators = [each.operator for each in exported]
    public = [identifier(operator.name) for operator in operators]
    bundle = Bundle(public, target)
    functions = [Writer(bundle, each).text() for each in exported]
    parts = [*sorted(bundle.imports), "".join(definition.text for definition in bundle.in_order()), *functions]
    source = trim.trim("\n".join(parts), public, bundle.rules)

    count = 0
    for name, rule in bundle.rules.items():
        text = Text(source)
        function = next((s for s in text.tree.body if isinstance(s, ast.FunctionDef) and s.name == name), None)
        names = tunings.callers_of(rule, bundle.rules.values(), exported)
        with chip.using(target):
            if function and (tilings := tunings.stored_for(rule, function, names)):
                source, count = tunings.write_into(text, function, rule.dynamic, tilings), count + len(tilings)
    return _laid_out(_heading(exported, public) + source), count


def _heading(exported: Sequence[Exported], public: Sequence[str]) -> str:
    plain_file = catalog.file_of(catalog.plain(exported[0].operator))
    about = (plain_file and inspect.getdoc(import_file(plain_file))) or f"{public[0]}, in PyPTO."
    use = f"Call {' or '.join(public)} with tensors that are on the current NPU, in plain (ND) format."
    text = "\n".join([about, "", *(textwrap.fill(str(line), 120) for line in (use, *exported))])
    return '"""{}\n"""\n\n'.format(text.replace("\\", "\\\\").replace('"""', "'''"))


def _laid_out(source: str) -> str:
    source = re.sub(r"# EDIT: (.)", lambda found: f"# {found[1].upper()}", source)
    for task in ["check", "--fix-only", "--select=F401,I"], ["format"]:  # the first sorts and prunes the imports
        command = [sys.executable, "-m", "ruff", *task, "--isolated", "--no-cache", "--line-length=120", "-"]
        done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise SetupError(f"ruff could not lay out the file: {done.stderr.strip()}. Try `pip install -U ruff`.")
        source = done.stdout
    return source
