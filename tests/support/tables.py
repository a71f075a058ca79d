"""Small measured spaces to replay: a made-up one in other tuners' formats, and a part of a shipped one."""

import functools
import itertools
import json
import math

import loopwright as lw

PARAMETERS = {"block": [8, 16, 32, 64, 128, 256], "tile": [1, 2, 4, 8], "unroll": [1, 2, 4], "cache": ["no", "yes"]}
CONFIGURATIONS = [
    dict(zip(PARAMETERS, values, strict=True))
    for values in itertools.product(*PARAMETERS.values())
    if values[0] * values[1] <= 1024
]
OPTIMUM_US = 500.0
ROW_SUM = "row_sum_float32_4096x12288"


def milliseconds(block, tile, unroll, cache):
    """None for a failure."""
    if block * tile == 1024:
        return None
    return (
        0.5
        + 0.1 * abs(math.log2(block / 16))
        + 0.07 * abs(math.log2(tile / 8))
        + 0.03 * (unroll - 1)
        + 0.2 * (cache == "yes")
    )


def cache_text(configurations=CONFIGURATIONS):
    """As Kernel Tuner writes it: an entry a line."""
    head = {"device_name": "toy", "kernel_name": "toy", "tune_params_keys": [*PARAMETERS], "tune_params": PARAMETERS}
    entries = [
        f'"{",".join(map(str, each.values()))}": '
        + json.dumps({**each, "time": milliseconds(**each) or "CompilationFailedConfig", "compile_time": 250.0})
        for each in configurations
    ]
    return json.dumps(head)[:-1] + ',\n"cache": {\n' + ",\n".join(entries) + "}\n}"


def t4_text():
    results = [
        {
            "configuration": each,
            "times": {"compilation": 250.0},
            "invalidity": "correct" if milliseconds(**each) else "compile",
            "correctness": 1,
            "measurements": [{"name": "time", "value": milliseconds(**each) or "failed", "unit": ""}],
        }
        for each in CONFIGURATIONS
    ]
    return json.dumps({"schema_version": "1.0.0", "metadata": {"timeunit": "miliseconds"}, "results": results})


@functools.cache
def some_row_sums():
    table = lw.dataset.load()
    return table[(table.workload == ROW_SUM) & (table.origin == "exhaustive")].iloc[::20]
