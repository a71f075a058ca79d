"""`as_contraction` sorts the axes of a product into batch, rows, columns and depth."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright.ir.pipeline.products import as_contraction
from loopwright.ir.plan.nodes import Memory


def contraction_of(function, *shapes):
    pipeline = lw.trace(function, *map(lw.spec, shapes))
    return as_contraction(next(stage for stage in pipeline.stages if stage.reducer))


def einsum(subscripts):
    return lambda a, b: np.einsum(subscripts, a, b)


def channels_last(x, k):
    return np.einsum("nhwcrs,rscf->nhwf", sliding_window_view(x, k.shape[:2], (1, 2)), k)


def channels_first(x, k):
    return np.einsum("nchwrs,fcrs->nfhw", sliding_window_view(x, k.shape[2:], (2, 3)), k)


def min_plus(a, b):
    return (a[:, :, None] + b).min(1)


@pytest.mark.parametrize(
    ("function", "shapes", "batch", "rows", "columns", "depth"),
    [
        (np.matmul, [(5, 6), (6, 7)], [], [5], [7], [6]),
        (np.matmul, [(2, 3, 5, 6), (2, 3, 6, 7)], [2, 3], [5], [7], [6]),
        (np.matmul, [(2, 3, 5, 6), (3, 6, 7)], [3], [2, 5], [7], [6]),
        (np.matmul, [(1, 5, 6), (6, 7)], [], [5], [7], [6]),
        (einsum("bijkl,bklmn->bijmn"), [(2, 3, 8, 5, 6), (2, 5, 6, 9, 4)], [2], [3, 8], [9, 4], [5, 6]),
        (einsum("bqhd,bkhd->bhqk"), [(2, 8, 4, 5), (2, 9, 4, 5)], [2, 4], [8], [9], [5]),
        (channels_last, [(2, 9, 12, 5), (3, 4, 5, 6)], [], [2, 7, 9], [6], [3, 4, 5]),
        (channels_first, [(2, 5, 9, 12), (6, 5, 3, 4)], [], [6], [2, 7, 9], [3, 4, 5]),
        (min_plus, [(5, 6), (6, 7)], [], [5], [7], [6]),
    ],
)
def test_each_axis_is_in_its_group(function, shapes, batch, rows, columns, depth):
    found = contraction_of(function, *shapes)
    assert [[axis.extent for axis in group] for group in (found.batch, found.rows, found.columns)] == [
        batch, rows, columns,
    ]  # fmt: skip
    assert sorted(axis.extent for axis in found.depth) == depth
    tiled = found.row_axis, found.column_axis, found.depth_axis
    assert [axis.extent for axis in tiled] == [max(rows), max(columns), max(depth)]


def test_the_factor_that_moves_with_the_rows_comes_first():
    ((left, right),) = contraction_of(lambda a, b: np.einsum("kj,ik->ij", b, a), (5, 6), (6, 7)).factors
    assert (left.tensor, right.tensor) == ("a", "b")


def test_a_min_plus_product_has_no_factors():
    assert contraction_of(min_plus, (5, 6), (6, 7)).factors == ()


@pytest.mark.parametrize(
    ("function", "shapes"), [(np.matmul, [(8, 6), (6,)]), (einsum("ijk,ijk->ij"), [(5, 6, 7), (5, 6, 7)])]
)
def test_a_reduction_that_reads_an_operand_only_once_is_no_contraction(function, shapes):
    assert contraction_of(function, *shapes) is None


def test_an_operand_is_not_packed_if_the_tma_could_not_take_the_copy_either():
    pipeline = lw.trace(channels_last, lw.spec((32, 58, 58, 64), "bfloat16"), lw.spec((3, 3, 64, 64), "bfloat16"))
    (launch,) = lw.Space(pipeline, "h100").default.schedule.plan.launches
    assert any(assign.is_matrix for assign in launch.statements)
    assert not any(buffer.memory is Memory.WORKSPACE for buffer in launch.buffers)
