"""What a call decides before it launches, which needs no GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

import loopwright as lw
from loopwright.measure.runtime.caller import Caller, _Borrowed

GOOD = _Borrowed(np.zeros((4, 8), np.float32), "cupy", 0, 4096, has_layout=True)


def misplaced(given):
    binary = SimpleNamespace(interface=SimpleNamespace(alignments=[16], joined_workspace=([], 0)))
    return Caller(lw.trace(lambda x: x + 1, GOOD.array), binary)._misplaced([given], [lw.spec((4, 8))], 0)


def test_an_argument_on_another_gpu_is_named():
    assert misplaced(GOOD) == []
    with pytest.raises(lw.Error, match="'x' is on GPU 1, but the first is on GPU 0"):
        misplaced(GOOD._replace(device=1))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"has_layout": False, "array": np.zeros((8, 4), np.float32).T}, r"'x' of lambda has strides \(1, 4\)"),
        ({"address": 4100}, "'x' of lambda is a view that starts 4 bytes past a multiple of 16"),
    ],
)
def test_an_argument_with_another_layout_or_alignment_is_copied_with_a_warning(change, cause):
    with pytest.warns(UserWarning, match=cause):
        assert misplaced(GOOD._replace(**change)) == [0]
