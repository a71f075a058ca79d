"""Each path of the rules for products does what it says, and is right."""

import pytest

import loopwright as lw
from loopwright.ir.plan import Memory
from loopwright.measure.check import expectations
from support.product_cases import PRODUCTS


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_path(machine, name):
    space = PRODUCTS[name].space()
    default, known = space.default.schedule, expectations(space.pipeline)
    assert PRODUCTS[name].shows in str(default)
    for schedule in (default, *map(space.sample, range(machine.samples - 1))):
        machine.check(schedule, known)
