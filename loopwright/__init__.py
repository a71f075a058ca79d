"""Loopwright: from a NumPy function to a tuned, checked CUDA kernel.

    pipeline = lw.trace(lambda x: x.sum(axis=1), lw.spec((8192, 8192), "float32"))
    kernel = lw.tune(pipeline).kernel

`__init__.pyi` lists the public names, and `docs/reference.md` their members; every other module is internal. Each name
is imported on first use, so that the command line starts quickly.
"""

import lazy_loader

from loopwright.support.version import VERSION

__version__ = VERSION
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["__version__"]


def __dir__() -> list[str]:
    return __all__
