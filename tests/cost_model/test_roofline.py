"""The roofline counts what a pipeline needs and no more, and ends a search only where it holds."""

import random

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright.cost_model.features.description import FEATURE_NAMES, features
from loopwright.cost_model.roofline.bounds import bounds_us, roofline_us
from loopwright.cost_model.roofline.footprint import footprint
from loopwright.datasets.records import files
from loopwright.ir.hardware.target import TARGETS
from loopwright.ir.pipeline.pipeline import pipeline_from_json
from loopwright.search.stopping import is_at_the_floor
from support.running import SEEDS

H200 = TARGETS["h200"]
ROWS, COLUMNS = 96, 64
FIRST_ROWS = lw.trace(lambda x: x[:1024].sum(1), lw.spec((16384, 4096)))
BAGS = lw.trace(lambda table, ids: table[ids].sum(1), lw.spec((10**6, 128)), lw.spec((4096, 32), "int32"))


def elements_read(function, shape=(ROWS, COLUMNS)):
    return footprint(lw.trace(function, lw.spec(shape))).read_bytes // 4


READS = {
    "a slice": (lambda x: x[3:13, 5:9] + 1, 40),
    "strides, backwards": (lambda x: x[::-3, ::2].sum(), 32 * 32),
    "a diagonal": (lambda x: np.diagonal(x).sum(), 64),
    "a broadcast row": (lambda x: np.broadcast_to(x[0], (500, COLUMNS)) * 2, 64),
    "part of a flattened transpose": (lambda x: x.T.reshape(-1)[: 5 * ROWS] + 1, 5 * ROWS),
    "overlapping windows": (lambda x: sliding_window_view(x[:51], 3, axis=0)[::2].max(2), 51 * COLUMNS),
    "windows with gaps": (lambda x: sliding_window_view(x, 2, axis=0)[::4].max(2), 48 * COLUMNS),
    "two halves": (lambda x: x[:, :32] * x[:, 32:], ROWS * COLUMNS),
    "slices that overlap": (lambda x: (x[:30].sum(), x[20:50].max(1)), 50 * COLUMNS),
    "a row and a column": (lambda x: x[0].sum() + x[:, 0].sum(), ROWS + COLUMNS - 1),
    "part of a reduction": (lambda x: x.sum(1)[10:12], 2 * COLUMNS),
    "the start of a scan": (lambda x: x.cumsum(1)[::2, 9], 48 * 10),
    "the diagonal of a product": (lambda x: np.diagonal(x[:8] @ x[32:]), 2 * 8 * COLUMNS),
    "constant indices": (lambda x: x[np.array([1, 5, 5, -1, 95])] + 1, 3 * COLUMNS),
    "a gather from rows that are read anyway": (lambda x: x[x[0].argmax()] + 1, COLUMNS),
    "one element of each row": (lambda x: np.take_along_axis(x, x[:, :2].argmax(1)[:, None], 1), 2 * ROWS),
    "a mask of data": (lambda x: np.where(x[:48] > 0, x[48:], 0), 48 * COLUMNS),
    "both branches": (lambda x: np.where(x[:48] > 0, x[48:], -x[48:]), ROWS * COLUMNS),
    "a mask of rows": (lambda x: np.where(np.arange(ROWS)[:, None] < 24, x, 0), 24 * COLUMNS),
    "a band of rows": (lambda x: np.where(((i := np.arange(ROWS, like=x)[:, None]) < 48) & ~(i < 24), x, 0), 24 * 64),
    "nothing": (lambda x: x[:0].sum(0), 0),
}


@pytest.mark.parametrize("name", READS)
def test_the_elements_read_are_counted_exactly(name):
    function, expected = READS[name]
    assert elements_read(function) == expected


def test_a_triangle_counts_nearly_all_that_its_mask_keeps():
    kept = 4096 * 4097 // 2
    assert 0.9 * kept < elements_read(lambda x: np.tril(x).sum(1), (4096, 4096)) <= kept


def random_view(generator, shape):
    """A chain of slices, transposes, reshapes and windows, as a function."""
    moves, array = [], np.zeros(shape)
    for _ in range(generator.randint(1, 5)):
        axis = generator.randrange(array.ndim)
        start, stop = sorted(generator.sample(range(array.shape[axis] + 1), 2))
        cut = (*[slice(None)] * axis, slice(start, stop, generator.choice([1, 1, 2, 3])))
        rows = generator.choice([n for n in range(1, 9) if array.size % n == 0])
        window = min(3, array.shape[axis])
        move = generator.choice(
            [
                lambda x, cut=cut: x[cut],
                lambda x: x.T[::-1],
                lambda x, rows=rows: x.reshape(rows, -1),
                lambda x, window=window, axis=axis: sliding_window_view(x, window, axis=axis),
            ]
        )
        moves.append(move)
        array = move(array)

    def view(x):
        for move in moves:
            x = move(x)
        return x

    return view


