"""Which features of PyPTO's other releases a script has used."""

from typing import NamedTuple

from tilebook.emu.faults import Site, here
from tilebook.emu.releases import CANN_9_1, FIRST, INSTALLED, MASTER, WHEEL
from tilebook.environment import versions

_OPTIONS = {
    **dict.fromkeys(
        (
            *("pg_skip_partition", "pg_upper_bound", "force_combine_axis", "use_cache", "infer_controlflow_shape"),
            *("stitch_function_inner_memory", "stitch_function_outcast_memory", "stitch_function_num_initial"),
            *("stitch_function_num_step", "stitch_function_size", "stitch_cfgcache_size", "triple_stream_sched"),
        ),
        WHEEL,
    ),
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
OPTIONS = {name: release for name, release in _OPTIONS.items() if release != INSTALLED}  # those that it lacks


class Use(NamedTuple):
    release: str
    site: Site


open_blocks: list[dict[str, Use]] = []  # for each host_kernels block, what it has used. Outside one, nothing is there.


def note(feature: str, release: str = CANN_9_1, site: Site | None = None) -> None:
    for used in open_blocks[-1:]:
        if feature not in used and release != INSTALLED:
            used[feature] = Use(release, site or here())


def is_needed() -> bool:
    return any(use.release != WHEEL for used in open_blocks for use in used.values())


def summary(used: dict[str, Use]) -> tuple[str, str, Site]:
    """A warning's problem, fix and site."""
    needed = max(used.values(), key=lambda use: [WHEEL, CANN_9_1, MASTER, FIRST].index(use.release))
    installed = versions.require_tried().name
    problem = f"this script needs {needed.release}. It uses {', '.join(used)}, which PyPTO {installed} lacks."
    return problem, "use that release on the chip, or do without these.", needed.site
