from types import SimpleNamespace

import pytest

from loopwright.jitted import case, signature
from support.consumers import need_module


@pytest.fixture(scope="session")
def torch():
    need_module("torch")
    import torch

    return torch


@pytest.fixture
def traces(monkeypatch):
    """The name of each function that `jit` traces. A call on NumPy arrays then runs the reference, and no kernel."""
    names, trace = [], signature.trace

    def reference_runner(pipeline, options, arrays):
        (spec,) = pipeline.output_specs
        return SimpleNamespace(run=lambda arrays: (pipeline.reference(*arrays).astype(spec.dtype.numpy),))

    monkeypatch.setattr(signature, "trace", lambda f, *x, **given: names.append(f.__name__) or trace(f, *x, **given))
    monkeypatch.setattr(case, "Runner", reference_runner)
    return names
