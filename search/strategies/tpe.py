"""Optuna's tree-structured Parzen estimator, with the cost model screening its proposals."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

from loopwright.datasets.records import Choice
from loopwright.search.decisions import nearest
from loopwright.search.scoring import Scorer
from loopwright.search.space import Candidate, Key
from loopwright.search.strategies.random_search import draw_new
from loopwright.search.trial import Trial

if TYPE_CHECKING:
    import optuna

PROPOSALS_A_PICK: Final = 4


class OptunaSearch:
    """Optuna proposes several candidates for each one that is wanted, and the model picks among them."""

    def __init__(self, scorer: Scorer, seed: int) -> None:
        import optuna

        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed % 2**32, multivariate=False))
        optuna.logging.set_verbosity(verbosity)
        self._scorer, self._generator = scorer, random.Random(seed)
        self._proposed: set[Key] = set()
        self._waiting: dict[Key, optuna.Trial] = {}

    def ask(self, count: int) -> Sequence[Candidate]:
        from optuna.trial import TrialState

        scorer = self._scorer
        asked = [self.study.ask() for _ in range(count * PROPOSALS_A_PICK)]
        proposals = ((self._suggest(trial), trial) for trial in asked)
        new = {c.key: (c, trial) for c, trial in proposals if c and c.key not in self._proposed}
        chosen = [point.key for point in scorer.ranked([scorer.point(c) for c, _ in new.values()])[:count]]
        self._waiting = {key: new[key][1] for key in chosen}
        self._proposed.update(chosen)
        for trial in asked:
            if trial not in self._waiting.values():
                self.study.tell(trial, state=TrialState.FAIL)  # the sampler ignores these: they were never timed
        extra = draw_new(scorer.space, self._generator, count - len(chosen), self._proposed)
        return [*(new[key][0] for key in chosen), *extra]

    def tell(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            if trial.key in self._waiting:
                self.study.tell(self._waiting.pop(trial.key), math.log(trial.time_us) if trial.time_us else math.inf)

    def _suggest(self, trial: optuna.Trial) -> Candidate | None:
        def answer(name: str, choices: Sequence[Choice], default: Choice) -> Choice:
            numbers = [choice for choice in choices if type(choice) is int and choice > 0]
            if len(numbers) < len(choices):
                # Optuna refuses a categorical whose choices change, so each set of them has a name of its own.
                return choices[trial.suggest_categorical(f"{name} of {list(choices)}", range(len(choices)))]
            number = trial.suggest_float(name, min(numbers) / math.sqrt(2), max(numbers) * math.sqrt(2), log=True)
            return nearest(numbers, round(number)) or default

        return self._scorer.space.walk(answer)