def test_the_count_for_random_views_is_a_close_lower_bound():
    shares, shape = [], (12, 10, 14)
    positions = np.arange(np.prod(shape)).reshape(shape)
    for seed in range(2 * SEEDS):
        views = [random_view(random.Random(f"{seed} {number}"), shape) for number in range(1 + seed % 2)]
        exact = len(np.unique(np.concatenate([view(positions).ravel() for view in views])))
        shares.append(elements_read(lambda x, views=views: tuple(view(x).sum() for view in views), shape) / exact)
    assert (max(shares), np.median(shares)) == (1, 1)


def test_slices_gathers_and_unused_inputs_count_only_what_is_read():
    assert roofline_us(FIRST_ROWS, H200) == pytest.approx(4 * 1024 * (4096 + 1) / 4814e3)
    assert footprint(BAGS).read_bytes == 4 * (4096 * 32 + 128)
    assert footprint(lw.trace(lambda x, unused: x + 1, lw.spec(10), lw.spec(1000))).read_bytes == 40


def test_the_nominal_roofline_keeps_the_values_that_models_were_fitted_to():
    row = features(lw.Space(FIRST_ROWS, H200).default.schedule)[0]
    assert row[FEATURE_NAMES.index("roofline_us")] == pytest.approx(4 * (16384 * 4096 + 1024) / 4814e3)


def test_arithmetic_counts_only_what_no_schedule_avoids():
    def arithmetic_us(function, dtype="float32"):
        return bounds_us(lw.trace(function, *[lw.spec((1024, 1024), dtype)] * 2), H200).arithmetic

    plain = arithmetic_us(lambda a, b: a @ b)
    assert plain == pytest.approx(1024**3 / (132 * 128 * 1980), rel=0.002)
    assert arithmetic_us(lambda a, b: (a @ b)[:256]) == pytest.approx(plain / 4)
    assert arithmetic_us(lambda a, b: (-abs(a[:, :, None] * b)).sum(1)) == pytest.approx(plain)
    # The rules move the scale out of the sum, and then the tensor cores take the factors.
    scaled = arithmetic_us(lambda a, b: (a.astype("float32") * 0.3) @ b.astype("float32"), "float16")
    assert scaled == arithmetic_us(lambda a, b: a @ b, "float16") == pytest.approx(plain / 16, rel=0.002)


def test_no_shipped_measurement_beats_its_roofline():
    fastest = pd.read_parquet(files.SHIPPED, columns=["pipeline", "time_us"]).groupby("pipeline").time_us.min()
    for text, time_us in fastest.dropna().items():
        pipeline = pipeline_from_json(text)  # the bound on memory is for inputs that are not in L2
        assert time_us > (bounds_us(pipeline, H200).arithmetic if pipeline.cached else roofline_us(pipeline, H200))


def stops(pipeline, target="h200"):
    """The multiples of the roofline at which a search ends."""
    least_us = roofline_us(pipeline, TARGETS[target])
    return [x for x in (0.5, 0.8, 0.99, 1.01, 1.07, 1.1, 2) if is_at_the_floor(x * least_us, pipeline, TARGETS[target])]


def test_a_search_ends_near_the_roofline_but_not_under_it():
    most_rows = lw.trace(lambda x: x[:12000].sum(1), lw.spec((16384, 4096)))
    assert stops(lw.workloads.get("row_sum")) == stops(most_rows) == [1.01, 1.07]
    assert not any(is_at_the_floor(time_us, BAGS, H200) for time_us in (5, 15, 30, 100))


def test_data_that_stays_in_l2_sets_no_floor():
    outer_product = lw.trace(lambda x: x[:, None] * x, lw.spec(2048))
    assert stops(FIRST_ROWS) == stops(outer_product) == []


def test_a_card_that_may_boost_has_no_floor_of_arithmetic():
    product, row_sum = lw.workloads.get("sgemm_4096"), lw.workloads.get("row_sum")
    assert (stops(product, "rtx4090"), stops(product), stops(row_sum, "rtx4090")) == ([], [1.01, 1.07], [1.01, 1.07])
