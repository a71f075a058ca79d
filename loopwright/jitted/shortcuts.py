"""Recognising tensors like those of a recent call, by the one test in C++ that Dynamo's own guards use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final, Generic, TypeVar

import torch

MOST_SHORTCUTS: Final = 4
Known = TypeVar("Known")


class Shortcuts(Generic[Known]):
    """What was worked out for some recent calls.

    The test covers each tensor's class, type, device, shape, strides and `requires_grad`, and the thread's dispatch
    keys, which modes, transforms and autocast change. It takes a tenth of the time of reading those in Python.
    """

    def __init__(self) -> None:
        self._kept: tuple[tuple[Callable[..., bool], Known], ...] = ()

    def find(self, tensors: Sequence[Any]) -> Known | None:
        for check, known in self._kept:
            if check(*tensors):
                return known
        return None

    def add(self, tensors: Sequence[Any], known: Known) -> Known:
        check = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if check(*tensors):  # it never passes a tensor that is given twice
            self._kept = ((check, known), *self._kept[: MOST_SHORTCUTS - 1])
        return known
