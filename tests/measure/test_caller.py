"""What a call refuses before it launches, which needs no GPU."""

from types import SimpleNamespace

import pytest

import loopwright as lw
from loopwright.measure.runtime.caller import _Borrowed, _check_layout

GOOD = _Borrowed(SimpleNamespace(data_ptr=lambda: 4096), "torch", 0, True, (8, 1))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"device": 1}, "'x' is on GPU 1, but the first is on GPU 0"),
        ({"is_contiguous": False, "strides": (0, 1)}, r"a view with strides \(0, 1\)"),
        ({"array": SimpleNamespace(data_ptr=lambda: 4100)}, "aligned to 16 bytes, but is a view that starts 4 bytes"),
    ],
)
def test_an_argument_with_a_wrong_layout_or_device_is_named(change, cause):
    _check_layout("x", GOOD, 16, 0)
    with pytest.raises(lw.Error, match=cause):
        _check_layout("x", GOOD._replace(**change), 16, 0)
