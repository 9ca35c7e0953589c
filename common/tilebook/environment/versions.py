"""The releases of PyPTO that the host modes have been run with, and all that differs between them.

To add one, give it a row here and mend what then fails. docs/developing.md has the steps.
"""

import dataclasses
import functools
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from tilebook.environment import imports
from tilebook.errors import SetupError


@dataclasses.dataclass(frozen=True)
class Version:
    name: str
    package: str  # what it calls itself
    telltale: str  # a word in its parser's entry.py that no other release of that number has
    oldest_driver: str
    isa: str  # the release of pto-isa that its device code is built with. softchip/ has the differences.

    # The language, as emu must know it.
    combines_axes: bool  # the default of `combine_axis`
    broadcasts_several_axes: bool
    always_checks_annotations: bool  # at each compile, and not only in a debug mode
    refuses_rebinding: bool  # `x = ...`, where x is a tensor parameter
    overshoots_unrolling: bool  # an `unroll_list` without 1 gets no loop for the rest
    overlaps_temporaries: bool  # all of symbolic shape have one address
    monitor_type: type  # of the option compile_monitor_enable

    # Its private parts.
    dtype_attribute: str  # of an annotation: the dtype that it names, or None
    always_models: bool  # its scheduler runs on the host only together with its cost model
    task_bits: int  # a task's number is that of its iteration, and then this many bits for its own
    last_axis: int  # its number in the generated code
    renamed: Mapping[str, str]  # tile operations, each with the name that rules.py knows it by


V0_2 = Version(
    name="0.2.0",
    package="0.2.0",
    telltale="",
    oldest_driver="25.2",
    isa="9.0",
    combines_axes=False,
    broadcasts_several_axes=False,
    always_checks_annotations=False,
    refuses_rebinding=False,
    overshoots_unrolling=True,
    overlaps_temporaries=True,
    monitor_type=bool,
    dtype_attribute="status_dtype",
    always_models=False,
    task_bits=20,
    last_axis=3,
    renamed={},
)
V9_1 = Version(
    name="9.1",
    package="0.2.1",
    telltale="ACCURACY_LEVEL",
    oldest_driver="25.5",
    isa="9.1",
    combines_axes=True,
    broadcasts_several_axes=True,
    always_checks_annotations=True,
    refuses_rebinding=True,
    overshoots_unrolling=False,
    overlaps_temporaries=False,
    monitor_type=int,
    dtype_attribute="explicit_dtype",
    always_models=True,
    task_bits=16,
    last_axis=4,
    renamed={
        **dict.fromkeys(("TStoreVec", "TReshapeStore"), "TStore"),
        **dict.fromkeys(("TExtractL1ToL0", "TExtractL1ToBT", "TExtractL1ToFB"), "TExtract"),
        "TReshapeLoad": "TLoad",
        "TCompareScalar": "TCompare",
    },
)
TRIED = V0_2, V9_1


def package_version(folder: Path) -> str:
    """Of the pypto in `folder`. CANN's copy can hide one that pip installed, so the record beside it comes first."""
    beside = next(iter(metadata.distributions(name="pypto", path=[str(folder.parent)])), None)
    return beside.version if beside else imports.installed_version("pypto") or "unknown"


def identify(folder: Path) -> Version | None:
    """None for a release that has not been tried. Every release after 0.2.0 calls itself 0.2.1."""
    entry = folder / "frontend/parser/entry.py"
    source, package = entry.read_bytes() if entry.is_file() else b"", package_version(folder)
    return next((each for each in TRIED if each.package == package and each.telltale.encode() in source), None)


@functools.cache
def in_use() -> Version | None:
    folder = imports.location("pypto")
    return identify(folder) if folder else None


def require_tried() -> Version:
    """The release in use, for what only the host modes do."""
    if version := in_use():
        return version
    folder = imports.location("pypto")
    found = f"{folder} is another release, which calls itself {package_version(folder)}" if folder else "there is none"
    raise SetupError(
        f"The sim and emu modes support PyPTO {' and '.join(each.name for each in TRIED)}, but {found}. The npu mode "
        f"runs with any release. For the others, run `pip install pypto=={V0_2.package}`, in a shell where CANN's own "
        "copy is not on PYTHONPATH."
    )
