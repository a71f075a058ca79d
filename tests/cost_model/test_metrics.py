import itertools
import math

import numpy as np
import pytest

from loopwright.cost_model.training.metrics import score

TIMES = np.array([10.0, 20, 40, 50, 80, 100, 200])


def test_scores_match_values_worked_out_for_a_small_case():
    perfect, backwards = score([TIMES], [TIMES * 1.1]), score([TIMES], [1 / TIMES])
    assert perfect == pytest.approx((1, 1, 1, 0.1))
    assert backwards[:3] == pytest.approx((10 / 200, 10 / 40, -1))
    assert score([TIMES, TIMES], [TIMES, 1 / TIMES]).top_5 == pytest.approx(0.5)


def test_a_random_pick_and_a_model_that_cannot_choose_get_the_mean_over_all_picks():
    expected = [math.exp(np.mean([math.log(10 / min(p)) for p in itertools.combinations(TIMES, k)])) for k in (1, 5)]
    assert score([TIMES], None)[:2] == pytest.approx(expected)
    assert score([TIMES], [np.full(7, 3.0)])[:3] == pytest.approx([*expected, 0])
