"""A step's class is its only declaration: the method of `Schedule` and the checks of its arguments come from it."""

import inspect
import pydoc

import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.loops.steps import STEPS

SCHEDULE = lw.Schedule(lw.trace(lambda x: x.sum(axis=1), lw.spec((8, 64))))


@pytest.mark.parametrize("kind", STEPS)
def test_each_step_has_a_method_with_its_parameters_and_docstring(kind):
    method = getattr(SCHEDULE, kind)
    assert inspect.signature(method).parameters == inspect.signature(STEPS[kind]).parameters
    assert method.__name__ == kind
    assert "Before and after" in method.__doc__ or "The loops stay as they are" in method.__doc__


def test_help_shows_a_steps_signature_and_loops():
    text = pydoc.plain(pydoc.render_doc(lw.Schedule.peel))
    assert "peel(self, stage: 'str', loop: 'str', tensor: 'str', multiple: 'int', *, read: 'int' = 0)" in text
    assert "for j in 0..12:" in text


def test_numpy_integers_and_any_iterable_of_names_give_the_same_step():
    assert SCHEDULE.split("sum", "k", np.int32(4)).to_json() == SCHEDULE.split("sum", "k", 4).to_json()
    assert SCHEDULE.reorder("sum", reversed(["i", "k"])).steps[0].loops == ("k", "i")
    assert SCHEDULE.reorder("sum", "k").steps[0].loops == ("k",)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.split("sum", "k", True), "split: factor must be a whole number, not True"),
        (lambda s: s.split("sum", "k", 4, 5), "split: inner must be a string or None, not 5"),
        (lambda s: s.unroll("sum", None), "unroll: loop is missing: it must be a string, not None"),
        (lambda s: s.fuse("sum", ["i", 3]), "fuse: loops[1] must be a string, not 3"),
        (lambda s: s.pack("sum", 0, rounded=1), "pack: rounded must be true or false, not 1"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named_with_its_value(call, message):
    with pytest.raises(lw.Error) as raised:
        call(SCHEDULE)
    assert str(raised.value) == message
