"""What a new sample tells its author: a README, and the next steps on the screen."""

import os
import shlex
from pathlib import Path

from tilebook.cli.new.draft import Draft
from tilebook.contract import catalog, layout

MARK = "# EDIT:"


def readme(draft: Draft) -> str:
    name, first = draft.name, draft.operators[0]
    several = (
        f"It declares {', '.join(f'`{operator}`' for operator in draft.operators)}. To drop one, delete its "
        "`Operator` and its `launch_` function.\n\n"
    ) * (len(draft.operators) > 1)
    triton, gradients = layout.Kind(cuda=True).file_name(name), layout.Kind(backward=True).file_name(name)
    fast = f"| `{layout.FAST}/` | what `ops` runs. Give it the same edits, or delete it |\n" * any(
        file.startswith(f"{layout.FAST}/") for file in draft.files
    )
    cuda = (
        f"`{triton}` is the Triton kernel. Keep it in step, and check it with `--run_mode cuda`."
        if triton in draft.files
        else f"A Triton kernel is optional: add `{triton}` with the same launch functions."
    )
    backward = (f"| `{gradients}` | the gradients' kernel. To go without, delete it and the spec's `backward=` |\n") * (
        gradients in draft.files
    )
    return f"""\
# {name}

A copy of the {draft.source} sample. It computes the same until you edit the places marked `{MARK}`.

{several}| file | what to edit |
|---|---|
| `spec.py` | the arguments and their checks, the reference, the cases |
| `{name}.py` | the PyPTO kernel's formula, then its tiling |
{backward}{fast}
{cuda}

In this folder:

```sh
python3 {name}.py  # check the quick cases; --all checks every case
python3 {name}.py --run_mode emu  # print(tile) and breakpoint() work inside the kernel
tilebook bench .  # time the benchmark cases
tilebook tune . --shape SHAPE  # search the tilings for a shape of yours, and keep the best
tilebook export .  # one file that needs only torch and pypto
```

From PyTorch:

```python
from tilebook import ops

ops.load("path/to/{name}")  # gives ops.{first} and torch.ops.tilebook.{first}
```

`tilebook check` and `scripts/run_all.sh` find it by themselves in a checkout's `samples/`, and in any folder that
`{catalog.PATH_VARIABLE}` lists.
"""


def next_steps(draft: Draft, folder: Path) -> str:
    lines = [f"Made {folder} from {draft.source}, with {', '.join(draft.operators)}.", ""]
    lines += ["It passes as it is:", f"  python3 {_typed(folder / f'{draft.name}.py')}", "", "Then edit:"]
    for file, text in draft.files.items():
        marks = [(number, line.partition(MARK)[2]) for number, line in enumerate(text.splitlines(), 1) if MARK in line]
        lines += [f"  {folder / file}:{number}:{what}" for number, what in marks] or [f"  {folder / file}"]
    if folder.resolve() not in catalog.all_samples():
        listed = os.pathsep.join(filter(None, [os.environ.get(catalog.PATH_VARIABLE), str(folder.resolve())]))
        lines += ["", "For `tilebook check` and tilebook.ops to find it by name:"]
        lines += [f"  export {catalog.PATH_VARIABLE}={shlex.quote(listed)}"]
    return "\n".join([*lines, "", f"{folder / 'README.md'} has the other commands."])


def _typed(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
