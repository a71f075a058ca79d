import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import loopwright as lw
from loopwright.cli.parsing import parse_input


def test_tune_row_sum_with_no_gpu_says_that_its_time_is_predicted():
    command, environment = [sys.executable, "-m", "loopwright", "tune", "row_sum"], {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    assert "µs predicted" in result.stdout.splitlines()[-1]
    assert "measured" not in result.stdout + result.stderr


def test_output_is_escaped_on_a_terminal_that_knows_only_ascii():
    command = [sys.executable, "-m", "loopwright", "tune", "row_sum", "--budget", "1", "--target", "rtx3090"]
    environment = {"PYTHONIOENCODING": "ascii", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
    assert rb"\xb5s predicted" in result.stdout


@pytest.mark.slow
def test_tuning_loads_none_of_the_libraries_that_draw_or_train(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "loopwright", "tune", "row_sum", "--budget", "0"]
    for options in (["--out", tmp_path], ["--like", tmp_path]):
        result = subprocess.run([*command, *options], capture_output=True, text=True, check=True)
        loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "loopwright.reports.documents" in loaded
        assert not loaded & {"matplotlib", "pandas", "scipy.stats", "sklearn"}


def test_a_function_in_a_users_file_is_tuned_saved_and_shown(run):
    code, out, err = run(
        "tune", "größe 1.py:squares", "--input", "300x70:bf16", "--budget", "0", "--out", "a b", "--json"
    )
    report = json.loads(out)
    assert (code, report["measured"], report["trials"] > 0, report["time_us"] > 0) == (0, False, True, True)
    assert "loading" in err
    schedule = lw.Schedule.from_json(Path("a b/schedule.json").read_bytes())
    assert Path("a b/kernel.cu").read_text() == lw.build(schedule).source
    code, out, _ = run("show", "a b/schedule.json")
    assert all(str(part) in out for part in (schedule.pipeline, *schedule.steps, schedule))


def test_list_names_what_exists_and_doctor_finds_the_compilers(run):
    listed = json.loads(run("list", "--json")[1])
    assert [row["name"] for row in listed["workloads"]] == lw.workloads.names()
    assert {"h100", "h200", "a100", "rtx3090"} <= {row["name"] for row in listed["targets"]}
    assert "optuna" in run("list", "strategies")[1]
    report = json.loads(run("doctor", "--json")[1])
    assert (report["nvrtc"]["ok"], report["emulator"]["ok"]) == (True, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tune", "rowsum"], "did you mean 'row_sum'"),
        (["tune", "row_sum", "--strategy", "bean"], "did you mean 'beam'"),
        (["tune", "row_sum", "--model", "lerned"], "did you mean 'learned'"),
        (["tune", "row_sum", "--budget", "-1"], "budget must be"),
        (["tune", "row_sum", "--pin", "sum.vector"], "DECISION=VALUE"),
        (["tune", "row_sum", "--out", "größe 1.py"], "cannot write to the folder"),
        (["tune", "missing.py:f"], "there is no file missing.py"),
        (["tune", "größe 1.py:square"], "did you mean 'squares'"),
        (["tune", "größe 1.py:squares"], "one --input for each argument"),
        (["tune", "größe 1.py:squares", "--input", "8xx8"], "cannot read --input"),
        (["tune", "größe 1.py:bad", "--input", "8"], "größe 1.py, line 4"),
        (["tune", "row_sum", "--model", "missing.npz"], "cannot read missing.npz"),
        (["tune", "row_sum", "--model", "größe 1.py:squares"], "squares gives no features for a schedule"),
        (["collect"], "the generator never ends"),
        (["collect", "--records", "5", "--kinds", "softmx"], "did you mean 'softmax'"),
        (["collect", "--records", "5", "--pin", "sum.vector=4"], "pipelines of your own"),
        (["collect", "row_sum", "--devices", "first"], "cannot read --devices"),
        (["collect", "row_sum", "--devices", "63"], "collecting needs a GPU"),
        (["collect", "row_sum", "--each", "0"], "each must be"),
        (["dataset", "missing.sqlite"], "cannot read missing.sqlite"),
        (["dataset", "größe 1.py"], "not a Loopwright dataset"),
        (["dataset", "--out", "records.txt"], "end it in .parquet, .csv or .sqlite"),
        (["dataset", "--features"], "give --out"),
        (["train", "--out", "größe 1.py"], "is not known to be from an earlier model"),
        (["train", "--out", "no/such.npz"], "in a folder that exists"),
        (["train", "--out", "m.npz", "--model", "analytic"], "cannot be saved"),
        (["show", "missing.json"], "cannot read missing.json"),
        (["show", "größe 1.py"], "größe 1.py: the schedule is not valid JSON"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(run, arguments, cause):
    code, out, err = run(*arguments)
    assert (code, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize("text", ["8192x64:f32", "8192,64:float32", "8192 X 64:FP32", "8192×64", "(8192, 64)"])
def test_every_common_spelling_of_an_input_gives_the_same_spec(text):
    assert parse_input(text) == lw.spec((8192, 64), "float32")


@pytest.mark.parametrize("text", ["8x6:uint8:-1,8", "8x6:UINT8:strides=(-1, 8)", "8, 6 : u1 : [-1, 8]"])
def test_an_input_may_have_strides(text):
    assert parse_input(text) == lw.spec((8, 6), "uint8", (-1, 8))


@pytest.mark.parametrize("text", ["8x6:f32:", "8x6:f32:1", "8x6:f32:1,8.5", "8x6:f32:1,8:2"])
def test_wrong_strides_are_named(text):
    with pytest.raises(lw.Error, match=r"cannot read the strides of --input .* one for each extent"):
        parse_input(text)
