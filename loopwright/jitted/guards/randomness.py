"""Finding out whether a trace drew random numbers, by the states of the generators that it could reach."""

from __future__ import annotations

import pickle
import random
import sys
from types import ModuleType
from typing import Any

import numpy.random

from loopwright.support.errors import TraceError


def refusal(name: str, source: str) -> TraceError:
    return TraceError(
        f"{name} draws random numbers from {source} while it is traced, so every call would get the same ones; "
        "draw them outside the function and pass them as an argument, or for fixed ones, seed a generator inside it"
    )


def state_of(value: Any) -> bytes | None:
    """Return the state of a generator, or of a module's global one. Anything else has none."""
    torch, kind = sys.modules.get("torch"), type(value)
    if value is numpy.random:
        return pickle.dumps(numpy.random.get_state(legacy=False))
    if value is random or (issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom)):
        return pickle.dumps(value.getstate())
    if issubclass(kind, numpy.random.RandomState):
        return pickle.dumps(value.get_state(legacy=False))
    if issubclass(kind, numpy.random.Generator):
        return state_of(value.bit_generator)
    if issubclass(kind, numpy.random.BitGenerator):
        return pickle.dumps((value.state, state_of(value.seed_seq)))
    if issubclass(kind, numpy.random.SeedSequence):
        return pickle.dumps(value.n_children_spawned)
    if torch is not None and value is torch:
        # A card's generator comes into being when CUDA starts, which is no draw. None can be read during a capture.
        readable = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
        used = [each for each in torch.cuda.default_generators if readable and each.get_offset()]
        return pickle.dumps([state_of(each) for each in (torch.default_generator, *used)])
    if torch is not None and issubclass(kind, torch.Generator):
        return bytes(value.get_state().numpy().tobytes())
    return None


class Generators:
    """Generators, each with the state in which it was first seen."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, bytes]] = {}

    def add(self, value: Any) -> bool:
        """Note a value if it is a generator, or a module that has a global one, and return whether it is."""
        if id(value) not in self._seen and (state := state_of(value)) is not None:
            self._seen[id(value)] = value, state
        return id(value) in self._seen

    def advanced(self) -> str | None:
        """Return the name of one whose state has changed, if there is one."""
        for value, state in self._seen.values():
            if state_of(value) != state:
                is_module = isinstance(value, ModuleType)
                return f"the global generator of {value.__name__}" if is_module else f"a {type(value).__name__}"
        return None
