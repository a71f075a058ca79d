"""Each scalar operation and conversion against NumPy. On the GPU, the real instructions face the same values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import loopwright as lw
from support.running import quietly_traced
from support.scalar_cases import FLOATS, INTEGERS, NARROW, all_pairs, applying, every_value, hard_to_round, operations


def run(machine, function, *arrays):
    return machine.run(lw.build(lw.Space(quietly_traced(function, *arrays)).default.schedule), *arrays)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_operations_match_numpy(machine, dtype):
    functions, arrays = operations({"any", "number", "float"}), all_pairs(FLOATS, dtype)
    with np.errstate(all="ignore"):
        expected = applying(functions)(*arrays)
    for name, ours, right in zip(functions, run(machine, applying(functions), *arrays), expected, strict=True):
        assert_allclose(ours, right, rtol=8 * np.finfo(dtype).eps, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_operations_match_numpy(machine, dtype):
    functions = operations({"any", "number", "integer", "bits"}) | {"power": lambda a, b: a ** (b & 63)}
    arrays = all_pairs([*INTEGERS, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    with np.errstate(all="ignore"):
        expected = applying(functions)(*arrays)
    for name, ours, right in zip(functions, run(machine, applying(functions), *arrays), expected, strict=True):
        assert_array_equal(ours, right, err_msg=name, strict=True)


def test_bool_operations_match_numpy(machine):
    functions, arrays = operations({"any", "bits"}), all_pairs([False, True], bool)
    assert_array_equal(run(machine, applying(functions), *arrays), applying(functions)(*arrays))


@pytest.mark.parametrize("dtype", NARROW)
def test_every_narrow_value_widens_and_every_tie_rounds_to_even(machine, dtype):
    with np.errstate(all="ignore"):
        exact, values = every_value(dtype).astype(np.float32), hard_to_round(dtype)
        assert_array_equal(run(machine, lambda x: x.astype(np.float32), every_value(dtype)), exact)
        rounded = run(machine, lambda x: x.astype(dtype), values)
        assert_array_equal(rounded.astype(np.float32), values.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", NARROW[2:])
def test_a_card_with_no_fp8_instructions_rounds_alike(dtype):
    with np.errstate(all="ignore"):
        values = hard_to_round(dtype)
        kernel = lw.build(lw.Space(lw.trace(lambda x: x.astype(dtype), values), "a100").default.schedule)
        assert "satfinite" not in kernel.source
        assert_array_equal(kernel.emulate(values).astype(np.float32), values.astype(dtype).astype(np.float32))


def test_float64_is_rounded_once_on_its_way_to_float16(machine):
    values = np.array([1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40])
    assert run(machine, lambda x: x.astype(np.float16), values).tolist() == [1 + 2**-10] * 2


def test_the_fast_functions_of_narrow_types_are_good_to_their_last_place(machine):
    x = np.append(np.linspace(-16, 11, 2001), [-np.inf, np.inf, np.nan]).astype(np.float16)
    for ours, function in zip(run(machine, lambda x: (np.exp(x), np.tanh(x)), x), (np.exp, np.tanh), strict=True):
        assert_allclose(ours, function(x.astype(float)), rtol=2**-10, atol=2**-24)


def test_erf_is_scipys_outside_a_trace():
    assert lw.erf(0.5) == special.erf(0.5)
