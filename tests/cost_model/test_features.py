import random

import numpy as np
import pytest
from scipy.stats import spearmanr

import loopwright as lw
from loopwright.cost_model.analytic import AnalyticModel, roofline_us
from loopwright.cost_model.counting import count
from loopwright.cost_model.features import FEATURE_NAMES, features
from loopwright.cost_model.learned import LearnedModel

ROW_SUM = lw.trace(lambda x: x.sum(axis=1), lw.spec((8192, 8192)))


def by_rows():
    """A thread a row, so neighbouring lanes read far apart."""
    return lw.Schedule(ROW_SUM).split("sum", "i", 32).bind("sum", "i", "block").bind("sum", "i_inner", "lane")


def coalesced():
    schedule = lw.Schedule(ROW_SUM).bind("sum", "i", "block").split("sum", "k", 4, "v").split("sum", "k", 32, "lane")
    return schedule.rfactor("sum", "lane", "lane").vectorize("sum", "v")


def test_counts_are_read_from_the_plan():
    counts = count(coalesced().plan.launches[0], coalesced().target)
    assert (counts.global_loads, counts.widest_load_bytes, counts.shuffles) == (64, 16, 5)
    assert counts.unique_read_bytes == counts.requested_read_bytes == 8192 * 8192 * 4


@pytest.mark.parametrize(("pad", "passes"), [(0, 32), (1, 1)])
def test_bank_conflicts_are_seen(pad, passes):
    schedule = lw.Schedule(lw.trace(lambda x: x.sum(axis=1), lw.spec((32, 32)))).bind("sum", "i", "lane")
    counts = count(schedule.cache("sum", "x", None, pad=pad).plan.launches[0], schedule.target)
    assert counts.load_wavefronts == passes * counts.shared_loads > 0


def test_the_analytic_model_prefers_coalescing_and_respects_the_roofline():
    model = AnalyticModel()
    assert roofline_us(ROW_SUM, by_rows().target) < model.describe(coalesced()) < model.describe(by_rows()) / 2


def test_features_do_not_depend_on_names():
    renamed = lw.trace(lambda y: lw.reduce("sum", 8192, 8192, lambda i, k: y[i, k], name="z"), lw.spec((8192, 8192)))
    ours, theirs = (features(lw.Space(pipeline, "h100").sample(3)) for pipeline in (ROW_SUM, renamed))
    assert len(ours) == len(FEATURE_NAMES)
    assert ours.tolist() == theirs.tolist()


def test_the_learned_model_finds_what_the_analytic_one_misses():
    space, generator, model = lw.Space(ROW_SUM, "h100"), random.Random(0), LearnedModel()
    rows = np.array([model.describe(space.draw(generator).schedule) for _ in range(160)])
    made_up_us = 100 + abs(np.log2(rows[:, FEATURE_NAMES.index("threads")]) - 8) * 40
    before = spearmanr(model.predict(rows[120:]), made_up_us[120:]).statistic
    model.fit(rows[:120], [*made_up_us[:119], None])
    assert spearmanr(model.predict(rows[120:]), made_up_us[120:]).statistic > max(0.7, before + 0.3)
