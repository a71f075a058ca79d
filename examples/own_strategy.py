"""A search strategy: hill climbing in which the cost model picks among the neighbours of the fastest schedule.

loopwright compare softmax_float32_8192x3072 --strategies examples/own_strategy.py:HillClimb,beam,random
"""

import random


class HillClimb:
    def __init__(self, scorer, seed):
        self.scorer, self.generator = scorer, random.Random(seed)
        self.best, self.best_us, self.proposed = scorer.space.default, float("inf"), set()

    def ask(self, count):
        """Propose up to `count` new candidates. An empty list ends the search."""
        changes = [{d.name: choice} for d in self.best.decisions for choice in d.choices]
        points = self.scorer.complete([self.best.answers | change for change in changes])
        points += self.scorer.draw(self.generator, count)  # a way out of a local optimum
        new = [point for point in dict.fromkeys(points) if point and point.key not in self.proposed]
        keys = [point.key for point in self.scorer.ranked(new)[: min(count, 4)]]
        self.proposed.update(keys)
        return [self.scorer.space.at(key) for key in keys]

    def tell(self, trials):
        """Remember the fastest schedule. A trial that failed has no time."""
        for trial in trials:
            if trial.time_us and trial.time_us < self.best_us:
                self.best, self.best_us = trial.candidate, trial.time_us
