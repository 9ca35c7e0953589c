"""Show what each run mode needs, what this machine has, and the fix for each problem.

The exit status is 0 if the run mode is ready, else 2.
"""

import argparse
from pathlib import Path

import tilebook
from tilebook import runtime
from tilebook.cli import options
from tilebook.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_mode(parser, runtime.MODES, "the mode that must be ready (default: npu on an NPU box, else sim)")


def run(args: argparse.Namespace) -> int:
    from tilebook.cli.doctor.probes import PROBES
    from tilebook.cli.doctor.survey import survey

    chosen = args.run_mode or runtime.default_mode()
    print(f"tilebook {tilebook.__version__}, {Path(tilebook.__file__).parent}\n", flush=True)
    findings = survey()
    for probe in PROBES:
        state, text = findings[probe.name]
        matters = chosen in probe.modes or not probe.modes
        label = {"ok": "ok", "skipped": "-", "problem": "FIX" if matters else "note"}[state]
        print(f"{label:5} {probe.name:14} {' '.join(text.splitlines())}")

    print()
    lacks = {}
    for mode in runtime.MODES:
        needs = [probe.name for probe in PROBES if mode in probe.modes]
        lacks[mode] = [name for name in needs if findings[name].state != "ok"]
        has = ", ".join(name for name in needs if name not in lacks[mode])
        parts = [f"lacks {', '.join(lacks[mode])}" * bool(lacks[mode]), f"has {has}" * bool(has)]
        print(f"{mode:5} {'not ready' if lacks[mode] else 'ready':14} {'; '.join(filter(None, parts))}")

    subject = f"The {chosen} mode{'' if args.run_mode else ', the default here,'}"
    if lacks[chosen]:
        print(f"\n{subject} is not ready. Mend the lines marked FIX; a note concerns other modes only.")
        return SetupError.exit_status
    print(f"\n{subject} is ready. A note concerns other modes only.")
    return 0
