"""Li2018's and Anderson2021's spaces keep to their limits, and give right results."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.cost_model.models.named import as_model
from loopwright.datasets.workloads import layers
from loopwright.datasets.workloads.stencils import blur_once
from loopwright.ir.loops.layout import Owner
from loopwright.ir.plan.nodes import Memory
from loopwright.measure.binaries.binary import source_of
from loopwright.search.scoring import Scorer
from loopwright.search.strategies.partial_schedules import Extender, Extension
from loopwright.support.memo import Memo
from support.random_pipelines import random_pipeline


def traced(function, *shapes):
    return lw.trace(function, *map(lw.spec, shapes))


def test_anderson2021_neither_shares_a_reduction_nor_loads_vectors():
    space = lw.Space(traced(layers.softmax, (8192, 3072)), "h100", rules="anderson2021")
    schedules = [space.sample(seed) for seed in range(30)]
    assert {step.kind for s in schedules for step in s.steps} <= {
        *("inline", "split", "fuse", "reorder", "bind", "unroll", "compute_at")
    }
    assert not any(x.owner.is_parallel for s in schedules for nest in s.nests for x in nest.loops if nest.folds(x))


@pytest.mark.parametrize(
    ("depth", "points", "terms"), [(1024, 1, 64), (1024, 4, 16), (4092, 4, 12), (1021, 4, 16), (9, 4, 9)]
)
def test_anderson2021_unrolls_its_reduction_as_the_assembler_does_halides(depth, points, terms):
    pipeline = traced(np.matmul, (1024, depth), (depth, 1024))
    space = lw.Space(pipeline, "h100", rules="anderson2021", pin={"matmul.serial_i": points, "matmul.serial_j": 1})
    nest = space.default.schedule.nests["matmul"]
    assert [x.extent for x in nest.loops if nest.folds(x) and x.owner is not Owner.SERIAL] == [terms]


@pytest.mark.parametrize(("place", "memory"), [("block", Memory.SHARED), ("thread", Memory.REGISTER)])
def test_anderson2021_computes_a_stage_in_its_readers(machine, place, memory):
    pipeline = traced(lambda x: x / x.sum(axis=1, keepdims=True), (301, 7))
    schedule = lw.Space(pipeline, rules="anderson2021", pin={"sum.place": place}).default.schedule
    (launch,) = schedule.plan.launches
    assert any(buffer.tensor == "sum" and buffer.memory is memory for buffer in launch.buffers)
    machine.check(schedule)


@pytest.mark.parametrize(
    "pipeline",
    [
        traced(lambda x: x.sum(axis=1), (3, 3301)),
        traced(lambda x: x.sum(axis=(0, 2)), (11, 5, 37)),
        traced(np.sum, (5003,)),
        traced(lambda x: x.argmax(axis=1), (70, 101)),
        traced(lambda x: x.cumsum(axis=1), (70, 33)),
        traced(np.matmul, (37, 19), (19, 70)),
    ],
    ids=repr,
)
@pytest.mark.parametrize("rules", ["li2018", "anderson2021"])
def test_each_is_right(machine, rules, pipeline):
    machine.check(lw.Space(pipeline, rules=rules).sample(1))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rules", ["li2018", "anderson2021"])
def test_each_is_right_on_random_pipelines(machine, rules, seed):
    machine.check(lw.Space(random_pipeline(seed), rules=rules).sample(seed))


def chain_of_blurs(image):
    for _ in range(4):
        image = blur_once(image)
    return image


def test_anderson2021_derives_and_plans_alike_whatever_it_remembers(monkeypatch):
    space = lw.Space(traced(chain_of_blurs, (520, 1032)), "h100", rules="anderson2021")

    def samples():
        return [(s.steps, source_of(s)) for s in map(space.sample, [*range(12), *range(12)])]

    remembered = samples()
    monkeypatch.setattr(Memo, "get", lambda self, key, make: make())
    assert remembered == samples()


def test_the_estimate_of_a_tile_is_what_deriving_it_gives():
    space = lw.Space(traced(chain_of_blurs, (520, 1032)), "h100", rules="anderson2021")
    scorer = Scorer(space, as_model("analytic"))
    extender = Extender(scorer, {})
    root, names = extender.root(), [name for name, _ in space.default.key]
    first, second = [n for n, name in enumerate(names) if name.endswith("serial_j")][:2]
    between = space.default.key[first + 1 : second]
    parents = extender.states(
        [Extension(root, (*space.default.key[:first], (names[first], size), *between), False) for size in (2, 4)]
    )
    derived, estimated = extender.states([Extension(parent, ((names[second], 4),), True) for parent in parents])
    (exact,) = extender.states([Extension(parents[1], ((names[second], 4),), False)])
    assert (derived.point is None, estimated.point is None, estimated.prefix) == (False, True, exact.prefix)
    assert parents[1].time_us != estimated.time_us == pytest.approx(exact.time_us)
