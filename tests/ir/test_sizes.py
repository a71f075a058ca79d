"""Run-time sizes: their arithmetic, and the functions and kernels that use them."""

import json
import operator
import pickle
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.algebra.formula_text import compiled, parsed
from loopwright.ir.algebra.sizes import at, lesser
from loopwright.ir.algebra.unknowns import RangeError, largest, smallest, surely
from loopwright.ir.pipeline.size_sources import example_of
from loopwright.support.errors import FormatError, LimitError, TraceError
from support.ranged_programs import PROGRAMS, arrays_of, hold_to_the_reference, in_two_parts, specs_of, traced
from support.running import SEEDS, as_tuple

N, M = lw.Size("n", 1, 40), lw.Size("m", 4, 24, multiple=4)
POINTS = [{"n": n, "m": m} for n in range(1, 41) for m in range(4, 25, 4)]


def random_formula(generator, depth):
    """A function of the two sizes, which works on whole numbers and on run-time ones alike."""
    if not depth:
        number = generator.randint(-9, 9)
        return generator.choice([lambda n, m: n, lambda n, m: m, lambda n, m: number])
    left, right = (random_formula(generator, generator.randrange(depth)) for _ in range(2))
    function = generator.choice([operator.add, operator.sub, operator.mul, lesser, operator.floordiv, operator.mod])
    if function in (operator.floordiv, operator.mod):
        divisor = generator.choice([2, 3, 4, 8, -4])
        right = generator.choice([lambda n, m: divisor, lambda n, m: m, lambda n, m: n + 1])
    return lambda n, m: function(left(n, m), right(n, m))


@pytest.mark.parametrize("seed", range(SEEDS // 10))
def test_a_formula_has_pythons_value_within_its_bounds_however_it_is_read(seed):
    generator = random.Random(seed)
    for _ in range(20):
        function, other = random_formula(generator, 4), random_formula(generator, 2)
        formula, values = function(N, M), [function(**point) for point in POINTS]
        assert smallest(formula) <= min(values) and max(values) <= largest(formula)
        assert list(map(compiled(formula, ["n", "m"]), *zip(*(x.values() for x in POINTS), strict=True))) == values
        for point in generator.sample(POINTS, 5):
            assert at(formula, point) == parsed(str(formula), point) == function(**point)
        if surely(formula < other(N, M)):
            assert all(function(**point) < other(**point) for point in POINTS)


def test_an_ordering_that_the_range_leaves_open_cannot_be_used():
    assert N < 41 and (N + 7) // 8 * 8 >= N and M % 4 == 0
    with pytest.raises(RangeError, match="whether n < 40 depends on n, which ranges from 1 to 40"):
        bool(N < 40)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a b", 1, 2), "ASCII letters"),
        (("n", 0, 2), "from 1 up"),
        (("n", 1.5, 2), "whole"),
        (("n", 5, 4), "no values"),
    ],
)
def test_a_size_needs_a_name_and_some_values(arguments, message):
    with pytest.raises(lw.Error, match=message):
        lw.Size(*arguments)


def test_one_name_has_one_range_and_the_limits_hold_at_its_end():
    with pytest.raises(lw.Error, match="cannot be both from 1 to 40 and from 1 to 41"):
        lw.trace(np.add, lw.spec(N), lw.spec(lw.Size("n", 1, 41)))
    with pytest.raises(LimitError, match="elements"):
        lw.trace(lambda x: np.outer(x, x), lw.spec(lw.Size("n", 1, 1 << 20)))


@pytest.mark.filterwarnings("ignore:.*float64")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_range_means_at_each_size_what_a_trace_there_does(name):
    pipeline = traced(name)
    assert pickle.loads(pickle.dumps(pipeline)) == pipeline
    for n, m in (3, 3), (7, 16):
        arrays, fixed = arrays_of(name, n, m), lw.trace(PROGRAMS[name][0], *specs_of(name, n, m))
        for ours, theirs in zip(*(as_tuple(x.reference(*arrays)) for x in (pipeline, fixed)), strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)


