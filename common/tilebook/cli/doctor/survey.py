"""Runs the probes in another process, since a broken torch, pypto or driver may crash or hang the one that asks."""

import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tilebook.cli.doctor.probes import PROBES, Probe
from tilebook.environment import imports
from tilebook.errors import SetupError

SECONDS = 180  # opening an NPU, or a first import from a network disk, can take a minute


class Finding(NamedTuple):
    state: str  # "ok", "problem", or "skipped" after another's problem
    text: str


def survey() -> dict[str, Finding]:
    """A finding for each probe. After a crash, a new process goes on from the next one."""
    with tempfile.TemporaryDirectory(prefix="tilebook-") as scratch:
        file = Path(scratch, "findings.jsonl")
        file.touch()
        while len(_read(file)) < len(PROBES):
            command = [sys.executable, "-m", __name__, str(file)]
            try:
                done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=SECONDS)
                status, said = done.returncode, "".join(done.stderr.strip().splitlines()[-1:])
                ending = f"crashed Python ({signal.strsignal(-status)})" if status < 0 else f"ended Python ({status})"
            except subprocess.TimeoutExpired:
                ending, said = f"gave no answer in {SECONDS} s", ""
            for probe in PROBES[len(_read(file)) :][:1]:
                _append(file, probe, Finding("problem", _after_a_crash(probe, ending, said)))
        return _read(file)


def _after_a_crash(probe: Probe, ending: str, said: str) -> str:
    fix = {
        "NPU": "See whether `npu-smi info` answers; if not, the driver needs mending.",
        "GPU": "See whether `nvidia-smi` answers; if not, the driver needs mending.",
    }.get(probe.name) or (
        "That is most often a library built for another torch, CANN or CPU. Install it again in a fresh venv; "
        "`export TORCH_DEVICE_BACKEND_AUTOLOAD=0` tells whether torch_npu is the cause."
    )
    return f"Loading it {ending}{f': {said}' if said else ''}. {fix}"


def _look(probe: Probe, earlier: dict[str, Finding]) -> Finding:
    if failed := [name for name in probe.after if earlier[name].state != "ok"]:
        text = f"not tried without {failed[0]}"
        if probe.package and (folder := imports.location(probe.package)):
            text += f"; on disk: {imports.installed_version(probe.package) or 'unknown version'}, {folder}"
        return Finding("skipped", text)
    try:
        return Finding("ok", probe.look())
    except SetupError as error:
        return Finding("problem", str(error))
    except Exception as error:
        return Finding("problem", f"{type(error).__name__}: {error}. Install it again, and see `pip check`.")


def _read(file: Path) -> dict[str, Finding]:
    return {name: Finding(*finding) for name, finding in map(json.loads, file.read_text().splitlines())}


def _append(file: Path, probe: Probe, finding: Finding) -> None:
    with file.open("a") as lines:
        print(json.dumps([probe.name, finding]), file=lines)


def _probe_the_rest(file: Path) -> None:
    for probe in PROBES[len(_read(file)) :]:
        _append(file, probe, _look(probe, _read(file)))


if __name__ == "__main__":
    _probe_the_rest(Path(sys.argv[1]))
