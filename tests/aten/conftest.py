import pytest


@pytest.fixture(scope="session", autouse=True)
def private_inductor_cache(tmp_path_factory):
    """A graph from an earlier run's cache would not pass through the backend."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def fresh_torch():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def launched(monkeypatch):
    """The name of each region whose kernels the backend launches from now on."""
    from loopwright.backend import operator

    class Counting(dict):
        def get(self, key):
            names.append(key[0].partition(":")[0])
            return super().get(key)

    names = []
    monkeypatch.setattr(operator, "_runs", Counting())
    return names
