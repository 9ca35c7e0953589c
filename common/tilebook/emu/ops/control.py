"""Loops, conditions and scalars. pypto.loop_unroll is PyPTO's own, built on pypto.loop."""

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from tilebook.emu import arguments, hooks, unrolling
from tilebook.emu.call import this_call
from tilebook.emu.faults import fault, here, user_frame
from tilebook.emu.ops.base import misuse, stands_for
from tilebook.emu.python_state import LoopWatch, divergence
from tilebook.emu.scalar import (
    FROM_INDEX,
    Outcome,
    Scalar,
    branch,
    combine,
    form_of,
    require_known_to_scheduler,
    value_of,
)
from tilebook.emu.state import Iteration, Loop
from tilebook.emu.trace import Diverged
from tilebook.environment import versions


class Index(Scalar):
    def __init__(self, value: int, form: int, values: range) -> None:
        super().__init__(value, form, sources=FROM_INDEX)
        self.values = values


@stands_for("loop")
def loop(
    *bounds: Any, submit_before_loop: bool = False, unroll_list: Collection[int] | None = None, **for_the_compiler: Any
) -> Iterator[Scalar]:
    run = this_call()
    if len(bounds) == 3 and value_of(bounds[2]) < 1:
        problem = f"pypto.loop only counts up: with a step of {bounds[2]} its body does not run."
        raise fault("bounds", problem, "count up, and use `last - index` in the body.")
    if "parallel" in for_the_compiler:
        hooks.note_later("pypto.loop's `parallel`")
    values = range(1) if run.is_sketch else range(*map(value_of, bounds))
    require_known_to_scheduler(*bounds)
    overshoots = unroll_list and versions.require_tried().overshoots_unrolling and not hooks.needs_later_release()
    is_followed = overshoots and not (run.is_sketch or run.iteration.overshoot)
    extra = unrolling.extra_iterations(values, unroll_list or (), here()) if is_followed else []
    iterations = [*((value, run.iteration.overshoot) for value in values), *((each.value, each) for each in extra)]
    watch = LoopWatch(user_frame())
    outer, settings = run.iteration, run.settings
    record = Loop(run.clock, run.clock, submit_before_loop)
    if submit_before_loop:  # once, and not before each iteration
        arguments.publish(run.arguments, since=run.barrier)
        run.barrier, run.flow.barriers = run.clock, run.flow.barriers + 1
    run.had_empty_loop |= not values
    run.loops.append(record)
    try:
        step = run.trace.record(("loop", *map(form_of, bounds)))
        after, first_graph = run.trace.position, run.graph + 1
        for count, (value, overshoot) in enumerate(iterations, 1):
            run.trace.position, run.settings = step.then("body"), settings
            run.iteration, record.iteration_began = Iteration(record, overshoot), run.clock
            run.graph += 1
            record.earlier_graphs = range(first_graph, run.graph)
            yield Index(value, hash(("index", step.number)), values)
            while run.iteration.on_exit:
                run.iteration.on_exit.popitem()[1]()
            run.iteration.path = run.trace.record("end").number
            if count < len(iterations):
                watch.next_iteration()
        watch.finish()
        run.trace.position = after
    except Diverged:
        raise divergence("the loop") from None
    finally:
        run.loops.pop()
        run.iteration, run.settings, run.graph = outer, settings, run.graph + 1


def _is_at(end: int, index: Any) -> Scalar:
    if not isinstance(index, Index):
        raise misuse("is_loop_begin and is_loop_end take the index of a pypto.loop.", "pass the index unchanged.")
    return Scalar(int(bool(index.values) and index.value == index.values[end]), hash((end, index.form)))


stands_for("is_loop_begin")(functools.partial(_is_at, 0))
stands_for("is_loop_end")(functools.partial(_is_at, -1))
stands_for("min", "SymbolicScalar.min")(functools.partial(combine, min))
stands_for("max", "SymbolicScalar.max")(functools.partial(combine, max))


@stands_for("cond")
def cond(condition: Any, file: str | None = None, lineno: int | None = None) -> Outcome:
    return Outcome(branch(condition) if isinstance(condition, Scalar) else bool(condition))


def keeping_its_line(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """PyPTO tells conditions apart by their caller's line. Keep that true for a thread that is compiling meanwhile."""

    def cond(scalar: Any, file: str | None = None, lineno: int | None = None) -> Any:
        caller = sys._getframe(3)  # under this, `target` and the jump
        return theirs(scalar, file or caller.f_code.co_filename, lineno or caller.f_lineno)

    return cond
