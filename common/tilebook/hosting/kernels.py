"""Takes over every kernel call in a block."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from tilebook.ascend import private
from tilebook.ascend.compiler import KernelCall
from tilebook.emu import outputs, policy
from tilebook.emu.faults import fault
from tilebook.emu.host import simulate
from tilebook.emu.launch import launch
from tilebook.errors import SetupError, TilebookError, UnsupportedError
from tilebook.hosting import cost_model, first_release, graphs, standin
from tilebook.hosting.language import whole_language


@contextlib.contextmanager
def host_kernels(
    run_mode: str = "emu",
    *,
    allow_partial: bool = False,
    ignore: Collection[str] = (),
    strict: bool = False,
    lenient: bool = True,
) -> Iterator[list[TilebookError]]:
    """Make every PyPTO kernel that is called in the block compute real values on CPU tensors.

    `run_mode` is "emu" or "sim". An output that is still partly unwritten when the block ends raises KernelFault,
    unless `allow_partial` is set. Warnings of the kinds in `ignore` are silenced, and `strict` makes the others
    faults. While `lenient`, what would go wrong on a chip but leaves emu's values right, such as a race, only warns.
    Gives the list of the errors that calls in the block have raised, caught or not.
    """
    if run_mode not in ("emu", "sim"):
        raise SetupError(f"run_mode must be 'emu' or 'sim' on the host, not {run_mode!r}.")
    ledger, failures = outputs.Ledger(), list[TilebookError]()
    audience = policy.Audience.PROGRAM if lenient and run_mode == "emu" else policy.Audience.SCRIPT

    def emulate(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ledger.add(launch(kernel, args, kwargs, audience))

    def run_jit(kernel: private.Kernel, kwargs: dict[str, Any], args: tuple[Any, ...]) -> None:
        if cost_model.is_wanted(kernel):
            cost_model.run(kernel, args, kwargs)
        if run_mode == "emu":
            return emulate(kernel, args, kwargs)
        for note in simulate(KernelCall(kernel, args, kwargs), emulate):
            warnings.warn(note.removeprefix("warning: "), stacklevel=1)

    def run_graph(graph: graphs.Graph | first_release.PlainCall, args: tuple[Any, ...]) -> None:
        if run_mode != "emu":
            raise UnsupportedError(f"{graph.site}: only `--run_mode emu` runs a kernel on tensors from from_torch.")
        ledger.add(graph.launch(args, audience))

    def submit(run: Callable[[tuple[Any, ...]], None], args: Sequence[Any]) -> None:
        def noting_failure(hosts: tuple[Any, ...]) -> None:
            try:
                run(hosts)
            except TilebookError as error:
                failures.append(error)
                raise

        standin.submit(noting_failure, args)

    def handler(kernel: private.Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if first_release.is_its_style(args):
            plain = first_release.PlainCall(kernel, args, kwargs)
            return submit(functools.partial(run_graph, plain), plain.tensors)
        submit(functools.partial(run_jit, kernel, kwargs), args)

    with (
        policy.applied(ignore, strict),
        whole_language(lambda graph, args: submit(functools.partial(run_graph, graph), args)),
        private.intercept(handler, all_threads=True),
    ):
        yield failures
    if allow_partial:
        return
    if gaps := [gap for gap in ledger.gaps() if not policy.is_silenced_in_source("unwritten", gap[1])]:
        others = "".join(f"\nAlso {site}: {problem}" for problem, site in gaps[1:])
        raise fault("unwritten", gaps[0][0] + others, outputs.FIX, gaps[0][1])
