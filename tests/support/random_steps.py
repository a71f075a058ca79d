"""Random step sequences, such as a careless person might write by hand."""

import random

import loopwright as lw
from loopwright.cost_model.features.counting import count

MAX_INSTRUCTIONS = 2e7
"""A stage placed deep in another's loops is computed again and again, which is legal but slow to emulate."""


def random_schedule(pipeline, target, seed, attempts=60):
    """Keep each step that is accepted and leaves a schedule that can be built. Later stages tend to come first."""
    rng, schedule = random.Random(seed), lw.Schedule(pipeline, target)
    if rng.random() < 0.25:
        schedule = lw.Space(pipeline, target).sample(seed)
    for attempt in range(attempts):
        nests = list(schedule.nests)[::-1]
        nest = nests[min(len(nests) - 1, int(rng.random() * (1 + len(nests) * attempt / attempts)))]
        schedule = attempted(random_step, rng, schedule, rng.choice([nest, rng.choice(nests)])) or schedule
    return schedule


def drawn_and_disturbed(draw, seed, attempts):
    """The first schedule from `draw` that can be built, and then as many random steps as one of `attempts` says."""
    rng, schedule = random.Random(seed), None
    while schedule is None:
        schedule = attempted(draw, rng)
    for _ in range(rng.choice(attempts)):
        schedule = attempted(random_step, rng, schedule, rng.choice(list(schedule.nests))) or schedule
    return schedule


def attempted(move, *arguments, most_instructions=MAX_INSTRUCTIONS):
    """The schedule that `move` makes, or None if it is refused or too heavy."""
    try:
        schedule = move(*arguments)
        return schedule if is_light(schedule, most_instructions) else None
    except lw.Error:
        return None


def is_light(schedule, most_instructions=MAX_INSTRUCTIONS):
    counts = [count(launch, schedule.target) for launch in schedule.plan.launches]
    work = sum(c.blocks * c.threads * (c.arithmetic + c.overhead + 50 * (c.shuffles + c.barriers)) for c in counts)
    return work <= most_instructions


def random_step(rng, schedule, nest):
    name, loops = nest.name, [loop.name for loop in nest.loops]
    loop, other = rng.choice(loops or ["none"]), rng.choice(list(schedule.nests))
    there = rng.choice([None, *(loop.name for loop in other.loops)])
    first = rng.randrange(len(loops) or 1)
    tensor, memory = (
        rng.choice(nest.stage.sources or ["none"]),
        rng.choice(["shared", "register", "register", "parked"]),
    )
    return rng.choice([
        lambda: schedule.split(name, loop, rng.choice([2, 3, 4, 4, 8, 32])),
        lambda: schedule.split(name, loop, rng.choice([2, 4, 5, 16])),
        lambda: schedule.fuse(name, loops[first : first + 2]),
        lambda: schedule.reorder(name, rng.sample(loops, min(len(loops), 3))),
        lambda: schedule.bind(name, loop, rng.choice(["block", "cluster", "warp", "lane", "lane"])),
        lambda: schedule.rfactor(name, loop, rng.choice(["block", "cluster", "warp", "lane", "lane", "register"])),
        lambda: schedule.unroll(name, rng.choice([x.name for x in nest.loops if x.extent <= 4] or ["none"])),
        lambda: schedule.vectorize(name, loops[-1] if loops and nest.loops[-1].extent <= 8 else "none"),
        lambda: schedule.inline(name),
        lambda: schedule.compute_at(name, other.name, there, rng.choice([None, memory])),
        lambda: schedule.consume_at(name, other.name, there),
        lambda: schedule.cache(name, tensor, loop, memory, pad=rng.choice([0, 1, 4]) * (memory == "shared")),
        lambda: schedule.prefetch(name),
        lambda: schedule.prefetch(name, rng.choice([2, 3]), rng.choice(["async", "tma"])),
        lambda: schedule.cache(name, tensor, loop, swizzle=rng.choice([32, 128])),
        lambda: schedule.persist(name, rng.choice([2, 3])),
        lambda: schedule.pack(name, rng.randrange(2), multiple=rng.choice([1, 4])),
        lambda: rng.choice([schedule.unscale, schedule.store_tiles])(name),
        lambda: schedule.snake(name, loop),
        lambda: schedule.peel(name, loop, rng.choice([tensor, name]), rng.choice([2, 4, 8])),
        lambda: schedule.merge(name, other.name),
        lambda: schedule.roll_up(name, other.name),
        lambda: schedule.cache_output(name),
        lambda: schedule.reuse(name, other.name),
        lambda: schedule.stream(name, rng.choice([tensor, name])),
        lambda: rng.choice([
            lambda: schedule.chunk(name, rng.choice([2, 5, 32])),
            lambda: schedule.outline(name, rng.randrange(6)),
            lambda: schedule.rfactor(name, loop, "serial"),
            lambda: schedule.occupy(name, rng.choice([1, 2, 8])),
            lambda: schedule.wrap(name, loop, rng.choice([2, 4, 32])),
            lambda: schedule.cache_input(name, tensor, others=[other.name][: rng.randrange(2)]),
        ])(),
    ])()  # fmt: skip