@pytest.mark.filterwarnings("ignore:.*float64")
@pytest.mark.parametrize("name", ["layer norm", "slices", "join", "cross entropy", "attention by tril", "convolution"])
def test_gradients_are_derived_over_a_range(name):
    arrays, fixed = arrays_of(name, 7, 5), lw.vjp(lw.trace(PROGRAMS[name][0], *specs_of(name, 7, 5)))
    arrays += [np.full(x.shape, 0.5, x.dtype.numpy) for x in list(fixed.inputs.values())[len(arrays) :]]
    for ours, theirs in zip(*(as_tuple(x.reference(*arrays)) for x in (lw.vjp(traced(name)), fixed)), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*float64")
@pytest.mark.parametrize("name", [*PROGRAMS][:: 1 if SEEDS > 50 else 4])
def test_one_kernel_is_right_at_sizes_across_its_range(name):
    kernel = lw.build(lw.Space(pipeline := traced(name), "h100").default.schedule)

    def run(fixed, arrays):
        copies = dict(zip(fixed.inputs, map(np.copy, arrays), strict=True))
        return *as_tuple(kernel.emulate(*copies.values())), *(copies[name] for name in fixed.updates)

    hold_to_the_reference(run, name, pipeline, [(3, 3), (65, 150), (200, 7)])


@pytest.mark.parametrize("name", ["sums", "at most five", "diagonal", "batched convolution"])
def test_a_range_may_start_at_one(name):
    pipeline = traced(name, (1, 200), (1, 150))
    kernel = lw.build(lw.Space(pipeline.at(**example_of(pipeline)), "h100").default.schedule.on(pipeline))
    hold_to_the_reference(lambda _, arrays: kernel.emulate(*arrays), name, pipeline, [(1, 1), (2, 9), (9, 1)])


def test_a_loop_of_varying_length_cannot_be_bound_once_a_stage_runs_inside_it():
    pipeline = lw.trace(lambda x: x * 2, lw.spec((N, 32)))
    cached = lw.Schedule(pipeline.at(n=40)).split("multiply", "i", 5).cache("multiply", "x", "i")
    with pytest.raises(lw.Error, match="runs inside a loop of varying length"):
        cached.bind("multiply", "i", "warp").on(pipeline)


def test_bins_in_shared_memory_get_the_room_of_the_largest_size():
    def counts(x, ids):
        np.add.at(totals := np.zeros(len(x), np.int32), ids, 1)
        return totals

    pipeline = lw.trace(counts, lw.spec(N), lw.spec(5000, "int32"))
    space = lw.Space(pipeline, "h100")
    schedule = next(x for x in map(space.sample, range(50)) if any(step.kind == "privatize" for step in x.steps))
    assert {type(launch.shared_bytes) for launch in schedule.plan.launches} == {int}
    ids = np.arange(5000, dtype=np.int32) % 7
    assert lw.build(schedule).emulate(np.ones(7, np.float32), ids).tolist() == np.bincount(ids).tolist()


def branching(x):
    return x if x.shape[0] > 8 else -x


REFUSED = {
    "a branch": (branching, r"whether n > 8 depends on n, which ranges from 1 to 40(.|\n)*x.shape\[0\] > 8"),
    "an equality": (lambda x: x if len(x) == 8 else -x, "whether n == 8"),
    "a loop": (lambda x: sum(x[i] for i in range(len(x))), "must be one fixed number"),
    "a key": (lambda x: x * {1: 2}.get(len(x), 3), "a key of a dict"),
    "a reshape": (lambda x: x.reshape(-1, 4), "reshape"),
    "a broadcast": (lambda x: x + np.ones(8, np.float32), "broadcast"),
    "a squeeze": (np.squeeze, "depends on n"),
    "an index": (lambda x: x[5], "n"),
    "an empty slice": (lambda x: x[1:], "empty"),
    "a division by zero": (lambda x: x * (1 / (len(x) - 1)), "fails for some values"),
}


@pytest.mark.parametrize(("function", "message"), REFUSED.values(), ids=REFUSED)
def test_a_use_that_does_not_hold_over_the_range_is_refused_with_its_line(function, message):
    with pytest.raises(TraceError, match=message) as caught:
        lw.trace(function, lw.spec(N))
    assert function is np.squeeze or "test_sizes.py" in str(caught.value)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(201, 5), (5,)], r"'x' must have shape \(n, m\), where n is from 3 to 200, but has \(201, 5\)"),
        ([(2, 5), (5,)], "where n is from 3 to 200"),
        ([(9, 5), (6,)], r"'y' must have shape \(m,\), which is \(5,\) with n = 9, m = 5, but has \(6,\)"),
        ([(9,), (6,)], r"'x' must have shape \(n, m\)"),
    ],
)
def test_a_call_outside_the_range_is_refused_before_it_needs_a_gpu(shapes, message):
    kernel = lw.build(in_two_parts("map"))
    with pytest.raises(lw.Error, match=message):
        kernel.emulate(*(np.ones(shape, np.float32) for shape in shapes))


def test_a_schedule_gives_the_steps_for_one_size():
    schedule = in_two_parts("softmax")
    assert [schedule.at(n=n, m=9).steps for n in (64, 65)] == [kernel.steps for kernel in schedule.kernels]
    assert schedule.at(n=64, m=9).pipeline.inputs["x"].shape == (64, 9)
    for sizes, message in (({"n": 64}, "give the size 'm'"), ({"n": 1, "m": 9}, "cannot be 1"), ({"k": 1}, "size 'k'")):
        with pytest.raises(lw.Error, match=message):
            schedule.at(**sizes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x["cases"][0].update(kernel=2), "case 1 must name one of the kernels"),
        (lambda x: x["cases"][0]["sizes"][0].update(most=100), "for which its kernel is not compiled"),
        (lambda x: x["kernels"][1]["sizes"][0].update(most=900), "cannot be from 65 to 900"),
        (lambda x: x["pipeline"]["inputs"][0].update(shape=["__import__('os')", "m"]), "damaged"),
        (lambda x: x.update(version=3), "newer"),
    ],
)
def test_a_damaged_range_is_refused(damage, message):
    damage(stored := json.loads(in_two_parts("softmax").to_json()))
    with pytest.raises(FormatError, match=message):
        lw.Schedule.from_json(json.dumps(stored))
