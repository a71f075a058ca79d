"""Every way to compute a scatter or a selection gives NumPy's values."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.pipeline.scatters import as_scatter
from loopwright.ir.plan.nodes import ATOMIC_MODES

RANDOM = np.random.default_rng(0)


def combined_at(ufunc, count, start=0):
    def scatter(ids, values):
        out = np.full((count, *values.shape[1:]), start, values.dtype)
        ufunc.at(out, ids, values)
        return out

    return scatter


def skewed(keys, count):
    """Half of the indices are one value, so that its run holds whole chunks. Some are negative."""
    ids = RANDOM.integers(-count, count, keys)
    ids[RANDOM.random(keys) < 0.5] = 7
    return ids


def modes(schedule):
    return {target.mode for launch in schedule.plan.launches for each in launch.statements for target in each.targets}


@pytest.mark.parametrize(
    ("ufunc", "dtype", "shape", "pin"),
    [
        (np.add, "float32", (2100, 12), {"method": "sorted", "runs": "loop", "radix_bits": 5}),
        (np.add, "float16", (2100,), {"method": "sorted", "runs": "scan"}),
        (np.maximum, "float32", (30, 24), {"method": "sorted", "runs": "loop"}),
        (np.add, "int64", (3001,), {"method": "private", "copies": 4}),
        (np.add, "uint8", (500, 3), {"method": "atomic"}),
        (np.minimum, "int32", (500,), {"method": "private"}),
    ],
)
def test_each_method_combines_every_term_once(machine, ufunc, dtype, shape, pin):
    function, ids = combined_at(ufunc, 70), skewed(shape[0], 70)
    values = RANDOM.integers(-3, 4, shape).astype(dtype)
    name = next(stage.name for stage in lw.trace(function, ids, values).stages if as_scatter(stage))
    for result in machine.results(function, ids, values, pin={f"{name}.{key}": x for key, x in pin.items()}, samples=0):
        np.testing.assert_array_equal(result, function(ids, values))


def test_a_single_term_can_be_sorted(machine):
    pin = {"bincount.method": "sorted", "bincount.runs": "loop"}
    (result,) = machine.results(lambda i, w: np.bincount(i, w, 3), np.array([1]), np.array([2.5]), pin=pin, samples=0)
    np.testing.assert_array_equal(result, [0, 2.5, 0])


def test_terms_that_are_all_the_identity_can_be_sorted(machine):
    def unchanged(ids, x):
        out = x.copy()
        np.add.at(out, ids, 0)
        return out

    x, pin = np.arange(40, dtype=np.float32), {"sum_at.method": "sorted", "sum_at.runs": "loop"}
    (result,) = machine.results(unchanged, np.arange(30) % 7, x, pin=pin, samples=0)
    np.testing.assert_array_equal(result, x)


def test_floats_are_added_atomically_only_if_that_is_allowed():
    specs, atomic = (lw.spec(1 << 20, "int64"), lw.spec(1 << 20)), set(ATOMIC_MODES.values())
    exact, loose = (lw.trace(combined_at(np.add, 1000), *specs, allow=allow) for allow in ((), {"atomics"}))
    assert all(modes(lw.Space(exact, "h100").sample(seed)).isdisjoint(atomic) for seed in range(4))
    assert not modes(lw.Space(loose, "h100").default.schedule).isdisjoint(atomic)
    with pytest.raises(lw.Error, match="atomics"):
        lw.Schedule(exact).scatter(exact.stages[-1].name)


def test_a_histogram_of_bytes_counts_in_32_bits_of_shared_memory():
    pipeline = lw.trace(lambda x: np.bincount(x, minlength=256), lw.spec(1 << 28, "uint8"))
    _, launch = lw.Space(pipeline, "h100").default.schedule.plan.launches
    assert launch.shared_bytes == 256 * 32 * 4


def test_a_loop_ends_at_a_length_from_data(machine):
    def live_sums(x, lengths):
        return lw.reduce("sum", 5, 40, lambda i, k: np.where(k < lengths[i], x[i, k], 0), name="total")

    x, lengths = RANDOM.integers(1, 9, (5, 40)).astype(np.float32), np.array([0, 1, -3, 17, 99])
    schedule = lw.Schedule(lw.trace(live_sums, x, lengths)).bind("total", "i", "warp").split("total", "k", 4)
    kernel = lw.build(schedule.unroll("total", "k_inner").bound("total", "k"))
    assert "total_k < 10 && " in kernel.source
    np.testing.assert_array_equal(
        machine.run(kernel, x, lengths), [x[i, : max(0, n)].sum() for i, n in enumerate(lengths)]
    )


@pytest.mark.parametrize(("count", "presort"), [(3, 1), (3, 4), (8, 16)])
def test_a_selection_orders_ties_and_nans_as_a_stable_sort_does(machine, count, presort):
    def ends(x):
        return np.sort(x, axis=1)[:, -count:], np.argsort(x, axis=1, kind="stable")[:, :count]

    x = RANDOM.integers(0, 200, (3, 301)).astype(np.float32)
    x[0, [5, 300]], x[1], x[2, 2:] = np.nan, -np.inf, np.nan
    for results in machine.results(ends, x, pin={"largest.presort": presort, "smallest.presort": presort}, samples=0):
        for result, expected in zip(results, ends(x), strict=True):
            np.testing.assert_array_equal(result, expected)


def test_a_sorted_scatter_may_be_a_packed_operand(machine):
    def picked(x, w, at):
        return np.take(((x // 3)[..., None] * w).sum(-2), at % 256, 0)

    pipeline = lw.trace(picked, lw.spec((256, 16), "bfloat16"), lw.spec((16, 37), "bfloat16"), lw.spec((5, 3), "int64"))
    wanted = {"method": "sorted", "runs": "scan", "pack0": True, "pack1": True}

    def answer(name, choices, default):
        return value if (value := wanted.get(name.split(".")[-1], default)) in choices else default

    schedule = lw.Space(lw.vjp(pipeline, wrt=["w"]), "h100").walk(answer).schedule
    assert {"sort", "pack"} <= {step.kind for step in schedule.steps}
    machine.check(schedule)
