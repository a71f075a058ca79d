"""Steps for a pipeline: from the space, as a careless person might write them, and the space's with mistakes in."""

from contextlib import suppress
from dataclasses import fields, replace

import loopwright as lw
from loopwright.ir.algebra.selection import Selection
from loopwright.ir.pipeline.scatters import as_scatter
from support.random_steps import is_light, random_schedule, random_step

MOST_INSTRUCTIONS = 1e8
RARE_CHOICES = ("wgmma", "mma", "tiles", "blocks", "private", "sorted", "atomic")
"""The defaults keep these for larger arrays than the fuzzer's."""
CHAINED_SHARE = 0.95
"""Of the products that could share a kernel with the next. By default, small ones do not."""
BUSY_CHOICES = {
    "BK": slice(2), "split": slice(1, None), "occupancy": slice(1), "warpgroups": slice(2), "overlap": slice(1, None),
    "cluster": slice(1, None),
}  # fmt: skip
"""The choices that give a small fused kernel several steps, several parts of its sum, and several tiles to a block."""


def random_answers(random):
    """Half stay near the default, which is where a search spends its measurements."""
    daring, chained = random.choice([0.25, 1]), {}

    def answer(name, choices, default):
        stage, _, decision = name.rpartition(".")
        if decision == "chain":
            return chained.setdefault(stage, random.random() < CHAINED_SHARE)
        if chained.get(stage) and decision in BUSY_CHOICES and random.random() < 0.5:
            return random.choice(choices[BUSY_CHOICES[decision]])
        rare = [choice for choice in choices if choice in RARE_CHOICES and random.random() < 0.6]
        return rare[0] if rare else random.choice(choices) if random.random() < daring else default

    return answer


def from_the_space(space, random):
    return space.walk(random_answers(random)).schedule.steps


