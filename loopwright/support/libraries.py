"""Telling the user's code from a library's."""

from __future__ import annotations

import sys
import sysconfig
from typing import Final

LIBRARIES: Final = frozenset({"cupy", "cupyx", "loopwright", "ml_dtypes", "numpy", "pandas", "scipy", "torch"})
"""With the standard library, the packages whose code is taken not to change while a program runs."""

_PROGRAMS: Final = "loopwright.datasets.workloads.applications."
"""These modules of ours are programs like a user's, and are traced in the same way."""
_STANDARD_LIBRARY: Final = sysconfig.get_path("stdlib")


def is_library(module: object) -> bool:
    """Whether the module of this name is in `LIBRARIES` or the standard library, and not a user's of the same name."""
    package = module.partition(".")[0] if isinstance(module, str) else ""
    if package not in sys.stdlib_module_names:
        return package in LIBRARIES and not str(module).startswith(_PROGRAMS)
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith(_STANDARD_LIBRARY)
