"""Checking what NumPy would raise an error for, though the data decides it. A check fails as a bad index does."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.ir.algebra.dtypes import INT32
from loopwright.ir.algebra.expr import Load, constant, unconverted
from loopwright.ir.algebra.requirements import CAUSES, Requirement
from loopwright.ir.algebra.unknowns import surely
from loopwright.ir.pipeline.stage import axes_of
from loopwright.ir.tracing.array import Traced, as_traced
from loopwright.ir.tracing.bounds_checks import checked
from loopwright.ir.tracing.elementwise import as_index, where
from loopwright.ir.tracing.known import known_values
from loopwright.ir.tracing.memory import as_element
from loopwright.ir.tracing.recording import current
from loopwright.ir.tracing.regions import points


def required(result: Traced, holds: Any, requirement: Requirement | None = None) -> Traced:
    """Return `result`, with a check that `holds`, which broadcasts against it, is true."""
    if requirement and not _needs_checking(holds, requirement):
        return result
    extent = int(requirement or 1)
    return _checked(result, where(holds, Traced((), constant(0, INT32)), extent), extent)


def required_not_negative(result: Traced, values: Any, requirement: Requirement) -> Traced:
    """Return `result`, with a check that none of `values`, which broadcast against it, is negative."""
    x: Any = as_traced(values)
    dtype, index = x.element_type, as_index(x.element)
    if dtype.kind == "bool" or dtype.is_unsigned or (index is not None and surely(index.low >= 0)):
        return result
    if dtype.is_float:
        return required(result, ~(x < 0), requirement)
    if not _needs_checking(x >= 0, requirement):
        return result
    # Inputs are drawn so as to keep an index in range, if integer arithmetic alone leads from them to it.
    return _checked(result, np.clip(x, -1, 0).astype(np.int32) * -int(requirement), int(requirement))


def is_input_read_forwards(vector: Traced) -> bool:
    """Whether a vector is part of an input, read forwards.

    Only then is its order checked. A computed one, such as a running sum, may be out of order by a rounding error where
    NumPy's is not.
    """
    load, (axis,) = unconverted(vector.element), axes_of(vector.shape)
    if not (isinstance(load, Load) and load.tensor in current().inputs) or load.children:
        return False
    strides = *(index.stride(axis) for index in load.at), *(current().inputs[load.tensor].strides or ())
    return all(stride is not None and surely(stride >= 0) for stride in strides)


def _needs_checking(holds: Any, requirement: Requirement) -> bool:
    """Whether only a kernel can test a requirement. One that is known to fail is an error now."""
    test = as_traced(holds)
    if current().scalar_mode:  # a reducer's functions have no stages to check in
        return False
    known = known_values(test.shape, test.element)
    if known is not None and not known.all():
        raise ValueError(CAUSES[requirement])
    return known is None


def _checked(result: Traced, index: Traced, extent: int) -> Traced:
    element = checked(result.element, index.broadcast_at(points(result.shape)), extent)
    return Traced(result.shape, as_element("checked", result.shape, element))
