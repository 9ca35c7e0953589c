"""Matches a call's arguments to an operator's parameters, several times faster than `inspect` does."""

from collections.abc import Callable
from typing import Any

from tilebook.contract.operator import Arguments, Operator

Bind = Callable[[tuple[Any, ...], dict[str, Any]], Arguments]


def binder(operator: Operator, keyword_only: bool = False) -> Bind:
    """bind(args, kwargs), in plain Python that torch.compile can trace.

    A schema takes every argument by position; `keyword_only` holds callers to the `*` of the spec's signature.
    """
    parameters = list(operator.signature.parameters.values())
    most = sum(not (keyword_only and p.kind is p.KEYWORD_ONLY) for p in parameters)
    # For each number of positional arguments: the other parameters with their defaults, and those that have none.
    rests = [{p.name: None if p.default is p.empty else p.default for p in parameters[n:]} for n in range(most + 1)]
    required = [[p.name for p in parameters[n:] if p.default is p.empty] for n in range(most + 1)]

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        given = len(args)
        if given < len(rests):
            rest = {**rests[given], **kwargs} if kwargs else rests[given]
            is_missing = required[given] and any(name not in kwargs for name in required[given])
            if len(rest) == len(rests[given]) and not is_missing:
                return args + tuple(rest.values())
        return operator.bind(*args, **kwargs)  # raises, and says what is wrong

    return bind
