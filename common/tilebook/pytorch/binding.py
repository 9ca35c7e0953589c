"""Matches a call's arguments to an operator's parameters, several times faster than `inspect` does."""

from collections.abc import Callable
from typing import Any

from tilebook.core.contract import Arguments, Operator

Bind = Callable[[tuple[Any, ...], dict[str, Any]], Arguments]


def binder(operator: Operator, keyword_only: bool = False) -> Bind:
    """bind(args, kwargs), in plain Python that torch.compile can trace.

    A schema takes every argument by position; `keyword_only` holds callers to the `*` of the spec's signature.
    """
    parameters = list(operator.signature.parameters.values())
    defaults = tuple(p.default for p in parameters)
    places = {p.name: place for place, p in enumerate(parameters)}
    required = tuple((place, p.name) for place, p in enumerate(parameters) if p.default is p.empty)
    least = required[-1][0] + 1 if required else 0
    most = sum(not (keyword_only and p.kind is p.KEYWORD_ONLY) for p in parameters)

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        given = len(args)
        if given > most or (given < least and any(place >= given and name not in kwargs for place, name in required)):
            return operator.bind(*args, **kwargs)  # raises, and says what is wrong
        if not kwargs:
            return args + defaults[given:]
        values = [*args, *defaults[given:]]
        for name, value in kwargs.items():
            place = places.get(name, -1)
            if place < given:
                return operator.bind(*args, **kwargs)
            values[place] = value
        return tuple(values)

    return bind
