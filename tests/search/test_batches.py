"""A batch is spread over the questions that a model has."""

import numpy as np

from loopwright.cost_model.models.decisions import DecisionModel
from loopwright.search.batches import hopeful_batch
from loopwright.search.replay.table import MeasuredSpace
from loopwright.search.scoring import Scorer

KEYS = [(("kind", kind), ("size", size)) for kind in "abc" for size in range(4)]


class Independent(DecisionModel):
    covariance = None

    def predict(self, descriptions):
        return np.array([10.0 + "abc".index(each["kind"]) for each in descriptions])


class KindIsAll(Independent):
    def covariance(self, descriptions):
        return np.array([[float(a["kind"] == b["kind"]) for a in descriptions] for b in descriptions])


def kinds_in_a_batch(model):
    scorer = Scorer(MeasuredSpace(dict.fromkeys(KEYS)), model)
    return [point.key[0][1] for point in hopeful_batch(scorer, scorer.complete([*map(dict, KEYS)]), 10.0, 3)]


def test_a_batch_does_not_ask_one_question_twice():
    assert kinds_in_a_batch(KindIsAll()) == ["a", "b", "c"]


def test_with_no_covariance_a_batch_is_the_largest_gains():
    assert kinds_in_a_batch(Independent()) == ["a", "a", "a"]


def test_the_decision_models_covariance_has_its_uncertainty_on_the_diagonal():
    answers = [*map(dict, KEYS)]
    model = DecisionModel().adapted(answers[::2], [5.0, 6.0, 9.0, 8.0, 3.0, 4.0])
    covariance = model.covariance(answers)
    np.testing.assert_allclose(covariance.diagonal(), model.uncertainty(answers) ** 2, atol=1e-6)
    assert np.linalg.eigvalsh(covariance).min() > -1e-9
