import json
import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright.ir.pipeline.serialization import _digest

WEIGHTS = np.array([np.nan, -np.inf, 0.1], np.float32)
PIPELINE = lw.trace(lambda x, at: (x[at] * WEIGHTS).argmax(axis=0), lw.spec((50, 3)), lw.spec(900, "int32"))
SCHEDULE = lw.Space(PIPELINE, "a100").sample(1)
TEXT = SCHEDULE.to_json()


def edited(**changes):
    return json.dumps({**json.loads(TEXT), **changes})


def with_first_stage(**changes):
    """The schedule with a changed stage and a digest to match, as another program might write it."""
    pipeline = json.loads(TEXT)["pipeline"]
    pipeline["stages"][0] |= changes
    return edited(pipeline={**pipeline, "digest": _digest(pipeline)})


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        json.dumps(json.loads(TEXT), sort_keys=True, indent=3),
    ],
    ids=["text", "bytes", "byte-order mark", "utf-16", "crlf", "other key order"],
)
def test_a_saved_schedule_gives_the_same_kernel(text):
    loaded = lw.Schedule.from_json(text)
    assert loaded == SCHEDULE
    assert lw.build(loaded).source == lw.build(SCHEDULE).source


def test_a_schedule_can_go_to_another_process():
    assert pickle.loads(pickle.dumps(SCHEDULE)) == SCHEDULE


DAMAGE = {
    "is empty": " ",
    "cut short": TEXT[:-40],
    "not a schedule": "[1]",
    "newer Loopwright": edited(version=99),
    "'steps' is missing": edited(steps=None),
    "target's 'capability'": edited(target={"name": "h100"}),
    "step 1: unknown step 'splt': did you mean 'split'": edited(steps=[{"step": "splt"}]),
    "unknown key 'lop'": edited(steps=[{"step": "unroll", "stage": "argmax", "lop": "i"}]),
    "unroll takes stage, loop": edited(steps=[{"step": "unroll", "stage": "argmax"}]),
    "unknown loop 'z'": edited(steps=[{"step": "unroll", "stage": "argmax", "loop": "z"}]),
    "target's 'sms' must be a whole number >= 1, not 0": edited(target={**json.loads(TEXT)["target"], "sms": 0}),
    "'loops' must be a list, not 'i'": edited(steps=[{"step": "reorder", "stage": "argmax", "loops": "i"}]),
    r"its 'stages\[0\].axes\[0\]\[1\]' must be a whole number.*, not 3.5": with_first_stage(axes=[["i", 3.5]]),
    "the formula 'n' cannot have": with_first_stage(axes=[["i", "n"]]),
    "lacks its identity": with_first_stage(identity=[]),
    "does not match its digest": TEXT.replace("[50, 3]", "[51, 3]"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_schedule_names_the_cause(cause):
    with pytest.raises(lw.Error, match=cause):
        lw.Schedule.from_json(DAMAGE[cause])
