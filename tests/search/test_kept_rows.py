"""Chains of norms, whose rows stay in registers from one layer to the next."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.plan.nodes import Memory


def layer_norms(count):
    def norms(x, weight):
        for _ in range(count):
            x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5) * weight + 1
        return x

    return norms


def space(function, rows, columns, dtype="f32", **options):
    return lw.Space(lw.trace(function, lw.spec((rows, columns), dtype), lw.spec(columns, dtype)), "h100", **options)


def stored(schedule):
    buffers = {b for launch in schedule.plan.launches for b in launch.buffers if b.memory is Memory.WORKSPACE}
    return sorted(buffer.tensor for buffer in buffers)


@pytest.mark.parametrize(("kept", "expected"), [(2, []), (1, ["add_2"]), (0, ["add"])])
def test_the_search_decides_after_which_layer_a_kernel_ends(kept, expected):
    assert stored(space(layer_norms(3), 4096, 4096, pin={"mean.kept_rows": kept}).default.schedule) == expected


def test_a_long_chain_is_cut_only_between_layers():
    assert stored(space(layer_norms(12), 4096, 4096).default.schedule) == ["add_10", "add_5"]


def test_kept_rows_take_no_shared_memory():
    for seed in range(8):
        schedule = space(layer_norms(3), 512, 1000, pin={"mean.kept_rows": 2}).sample(seed)
        shared = (b for launch in schedule.plan.launches for b in launch.buffers if b.memory is Memory.SHARED)
        assert not [buffer for buffer in shared if buffer.tensor in ("add", "add_2")]


def test_a_row_that_is_read_backwards_is_not_kept():
    def flipped(x, weight):
        return layer_norms(1)(layer_norms(1)(x, weight)[:, ::-1], weight)

    assert "mean.kept_rows" not in space(flipped, 512, 1024, pin={"add.inline": False}).default.answers


@pytest.mark.parametrize(("columns", "dtype"), [(200, "f32"), (512, "bf16")])
def test_kept_rows_give_the_right_values(machine, columns, dtype):
    chain = space(layer_norms(3), 6, columns, dtype, pin={"mean.kept_rows": 2})
    for schedule in (chain.default.schedule, *map(chain.sample, range(machine.samples - 1))):
        machine.check(schedule)
