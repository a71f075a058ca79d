import os
import subprocess
import sys
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

from loopwright.datasets.records.store import Store
from loopwright.measure.workers.resources import Resources
from support.benches import InProcess, ToyBench, ToyGpu


@pytest.fixture
def card(monkeypatch, run):
    """Every command measures on this stand-in, in this process. A test may change its `bench`."""
    gpu = ToyGpu(ToyBench)
    resources = Resources(InProcess(), [gpu])
    monkeypatch.setattr("loopwright.api.tuning.open_resources", lambda *_: resources)
    monkeypatch.setattr("loopwright.comparing.spaces.open_resources", lambda *_: resources)
    monkeypatch.setattr("loopwright.api.collecting._open_resources", lambda *_: nullcontext(resources))
    monkeypatch.setattr(
        "loopwright.search.collection.anchors.Anchors.time_now", lambda _: None
    )  # they are slow to compile
    return gpu


@pytest.fixture
def small(run):
    """A workload that is quick to plan and compile, as the command line names it."""
    Path("small.py").write_text("double = lambda x: x * 2")
    return ["small.py:double", "--input", "65536"]


@pytest.fixture
def stored():
    def stored(path="records.sqlite"):
        with closing(Store(path)) as store:
            return [record for record in store.records() if not record.repeat]

    return stored


@pytest.fixture
def start(run, tmp_path):
    """Start Python in a session of its own, with one compiler and an empty temporary folder, `tmp`."""
    (tmp_path / "tmp").mkdir()
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    own = {"PYTHONPATH": path, "TMPDIR": str(tmp_path / "tmp"), "LOKY_MAX_CPU_COUNT": "1"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    started = []

    def start(*arguments, **changes):
        environment = {key: value for key, value in (os.environ | own | changes).items() if value is not None}
        started.append(
            subprocess.Popen([sys.executable, *arguments], env=environment, start_new_session=True, text=True, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
