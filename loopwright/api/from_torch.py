"""`from_torch`: a PyTorch function or module as a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.support.errors import ArgumentError


def from_torch(function: Callable[..., Any], *examples: Any, allow: Iterable[str] = ()) -> Pipeline:
    """Turn a PyTorch function or module into a pipeline, with PyTorch's types and values.

    The pipeline's inputs are the arguments, then a module's parameters, then its buffers. `examples` give the
    arguments' shapes, types and strides: they are tensors, meta tensors or `spec`s, and their values are never read.
    `allow` names the looser arithmetic that kernels may use.
    """
    if find_spec("torch") is None:
        raise ArgumentError("from_torch needs PyTorch: pip install 'loopwright[torch]'")
    from loopwright.aten import exporting

    return exporting.from_torch(function, examples, allow)
