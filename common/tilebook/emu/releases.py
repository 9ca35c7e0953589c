"""What PyPTO's later releases added, and which of it a script has used."""

from typing import NamedTuple

from tilebook.emu.faults import Site, here

CANN_9_1, MASTER = "PyPTO 9.1.0, which comes with CANN 9.1", "PyPTO's master branch, newer than 9.1.0"

NAMES = {
    **dict.fromkeys(
        (
            *("erf", "erfc", "tanh", "sinh", "cosh", "tan", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"),
            *("argmax", "argmin", "permute", "cumprod", "floor_div", "axpy_", "index_add_ub", "index_add__ub"),
            *("quantize", "dequantize", "atomic_add", "PrecisionType", "TopKAlgo"),
            *("interleave", "deinterleave", "quant_mx", "uniform", "normal"),
            *("experimental.online_softmax", "experimental.online_softmax_update"),
        ),
        CANN_9_1,
    ),
    **dict.fromkeys(("jit", "isnan", "pack", "unpack"), MASTER),
}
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


def summary(used: dict[str, Use]) -> tuple[str, str, Site]:
    """A warning's problem, fix and site."""
    newest = max(used.values(), key=lambda use: use.release == MASTER)
    problem = f"this script needs {newest.release}. It uses {', '.join(used)}, which PyPTO 0.2.0 lacks."
    return problem, "use that release on the chip, or do without these.", newest.site
