from types import SimpleNamespace

import pytest

from loopwright.jitted import layouts, options, signature
from support.consumers import need_module


@pytest.fixture(scope="session")
def torch():
    need_module("torch")
    import torch

    return torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def draw(request, torch):
    torch.manual_seed(0)
    torch.compiler.reset()
    return lambda *shape, **options: torch.randn(shape, device=request.param, **options)


@pytest.fixture
def untuned_backward(monkeypatch):
    """A backward inherits `like`, so that on a GPU it too takes its space's default, with no search."""
    monkeypatch.setattr(options, "_NAMING_STAGES", ("pin",))


@pytest.fixture
def traces(monkeypatch):
    """The name of each function that `jit` traces. A call on NumPy arrays then runs the reference, and no kernel."""
    names, trace = [], signature.traced

    def reference_runner(pipeline, *_):
        (spec,) = pipeline.output_specs
        return SimpleNamespace(run=lambda arrays: (pipeline.reference(*arrays).astype(spec.dtype.numpy),))

    monkeypatch.setattr(signature, "traced", lambda f, *x, **given: names.append(f.__name__) or trace(f, *x, **given))
    monkeypatch.setattr(layouts, "Runner", reference_runner)
    return names
