"""Numbers that are known only at run time, and questions about them that their ranges leave open.

Such a number takes the place of an `int` or a `float` anywhere in the compiler. An ordering is answered only if the
answer holds over the whole range, and otherwise raises when it is used. So code that never thought of ranges refuses
them, and cannot compile for one end of a range alone. Code that has a safe way out asks `surely` or `possibly`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Final, NoReturn

from loopwright.support.errors import ScheduleError


class RangeError(ScheduleError):
    """Something does not hold over the whole range of a run-time number."""


class Undecided:
    """The answer to a comparison that is true for some values and false for others, or cannot be proved either."""

    __slots__ = ("_question",)

    def __init__(self, left: Any, operator: str, right: Any) -> None:
        self._question = left, operator, right

    def __bool__(self) -> NoReturn:
        left, operator, right = self._question
        raise RangeError(f"whether {left} {operator} {right} depends on {ranges_of(left, right)}")


def surely(comparison: Any) -> bool:
    """Return whether a comparison holds for every value of its run-time numbers."""
    return type(comparison) is not Undecided and bool(comparison)


def possibly(comparison: Any) -> bool:
    return type(comparison) is Undecided or bool(comparison)


ArrayCall = Callable[[Any, str, tuple[Any, ...], dict[str, Any]], Any]
_ARRAY_CALL: Final[ContextVar[ArrayCall | None]] = ContextVar("array call", default=None)


@contextmanager
def in_users_code(array_call: ArrayCall) -> Iterator[None]:
    """Mark the time in which a traced function runs. NumPy's ufuncs on run-time numbers then go to `array_call`."""
    token = _ARRAY_CALL.set(array_call)
    try:
        yield
    finally:
        _ARRAY_CALL.reset(token)


def _is_asked_by_the_user() -> bool:
    if _ARRAY_CALL.get() is None:
        return False
    frame: Any = sys._getframe(2)
    while (package := frame.f_globals.get("__name__", "").partition(".")[0]) in sys.stdlib_module_names:
        if package == "weakref":  # an expression has died, and its callback may run in any frame
            return False
        frame = frame.f_back
    return bool(package != "loopwright")


class RunTimeNumber:
    """The base of whole and real run-time numbers.

    To the compiler, `==` asks whether two formulas are the same, so that they can be keys, and a number is true unless
    it is always 0. To a traced function, both must have one answer over the whole range.
    """

    __slots__ = ()
    ndim: Final = 0

    @property
    def key(self) -> Any:
        raise NotImplementedError

    @property
    def bounds(self) -> tuple[Any, Any]:
        raise NotImplementedError

    @property
    def leaves(self) -> list[Any]:
        """The sizes and the float arguments that it depends on. Each has a `name`."""
        raise NotImplementedError

    def _gap_to(self, other: Any) -> tuple[Any, Any]:
        """Return bounds on this number less another."""
        return self.bounds[0] - largest(other), self.bounds[1] - smallest(other)

    def _ordered(self, operator: str, other: Any, holds: Callable[[Any], bool]) -> Any:
        if not isinstance(other, RunTimeNumber | int | float):
            return NotImplemented
        answers = {holds(gap) for gap in self._gap_to(other)}
        return answers.pop() if len(answers) == 1 else Undecided(self, operator, other)

    def __lt__(self, other: Any) -> Any:
        return self._ordered("<", other, lambda gap: gap < 0)

    def __le__(self, other: Any) -> Any:
        return self._ordered("<=", other, lambda gap: gap <= 0)

    def __gt__(self, other: Any) -> Any:
        return self._ordered(">", other, lambda gap: gap > 0)

    def __ge__(self, other: Any) -> Any:
        return self._ordered(">=", other, lambda gap: gap >= 0)

    def _require_apart(self, other: Any) -> None:
        least, most = self._gap_to(other)
        if least <= 0 <= most:
            bool(Undecided(self, "==", other))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RunTimeNumber | int | float):
            return NotImplemented
        if isinstance(other, RunTimeNumber) and self.key == other.key:
            return True
        if _is_asked_by_the_user():
            self._require_apart(other)
        return False

    def __bool__(self) -> bool:
        if _is_asked_by_the_user():
            self._require_apart(0)
        return True

    def __hash__(self) -> int:
        if _is_asked_by_the_user():
            self._refuse("a key of a dict, a set or a cache")
        return hash(self.key)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self  # type: ignore[operator]

    def __pos__(self) -> Any:
        return self

    def _refuse(self, use: str) -> NoReturn:
        raise RangeError(f"{use} must be one fixed number, but {self} depends on {ranges_of(self)}")

    def __int__(self) -> int:
        self._refuse("this whole number")

    def __float__(self) -> float:
        self._refuse("this float")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse("an element of an ordinary array")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        array_call = _ARRAY_CALL.get()
        return NotImplemented if array_call is None else array_call(ufunc, method, inputs, options)

    def __format__(self, specification: str) -> str:
        return str(self)


def ranges_of(*numbers: Any) -> str:
    """Return the words that name the ranges of some numbers in a message."""
    ranges = {leaf.name: leaf.bounds for x in numbers if isinstance(x, RunTimeNumber) for leaf in x.leaves}
    return " and on ".join(f"{name}, which ranges from {least} to {most}" for name, (least, most) in ranges.items())


def is_fixed(*numbers: Any) -> bool:
    return not any(isinstance(number, RunTimeNumber) for number in numbers)


def smallest(number: Any) -> Any:
    """Return a fixed number that no value of this one is below."""
    return number.bounds[0] if isinstance(number, RunTimeNumber) else number


def largest(number: Any) -> Any:
    return number.bounds[1] if isinstance(number, RunTimeNumber) else number


def magnitude(number: Any) -> Any:
    """Return a fixed number that no absolute value of this one is above."""
    return max(map(abs, number.bounds)) if isinstance(number, RunTimeNumber) else abs(number)
