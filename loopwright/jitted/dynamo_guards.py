"""Making `torch.compile` compile again when something that a jitted function has read changes.

Dynamo guards each attribute of a module that compiled code reads, by reading it again before each call. Here every
attribute is computed, and says whether one trace still holds.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Final

from torch._dynamo.symbolic_convert import InstructionTranslator

from loopwright.jitted.guards import Guard
from loopwright.jitted.guards.reach import CONTENTS

_checks: Final[dict[str, Callable[[], bool]]] = {}
_names: Final = (f"trace_{number}_holds" for number in itertools.count())


def __getattr__(name: str) -> bool:
    if name not in _checks:
        raise AttributeError(name)
    return _checks[name]()


def publish(guards: Sequence[Guard], values: Sequence[Any], instance: object) -> str:
    """Return the name of a new attribute, which is true while the guards hold for these values.

    An `instance` takes the place of the first value. It is held weakly, where its class allows that.
    """
    first, rest = instance if instance is not None else values[0], values[1:]
    is_weak = instance is not None and type(instance).__weakrefoffset__
    find_first = weakref.ref(first) if is_weak else _holding(first)

    def check() -> bool:
        now = (find_first(), *rest)
        return all(guard.check(now) for guard in guards)

    name = next(_names)
    _checks[name] = check
    return name


def _holding(value: Any) -> Callable[[], Any]:
    return lambda: value


def existing_object(identity: int) -> object:
    """Return the object with this id, or None if the compiled code itself makes it, so that it is still empty."""
    variable = InstructionTranslator.current_tx().output.side_effects.id_to_variable.get(identity)
    return None if variable is None or variable.source is None else variable.value


def has_pending_writes() -> bool:
    return bool(InstructionTranslator.current_tx().output.side_effects.store_attr_mutations)


def is_changed_by_the_graph(guard: Guard) -> bool:
    """Whether the code that is being compiled may have written to one of a guard's places before this point.

    Dynamo puts such writes off until the graph has run, so a trace would see the earlier values.
    """
    output = InstructionTranslator.current_tx().output
    effects, places = output.side_effects, guard.places
    names = {place[1] for place in places if isinstance(place, tuple)}
    if any(name in names for written in effects.store_attr_mutations.values() for name in written):
        return True
    for identity, variable in effects.id_to_variable.items():
        if identity in places:
            stored = effects.store_attr_mutations.get(variable, ())
            if "cell_contents" in stored or not guard.absent.isdisjoint(stored):
                return True
            if not stored and effects.is_modified(variable):  # a list's or a dict's items
                return True
    written_in_place = any(node.meta["example_value"]._version for node in output.graph.nodes if _is_tensor_input(node))
    return written_in_place and CONTENTS in places


def _is_tensor_input(node: Any) -> bool:
    return node.op == "placeholder" and hasattr(node.meta.get("example_value"), "_version")
