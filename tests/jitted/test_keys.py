"""The key under which a schedule is remembered follows the contents of strategies, models and rules."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.cost_model.models.named import SHIPPED
from loopwright.jitted.options import Options
from loopwright.search.strategies.optuna_search import optuna_search

EXAMPLES = Path(__file__).parents[2] / "examples"


def key(**options):
    return Options.of(options).search_key


def defined(source):
    names = {"__name__": "notebook", "np": np, "functools": functools}
    exec(source, names)
    return names["made"]


@pytest.mark.parametrize(
    "source",
    [
        "made = lambda scorer, seed: {}",
        "made = functools.partial(lambda scorer, seed, width: width, width={})",
        "made = (lambda width: lambda scorer, seed: width)({})",
        "made = lambda scorer, seed, width={}: width",
        "WIDTH = {}\nhelper = functools.cache(lambda: WIDTH)\nmade = lambda scorer, seed: helper()",
        "TABLE = np.arange(5000)\nTABLE[2500] = {}\nmade = lambda scorer, seed: TABLE",
        "class Base:\n def ask(self): return {}\nclass made(Base): pass",
        "class made:\n @property\n def width(self): return {}",
        "class Factory:\n def __call__(self): ...\nmade = Factory(); made.me = made; made.width = {}",
        "class Factory:\n def make(self): ...\nfactory = Factory(); factory.width = {}; made = factory.make",
    ],
)
def test_a_strategys_key_follows_its_contents(source):
    first, again, other = (key(strategy=defined(source.format(width))) for width in (1, 1, 2))
    assert first == again != other


def test_samplers_and_rules_are_told_apart():
    tpe, again, random = (key(strategy=optuna_search(name)) for name in ("tpe", "tpe", "random"))
    assert tpe == again != random
    assert key(rules=[lambda *_: None]) != key(rules=[lambda schedule, *_: schedule])


def test_a_models_key_follows_its_contents(tmp_path):
    path = Path(shutil.copy(SHIPPED, tmp_path))
    options = Options.of({"model": path})
    before = options.search_key
    assert key(model=str(path)) == before
    shutil.copy(Path(__file__).parents[1] / "frozen/model/1/learned.npz", path)
    assert options.search_key == key(model=path) != before
    assert key(model=lw.FeatureModel(lambda _: [1])) != key(model=lw.FeatureModel(lambda _: [2]))


@pytest.mark.parametrize(
    "edited", ["mine.py", "key_parts/__init__.py", "key_parts/deep.py", "key_late.py", "width.txt"]
)
def test_an_edit_to_a_plug_in_or_to_what_it_loads_gives_another_key(tmp_path, monkeypatch, edited):
    files = {
        "mine.py": "import key_parts\nWIDTH = open('width.txt').read()\ndef made(*_):\n import key_late\n WIDTH\n",
        "key_parts/__init__.py": "from . import deep\n",
        "key_parts/deep.py": "",
        "key_late.py": "",
        "width.txt": "",
        "unrelated.py": "",
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("key_parts").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    before = key(strategy="mine.py:made")
    Path("unrelated.py").write_text("edited = True")
    assert key(strategy="mine.py:made") == before
    Path(edited).write_text(files[edited] + "edited = True")
    assert key(strategy="mine.py:made") != before


def test_a_key_is_the_same_in_every_process():
    script = f"""
import dataclasses, enum, functools, logging, threading, optuna
from loopwright import plugins
from loopwright.jitted.options import Options
from loopwright.search.strategies.optuna_search import optuna_search
Mode, lock, log = enum.Enum("Mode", "a b"), threading.Lock(), logging.getLogger("mine")
@dataclasses.dataclass
class Mine:
    names: frozenset = frozenset("abcdef")
    def ask(self, count): return count in {{"x", "y", "z"}}, Mode.a, lock, log
for strategy in (
    functools.partial(Mine, object()), optuna_search(lambda seed: optuna.samplers.TPESampler(seed=seed)),
    {f"{EXAMPLES}/own_strategy.py:HillClimb"!r},
):
    print(Options.of(dict(strategy=strategy, model=plugins.model("learned"))).key)
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
    assert len(set(first.splitlines())) == 3
