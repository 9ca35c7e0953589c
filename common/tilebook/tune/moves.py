"""The tilings that the search tries around the best so far.

Fields are often coupled: a longer block pays only with a longer tile, and a taller tile fits only if it is narrower.
So after each field alone, the moves change several at once.
"""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Vary = Mapping[str, Sequence[Any]]
Change = dict[str, Any]

_DRAWS = 1000  # of far moves, most of which may not fit or may have been tried


def near(ranking: Sequence[Any], vary: Vary) -> Iterator[Any]:
    """Fields moved to their next value, likeliest first. `ranking` has the tilings so far, fastest first."""
    best = ranking[0]
    up, down = (_steps(best, vary, direction) for direction in (1, -1))
    if len(ranking) > 1:  # on in the direction that leads from the runner-up to the best
        numbers = {field: (getattr(ranking[1], field), getattr(best, field)) for field in up | down}
        onward = {field: (up if old < new else down).get(field, new) for field, (old, new) in numbers.items()}
        yield _changed(best, {field: onward[field] for field, (old, new) in numbers.items() if old != new})
    others = [(field, value) for field in vary for value in vary[field] if not _is_number(value)]
    singles = [{field: value} for field, value in (*up.items(), *down.items(), *others)]
    for change in *singles, up, down:
        yield _changed(best, change)

    # Pairs of the least harmful changes come first. One that did not fit alone may fit beside another.
    places = {tiling: place for place, tiling in enumerate(ranking)}
    pairs = [(a, b) for a, b in itertools.combinations(singles, 2) if a.keys() != b.keys()]
    pairs.sort(key=lambda pair: sum(places.get(_changed(best, one), len(ranking) / 2) for one in pair))
    for a, b in pairs:
        yield _changed(best, a | b)


def far(best: Any, vary: Vary) -> Iterator[Any]:
    """Any fields at any of their values, drawn alike on every run: the way out of a local minimum."""
    draw, fields = random.Random(0), [field for field in vary if vary[field]]
    for _ in range(_DRAWS if fields else 0):
        chosen = draw.sample(fields, draw.randint(1, len(fields)))
        yield _changed(best, {field: draw.choice(vary[field]) for field in chosen})


def _steps(tiling: Any, vary: Vary, direction: int) -> Change:
    """Each numeric field's next value in that direction, where it has one."""
    steps = {}
    for field, values in vary.items():
        now = getattr(tiling, field)
        if beyond := [value for value in values if _is_number(value) and (value - now) * direction > 0]:
            steps[field] = min(beyond) if direction > 0 else max(beyond)
    return steps


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _changed(tiling: Any, change: Change) -> Any:
    return dataclasses.replace(tiling, **change)
