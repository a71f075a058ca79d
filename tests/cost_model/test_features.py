import pytest

import loopwright as lw
from loopwright.cost_model.features.counting import count
from loopwright.cost_model.features.description import FEATURE_NAMES, analytic_us, features
from loopwright.cost_model.roofline.bounds import roofline_us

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
    good, bad = (analytic_us(features(schedule)) for schedule in (coalesced(), by_rows()))
    assert roofline_us(ROW_SUM, by_rows().target) < good < bad / 2


def test_features_do_not_depend_on_names():
    renamed = lw.trace(lambda y: lw.reduce("sum", 8192, 8192, lambda i, k: y[i, k], name="z"), lw.spec((8192, 8192)))
    ours, theirs = (features(lw.Space(pipeline, "h100").sample(3)) for pipeline in (ROW_SUM, renamed))
    assert ours.shape[1] == len(set(FEATURE_NAMES))
    assert ours.tolist() == theirs.tolist()


def test_the_contiguous_runs_of_a_load_are_seen():
    counts = count(coalesced().plan.launches[0], coalesced().target)
    assert (counts.load_block_run_bytes, counts.load_loop_run_bytes, counts.load_alignment) == (512, 32768, 512)
    assert count(by_rows().plan.launches[0], by_rows().target).load_sector_use == 4 / 32
