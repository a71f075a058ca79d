"""Run Kernel Tuner's own strategies in its simulation mode. `other_tuners.py` calls this, in any Python that has it.

    python kernel_tuner_runs.py CACHE STRATEGY BUDGET SEEDS

It prints the best time of each seed, in milliseconds.
"""

import contextlib
import json
import random
import sys

import kernel_tuner
import numpy as np


def best_ms(cache: str, strategy: str, budget: int, seed: int) -> float:
    random.seed(seed)
    np.random.seed(seed)  # its `seed` argument does not reach every strategy
    options = {"strategy": strategy, "strategy_options": {"max_fevals": budget}, "lang": "CUDA", "quiet": True}
    return float(kernel_tuner.tune_cache(cache, **options)[1]["best_config"]["time"])


if __name__ == "__main__":
    cache, strategy, budget, seeds = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):
        times = [best_ms(cache, strategy, int(budget), seed) for seed in range(int(seeds))]
    print(json.dumps(times))
