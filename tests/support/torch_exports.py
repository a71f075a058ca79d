"""Loading the format `torch`: on a GPU, or on CPU tensors against a stand-in for the driver."""

import ctypes
import functools
from types import SimpleNamespace

import pytest

import loopwright as lw
from loopwright.exports.torch import files as torch_module
from loopwright.support.file_cache import digest
from support import stand_in
from support.consumers import imported, need_module


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def module_of(schedule, folder, name="exported"):
    (path,) = lw.export(schedule, "torch", folder, name=name)
    return imported(path)


@pytest.fixture
def load(device, tmp_path_factory, monkeypatch):
    need_module("torch")
    import torch

    def load(schedule, name="exported"):
        folder = tmp_path_factory.mktemp("module")
        module = module_of(schedule, folder, name)
        if device == "cpu":
            ctypes.CDLL(stand_in.built(f"namespace lw {{\n{module._SOURCE}}}", folder))
            module._driver, module._device_of = stand_in.library, lambda tensors: torch.device("cpu")
        return module

    if device == "cpu":
        # An operator lasts as long as the process, so the stand-in's must not be taken for the GPU's.
        monkeypatch.setattr(torch_module, "digest", functools.partial(digest, "stand-in"))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=1 << 40))
    return load
