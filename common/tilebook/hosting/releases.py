"""Which features of PyPTO's later releases a script has used."""

from typing import NamedTuple

from tilebook.emu.faults import Site, here
from tilebook.emu.releases import CANN_9_1, MASTER

OPTIONS = {
    **dict.fromkeys(
        (
            *("auto_mix_partition", "ooo_sched_mode", "sg_set_ooo_scope", "sg_set_tunevf_mode", "soc_version"),
            *("enable_pmu_trace", "vf_options", "device_sched_parallelism", "launch_early_mode"),
            "launch_sched_aicpu_num",
        ),
        CANN_9_1,
    ),
    **dict.fromkeys(
        ("enable_slice", "dump_pass_graph", "max_workspace_kb", "new_ir", "create_new_logical_tensor"), MASTER
    ),
}


class Use(NamedTuple):
    release: str
    site: Site


open_blocks: list[dict[str, Use]] = []  # for each host_kernels block, what it has used. Outside one, nothing is there.


def note(feature: str, release: str = CANN_9_1) -> None:
    for used in open_blocks[-1:]:
        if feature not in used:
            used[feature] = Use(release, here())


def is_needed() -> bool:
    return any(open_blocks)


def summary(used: dict[str, Use]) -> tuple[str, str, Site]:
    """A warning's problem, fix and site."""
    newest = max(used.values(), key=lambda use: use.release == MASTER)
    problem = f"this script needs {newest.release}. It uses {', '.join(used)}, which PyPTO 0.2.0 lacks."
    return problem, "use that release on the chip, or do without these.", newest.site
