"""The search of long pipelines, which changes all kernels at once."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.cost_model.models.named import as_model
from loopwright.search.scoring import Scorer
from loopwright.search.strategies.kernel_descent import descend


def sums(*shapes):
    return lw.trace(lambda *arrays: tuple(x.sum(axis=1) for x in arrays), *map(lw.spec, shapes))


def scorer_of(pipeline, model="analytic"):
    return Scorer(lw.Space(pipeline, "h100"), as_model(model))


def descended(scorer):
    return descend(scorer, scorer.point(scorer.space.default))


def test_each_kernel_gets_what_it_would_get_alone():
    shapes = [(65536, 24), (48, 1 << 20), (4096, 3000)]
    together = scorer_of(sums(*shapes))
    alone = [scorer.predict([descended(scorer)])[0] for scorer in (scorer_of(sums(shape)) for shape in shapes)]
    default_us, found_us = together.predict([together.point(together.space.default), descended(together)])
    assert found_us < default_us
    assert found_us == pytest.approx(sum(alone), rel=0.01)


def test_the_number_of_tries_does_not_grow_with_the_pipeline():
    few, many = (scorer_of(sums(*[(4096, 3000 + 8 * n) for n in range(count)])) for count in (2, 12))
    descended(few), descended(many)
    assert len(many.points) <= 1.25 * len(few.points)


def test_a_model_that_reads_no_launches_still_descends():
    class FewestThreads(lw.CostModel):
        def describe(self, schedule):
            return sum(launch.threads for launch in schedule.plan.launches)

        def predict(self, descriptions):
            return np.array(descriptions, float)

    scorer = scorer_of(sums((4096, 3000), (512, 8192)), FewestThreads())
    assert descended(scorer).description == 2 * 32
