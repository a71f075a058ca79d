"""The tests of values, operations and reducers that Loopwright's own kernels pass, run on the Triton exports."""

import inspect
import runpy
from pathlib import Path

from support import triton_runs
from support.consumers import need_module

need_module("triton")
need_module("torch")

machine = triton_runs.machine

_LEFT_OUT = {
    "test_more_batches_than_a_grid_has_rows",
    "test_fast_fp8_sums_are_not",
    "test_fp8_terms_align_by_their_exponent_fields",
    "test_states_that_would_not_fit_in_shared_memory_are_exchanged_in_two_rounds",
}
"""The interpreter takes a minute over the first, and adds too exactly for the next two. The last needs clusters."""

for _file in ("test_values.py", "codegen/test_operations.py", "ir/test_reducers.py"):
    for _name, _test in runpy.run_path(str(Path(__file__).parents[1] / _file)).items():
        if _name.startswith("test_") and "machine" in inspect.signature(_test).parameters and _name not in _LEFT_OUT:
            globals()[_name] = _test
