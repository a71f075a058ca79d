"""What the default schedule does with the lighter work that follows a product or a reduction."""

import numpy as np

import loopwright as lw


def default(function, *inputs):
    return lw.Space(lw.trace(function, *inputs), "h100").default.schedule


def test_a_small_dear_map_gets_a_launch_of_its_own_only_beside_a_large_product():
    def normalised(x, weights, variances):
        scales = 1 / np.sqrt(variances + 1e-5)
        return (x @ weights) * scales

    def launches(rows):
        inputs = lw.spec((rows, 256), "float16"), lw.spec((256, 256), "float16"), lw.spec((256,))
        return len(default(normalised, *inputs).plan.launches)

    assert (launches(128), launches(65536)) == (1, 2)


def test_a_sum_that_loads_nothing_along_its_row_leaves_the_lanes_along_the_map_that_follows(machine):
    def gradient(probabilities, labels, scales):
        chosen = np.where(np.arange(probabilities.shape[1]) == labels[:, None], -scales[:, None], 0)
        return chosen - probabilities * chosen.sum(axis=1, keepdims=True)

    large, small = (
        default(gradient, lw.spec((rows, width)), lw.spec((rows,), "int32"), lw.spec((rows,)))
        for rows, width in [(8192, 32000), (24, 1000)]
    )
    assert "row_lane" not in str(large)
    machine.check(small)