def by_hand(space, random):
    is_special = any(as_scatter(stage) or Selection.of(stage.reducer) for stage in space.pipeline.stages)
    if random.random() < 0.4 and not is_special:
        return random_schedule(space.pipeline, space.target, random.getrandbits(32), attempts=40).steps
    # As a Halide user would: choose the methods, and then from the last stage to the first, place each and shape it.
    schedule = lw.Schedule(space.pipeline, space.target)
    for stage in space.pipeline.stages if is_special else ():
        with suppress(lw.Error):
            schedule = _method(random, schedule, schedule.nests[stage.name])
    names = [nest.name for nest in schedule.nests][::-1]
    for name in names:
        for move in [_placing] * 3 + [any_step] * (4 + 24 // len(names)):
            with suppress(lw.Error):
                candidate = move(random, schedule, schedule.nests[name])
                schedule = candidate if is_light(candidate, MOST_INSTRUCTIONS) else schedule
    return schedule.steps


def _method(random, schedule, nest):
    """Apply one of the steps that only scatters and selections take."""
    if Selection.of(nest.stage.reducer):
        return schedule.presort(nest.name, random.choice([2, 3, 4, 8, 16]))
    if nest.stage.sink:
        return schedule.privatize(nest.name, random.choice([1, 2, 8, 32]))
    if not as_scatter(nest.stage):
        return schedule.bound(nest.name, random.choice([loop.name for loop in nest.loops] or ["none"]))
    if random.random() < 0.5:
        return schedule.scatter(nest.name)
    return schedule.sort(nest.name, random.choice([1, 3, 5, 8]), random.choice(["loop", "scan"]))


def rewriting_step(random, schedule, nest):
    """Apply one of the steps that change a stage's definition, which most stages refuse."""
    name, reader = nest.name, random.choice([*schedule.nests.readers(nest.name)] or [nest]).name
    axes = [x.name for x in random.choice([nest.stage.axes, nest.stage.reduce_axes or nest.stage.axes])]
    tensor, axis = random.choice(nest.stage.sources or ["none"]), random.choice(axes or ["i"])
    start, stop = sorted(
        random.choice([0, 1, nest.stage.depth // 2, nest.stage.depth - 1, nest.stage.depth]) for _ in "ab"
    )
    return random.choice([
        lambda: schedule.rescale(name),
        lambda: schedule.rescale(name),
        lambda: schedule.partition(name, random.choice([3, 16, 32, 48])),
        lambda: schedule.clone(name, [reader]),
        lambda: schedule.outline(name, random.randrange(12), others=[random.choice(list(schedule.nests)).name]),
        lambda: schedule.separate(name, start, stop),
        lambda: schedule.unflatten(name, axis, random.choice([2, 3, 8])),
        lambda: schedule.flatten(name, random.sample(axes, min(len(axes), 2))),
        lambda: schedule.lengthen(name, axis, random.choice([4, 8, 64])),
        lambda: schedule.join(name),
        lambda: schedule.roll(name, [source for source in nest.stage.sources if source in schedule.nests]),
        lambda: schedule.scale_blocks(name),
        lambda: schedule.hoist_checks(name),
        lambda: schedule.sum_integers(name),
        lambda: schedule.pick(name, tensor),
        lambda: schedule.narrow(name),
        lambda: schedule.uncentre(name, tensor),
    ])()  # fmt: skip


def tile_step(random, schedule, nest):
    """Apply one of the steps that decide which tiles a kernel visits, and what it does in each."""
    name, reader = nest.name, random.choice([*schedule.nests.readers(nest.name), random.choice(list(schedule.nests))])
    summed, kept = ([x.name for x in nest.loops if nest.reduces(x) == wanted] or ["none"] for wanted in (True, False))
    return random.choice([
        lambda: schedule.skip(name, random.choice(summed[:2])),
        lambda: schedule.reverse(name, random.choice(kept)),
        lambda: schedule.restrict(name),
        lambda: schedule.prefetch_fragments(name),
        lambda: schedule.overlap(name, turns=random.random() < 0.5),
        lambda: schedule.chain(name, reader.name, random.choice([loop.name for loop in reader.loops] or ["none"])),
    ])()  # fmt: skip


def any_step(random, schedule, nest):
    if random.random() < 0.15:
        return random.choice([rewriting_step, tile_step])(random, schedule, nest)
    is_special = (
        as_scatter(nest.stage) or Selection.of(nest.stage.reducer) or (nest.stage.sink and nest.stage.sink.operation)
    )
    return (_method if random.random() < (0.3 if is_special else 0.03) else random_step)(random, schedule, nest)


def _placing(random, schedule, nest):
    if nest.stage.scan_axis:
        return schedule.chunk(nest.name, random.choice([1, 2, 7, 32]))
    reader = random.choice([*schedule.nests.readers(nest.name), random.choice(list(schedule.nests))])
    if random.random() < 0.3:
        return random.choice([schedule.roll_up, schedule.merge])(nest.name, random.choice(list(schedule.nests)).name)
    loop = random.choice([None, *(loop.name for loop in reader.loops)])
    return schedule.compute_at(nest.name, reader.name, loop, random.choice([None, None, "shared", "register"]))


def mutated(space, random, attempts=6):
    """These reach tensor cores, rings and clusters, which need more steps in the right order than chance will find."""
    steps = list(from_the_space(space, random))
    for _ in range(attempts):
        changed = steps
        for _ in range(random.choice([1, 1, 2, 3])):
            changed = mutation(space, changed, random)
        schedule = replayed(space.pipeline, space.target, changed)
        if list(schedule.steps) != steps and is_worth_running(schedule):
            return schedule.steps
    return None


def is_worth_running(schedule):
    """Whether the planner takes the schedule, or crashes on it. As a case, a crash is reported and shrunk."""
    try:
        return is_light(schedule, MOST_INSTRUCTIONS)
    except lw.Error:
        return False
    except Exception:
        return True


def replayed(pipeline, target, steps):
    """With those of the steps that are not refused."""
    schedule = lw.Schedule(pipeline, target)
    for step in steps:
        try:
            schedule = schedule.then(step)
        except lw.Error:
            continue
    return schedule


def mutation(space, steps, random):
    at, move = random.randrange(len(steps) + 1), random.choice(["insert", "alter", "alter", "drop", "move"])
    before, after = steps[:at], steps[at + 1 :]
    if move == "insert" or at == len(steps):
        schedule = replayed(space.pipeline, space.target, before)
        for _ in range(10):
            try:
                return [
                    *before,
                    any_step(random, schedule, random.choice(list(schedule.nests))).steps[-1],
                    *steps[at:],
                ]
            except lw.Error:
                continue
        return steps
    if move == "alter":
        return [*before, _altered(steps[at], steps, random), *after]
    rest = [*before, *after]
    if move == "move":
        rest.insert(random.randrange(len(rest) + 1), steps[at])
    return rest


def _altered(step, steps, random):
    name = random.choice([field.name for field in fields(step)][1:] or ["stage"])
    value = getattr(step, name)
    if isinstance(value, bool):
        return replace(step, **{name: not value})
    if isinstance(value, int):
        return replace(step, **{name: random.choice([value * 2, value // 2, value + 1, value - 1, value * 3, 1])})
    if isinstance(value, tuple):
        return replace(step, **{name: tuple(random.sample(value, len(value)))})
    others = [getattr(other, name) for other in steps if isinstance(getattr(other, name, None), str)]
    return replace(step, **{name: random.choice(others)}) if others else step


SOURCES = {"by hand": by_hand, "mutated": mutated}
