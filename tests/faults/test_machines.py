"""Machines that lack something, and ways of running Python."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver

import loopwright as lw
from loopwright.measure.runtime import device
from loopwright.measure.runtime.cupy_cache import give_cupy_a_cache
from support.records import SCHEDULE

PREDICTED = ["--strategy", "random", "--model", "analytic", "--budget", "1"]


def no_library(flags):
    raise RuntimeError("libcuda.so.1 cannot be loaded")


@pytest.mark.parametrize(
    ("initialise", "cause"),
    [(no_library, "no NVIDIA driver was found"), (lambda flags: (driver.CUresult.CUDA_SUCCESS,), "supports CUDA 12.4")],
)
def test_a_missing_or_old_driver_is_named_and_the_rest_works(run, small, monkeypatch, caplog, initialise, cause):
    monkeypatch.setattr(driver, "cuInit", initialise)
    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (driver.CUresult.CUDA_SUCCESS, 12040))
    monkeypatch.setattr(device, "_probe", device._probe.__wrapped__)
    code, out, _ = run("tune", *small, *PREDICTED, "--out", "out")
    assert (code, "µs predicted" in out, cause in caplog.text) == (0, True, True)
    for command in (["collect", *small], ["profile", "out"]):
        code, _, err = run(*command)
        assert (code, cause in err, "install NVIDIA driver 580" in err) == (2, True, True)
    assert run("export", "out", "--to", "cuda", "--out", "exported")[0] == 0


def test_only_the_emulator_needs_a_cpp_compiler(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    kernel = lw.build(SCHEDULE)
    assert kernel.cubin
    with pytest.raises(lw.Error, match=r"install g\+\+ or clang\+\+"):
        kernel.emulate(np.ones((64, 2048), "float32"))


def test_a_lambda_is_tuned_as_in_a_notebook_with_a_home_that_cannot_be_written(start):
    """The code has no file, an event loop is running, and the streams have no descriptors."""
    Path("home").touch()
    homeless = dict.fromkeys(("LOOPWRIGHT_HOME", "XDG_CACHE_HOME", "CUPY_CACHE_DIR"))
    cell = """
import asyncio, contextlib, io
import loopwright as lw

async def cell():
    rule = lambda schedule, stage, choose: None
    return lw.tune(lw.trace(lambda x: x * 2, lw.spec(65536)), strategy="beam", model="analytic", budget=0, rules=[rule])

with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    result = asyncio.run(cell())
print(result.kernel.cubin[1:4].decode())
"""
    notebook = start("-", HOME=os.path.abspath("home"), LOKY_MAX_CPU_COUNT="2", **homeless)
    assert notebook.communicate(cell, timeout=120) == ("ELF\n", "")


@pytest.fixture
def unwritable_home(run, monkeypatch):
    Path("home").touch()
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    for name in ("LOOPWRIGHT_HOME", "XDG_CACHE_HOME", "CUPY_CACHE_DIR"):
        monkeypatch.setenv(name, "")  # so that it is put back
        monkeypatch.delenv(name)


def test_with_no_home_a_search_says_where_else_to_store(run, small, card, unwritable_home):
    code, _, err = run("tune", *small, *PREDICTED)
    assert (code, "--store" in err, "LOOPWRIGHT_HOME" in err) == (2, True, True)
    assert json.loads(run("tune", *small, *PREDICTED, "--store", "records.sqlite", "--json")[1])["measured"]


def test_with_no_home_cupy_gets_another_cache(unwritable_home, monkeypatch):
    give_cupy_a_cache()
    assert Path(os.environ.pop("CUPY_CACHE_DIR")).is_dir()
    monkeypatch.setenv("LOOPWRIGHT_HOME", "ours")
    give_cupy_a_cache()
    assert os.environ.pop("CUPY_CACHE_DIR") == "ours/cupy"
    monkeypatch.setenv("HOME", os.getcwd())
    give_cupy_a_cache()
    assert "CUPY_CACHE_DIR" not in os.environ


def test_a_tilde_that_the_shell_did_not_expand_means_the_home_folder(run, small, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    assert run("tune", f"~/{small[0]}", *small[1:], *PREDICTED, "--out=~/out")[0] == run("show", "~/out")[0] == 0
    assert (Path("out/run.json").exists(), Path("~").exists()) == (True, False)


def test_a_masked_array_is_refused():
    x = np.ones(4, "float32")
    masked, pipeline = np.ma.masked_less(x, 2), lw.trace(lambda x: x.sum(), x)
    jitted = lw.jit(lambda x: x.sum(), emulate=True)
    assert jitted(x) == 4
    for use in (pipeline.reference, lw.build(lw.Schedule(pipeline)).emulate, jitted):
        with pytest.raises(lw.Error, match="argument 'x' is a masked array"):
            use(masked)
    with pytest.raises(lw.Error, match="a constant is a masked array"):
        lw.trace(lambda x: x * masked, x)
