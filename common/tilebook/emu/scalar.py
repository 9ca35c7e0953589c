"""SymbolicScalar with its value known. It refuses what PyPTO refuses of a value that only the chip will know."""

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import pypto

from tilebook.emu import hooks
from tilebook.emu.faults import PYPTO_FOLDER, fault
from tilebook.emu.python_state import divergence
from tilebook.emu.state import current
from tilebook.emu.syntax import instruction_of
from tilebook.emu.trace import Diverged, in_debugger

# The bits of `Scalar.sources`: a loop's index, an element of a tensor, and one of a tensor that is no argument.
FROM_INDEX, FROM_DATA, FROM_TEMPORARY = 1, 2, 4
_IS_NATIVE = pypto.SymbolicScalar is pypto.pypto_impl.SymbolicScalar  # a C++ class, whose constructor must run


class Element(NamedTuple):
    """One of an argument's, as its caller knows it."""

    name: str
    place: tuple[int, ...]
    value: int

    def __str__(self) -> str:
        return f"`{self.name}{list(self.place)}` is {self.value}"


class Scalar(pypto.SymbolicScalar):
    """`form` stands for its expression, which is the same in every iteration though the value is not.

    A valid shape is a constant to PyPTO in some kernels and not in others, so those are not `strict`.
    """

    elements: tuple[Element, ...] = ()  # the first few that it was worked out from

    def __init__(self, value: int, form: int, strict: bool = True, sources: int = 0) -> None:
        if _IS_NATIVE:
            super().__init__(value)
        self.value, self.form, self.strict, self.sources = value, form, strict, sources

    def __repr__(self) -> str:
        return str(self.value)

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def is_concrete(self) -> bool:
        return not self.strict

    is_immediate = is_concrete

    def is_expression(self) -> bool:
        return self.strict

    def is_symbol(self) -> bool:
        return False

    def simplify(self) -> "Scalar":
        return self

    def as_variable(self) -> None:
        """A hint to PyPTO's code generator, with no bearing on values."""

    def concrete(self) -> int:
        if self.strict and not in_debugger():
            raise fault(
                "symbolic",
                "a Python number is needed here, but this value is known only when the kernel runs on the chip.",
                "give a shape as constants, with `valid_shape=` for the part in use; loop with pypto.loop, not range; "
                "bring the value into arithmetic with pypto.full.",
            )
        return self.value

    __int__ = __index__ = concrete

    def __bool__(self) -> bool:
        # PyPTO's parser turns an `if` statement in the kernel's own body into pypto.cond. Nothing else gets that.
        caller, body = sys._getframe(1), current.run.body
        code, instruction = caller.f_code, instruction_of(caller)
        is_test = code is body.code and ("JUMP" in instruction or instruction == "UNARY_NOT")
        if self.strict and is_test and body.is_parsed and not hooks.needs_later_release():
            raise fault(
                "symbolic",
                "this value is known only on the chip, so PyPTO's parser can test it only as the whole condition of "
                "an `if` statement: not in `a if c else b`, `and`, `or`, `not`, `assert` or a chained comparison.",
                "use `if` and `else` statements, nested for `and`; or work the value out with pypto.min and pypto.max.",
            )
        if self.strict and not (is_test or code.co_filename.startswith(PYPTO_FOLDER) or in_debugger()):
            raise fault(
                "symbolic",
                "Python cannot test this value, which is known only when the kernel runs on the chip.",
                "use pypto.min and pypto.max for min and max, and `if pypto.cond(...)` in a plain helper function.",
            )
        return branch(self)

    def __neg__(self) -> "Scalar":
        return combine(operator.sub, 0, self)

    def __pos__(self) -> "Scalar":
        return self

    def __invert__(self) -> "Scalar":
        return combine(operator.eq, self, 0)


class Constant(int):
    """What pypto.min gives for two constants. PyPTO's parser reads such a value back as a Python int."""

    def min(self, other: Any) -> Any:
        return combine(min, self, other)

    def max(self, other: Any) -> Any:
        return combine(max, self, other)


class Outcome(int):
    """What pypto.cond gives. Python can test it, but it is no bool."""


def value_of(number: Any) -> int:
    return number.value if isinstance(number, Scalar) else constant_of(number)


def constant_of(number: Any) -> int:
    return number.concrete() if isinstance(number, pypto.SymbolicScalar) else operator.index(number)


def form_of(number: Any) -> int:
    return number.form if isinstance(number, Scalar) else 2 * constant_of(number)  # doubled: hash(-1) == hash(-2)


def combine(function: Callable[[int, int], int], left: Any, right: Any) -> Any:
    value = int(function(value_of(left), value_of(right)))
    scalars = [side for side in (left, right) if isinstance(side, Scalar)]
    if not scalars:
        return Constant(value)
    first, last = scalars[0], scalars[-1]
    form = hash((function, form_of(left), form_of(right)))
    result = Scalar(value, form, first.strict or last.strict, first.sources | last.sources)
    if first.elements or last.elements:
        result.elements = tuple(dict.fromkeys(first.elements + last.elements))[:3]
    return result


def sources_of(number: Any) -> int:
    return number.sources if isinstance(number, Scalar) else 0


def require_known_to_scheduler(*numbers: Any) -> None:
    if any(sources_of(number) & FROM_TEMPORARY for number in numbers):
        problem = "the chip's scheduler decides this, and it can read only elements of the kernel's arguments."
        raise fault("scheduler", problem, "index the argument itself, or work the value out in an earlier launch.")


def branch(condition: Any) -> bool:
    require_known_to_scheduler(condition)
    taken = bool(value_of(condition))
    current.run.had_condition = True
    current.run.chose_by_data |= bool(sources_of(condition) & FROM_DATA)
    try:
        current.run.trace.record(("if", form_of(condition)), taken)
    except Diverged:
        raise divergence("the condition") from None
    return taken


def _quotient(left: int, right: int) -> int:
    """Toward zero: the chip evaluates these expressions in C."""
    return left // right if (left < 0) == (right < 0) else -(-left // right)


def _remainder(left: int, right: int) -> int:
    return left - right * _quotient(left, right)


def _method(function: Callable[[int, int], int], reflected: bool = False) -> Callable[[Scalar, Any], Any]:
    def method(self: Scalar, other: Any) -> Any:
        if not isinstance(other, int | pypto.SymbolicScalar):
            return NotImplemented
        return combine(function, other, self) if reflected else combine(function, self, other)

    return method


_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": _quotient,
    "floordiv": _quotient,
    "mod": _remainder,
}
for _name, _function in _ARITHMETIC.items():
    setattr(Scalar, f"__{_name}__", _method(_function))
    setattr(Scalar, f"__r{_name}__", _method(_function, reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Scalar, f"__{_name}__", _method(getattr(operator, _name)))
Scalar.min, Scalar.max = _method(min), _method(max)
