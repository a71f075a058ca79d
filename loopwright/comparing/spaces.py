"""From the spaces that a user names to their environments, and which methods run in each."""

from __future__ import annotations

import logging
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from loopwright.api.tuning import open_resources
from loopwright.comparing.environments import Environment, LiveEnvironment, ReplayEnvironment
from loopwright.comparing.experiments import TypedWorkload
from loopwright.comparing.methods import Method, Methods
from loopwright.datasets.records.record import Choice
from loopwright.datasets.workloads import catalogue as workloads
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.search.replay import spaces as replay
from loopwright.search.replay.workers import ReplayWorkers
from loopwright.support.errors import ArgumentError, DeviceError, unknown

SpaceLike = str | os.PathLike[str] | Pipeline
Plan = dict[Environment, list[Method]]


def open_environments(
    spaces: Sequence[SpaceLike],
    stack: ExitStack,
    jobs: int | None,
    pin: Mapping[str, Choice],
    target: str | None,
    scheduler: str | None,
) -> list[Environment]:
    found = [each for space in spaces for each in _opened(space)]
    live = [each for each in found if isinstance(each, Pipeline)]
    if not live and (pin or target or scheduler):
        raise ArgumentError("pin, target and scheduler are for live spaces; a replayed one is as it was measured")
    resources = open_resources(stack, scheduler, target, math.inf) if live else None
    if live and resources is None:
        raise DeviceError(
            f"{live[0].name} would be measured live, which needs a GPU. With none, replay 'shipped' or one of: "
            + ", ".join(replay.shipped())
        )
    workers = stack.enter_context(closing(ReplayWorkers(jobs)))
    environments, names = list[Environment](), Counter[str]()
    for each in found:
        if isinstance(each, Pipeline):
            assert resources is not None
            environments.append(LiveEnvironment(each.name, each, resources, pin))
        else:
            environments.append(ReplayEnvironment(each, workers))
        names[each.name] += 1
        if names[each.name] > 1:
            environments[-1].name += f"#{names[each.name]}"
    return environments


def _opened(space: SpaceLike | TypedWorkload) -> Sequence[Pipeline | replay.Replay]:
    if isinstance(space, TypedWorkload):
        return [space.pipeline]
    if isinstance(space, Pipeline):
        return [space]
    if not isinstance(space, str | os.PathLike):
        raise ArgumentError(f"a space is a name, a file or a pipeline, not {type(space).__name__}")
    path = Path(space).expanduser()
    if space in workloads.names():
        return [workloads.get(str(space))]
    if not isinstance(space, str) or path.suffix or path.is_file():
        return replay.from_file(path)
    shipped = replay.shipped()
    if space != "shipped" and space not in shipped:
        raise ArgumentError(unknown("space", space, ["shipped", *shipped, *workloads.names()]))
    return list(shipped.values()) if space == "shipped" else [shipped[space]]


def planned(environments: Sequence[Environment], methods: Methods) -> Plan:
    """Return the methods to run in each environment.

    A method is left out of the spaces that were not measured under its rules. If that is all of them, it is refused.
    """
    asked = {environment: methods.on(has_schedules=environment.has_schedules) for environment in environments}
    possible = {
        method.label for environment in environments for method in asked[environment] if environment.has_rules(method)
    }
    plan = Plan()
    for environment in environments:
        for method in asked[environment]:
            if environment.has_rules(method) or method.label not in possible:
                environment.check(method)
                plan.setdefault(environment, []).append(method)
    return plan


def note_gaps(environments: Sequence[Environment], plan: Plan) -> None:
    """Log each method that is left out of some spaces."""
    for label in dict.fromkeys(method.label for methods in plan.values() for method in methods):
        if gaps := [
            environment.name
            for environment in environments
            if all(method.label != label for method in plan.get(environment, ()))
        ]:
            logging.getLogger("loopwright").warning(
                "note: %s is left out where its rules were not measured: %s", label, ", ".join(gaps)
            )
