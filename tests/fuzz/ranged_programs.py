"""Random programs with run-time sizes: those of the other families, with one or two of their extents made ranges."""

import itertools
import random

from fuzz.chained_programs import random_chain
from fuzz.contracted_programs import random_contraction
from fuzz.drawing import random_program
from fuzz.programs import ranged_pipeline_of
from loopwright.support.errors import ArgumentError, TraceError

SOURCES = [random_program] * 6 + [random_chain, random_contraction]
SIZES_TRIED = 4


def random_ranged_program(seed):
    """Programs that do not hold over the range that was drawn are refused by `trace`, and drawn again."""
    generator = random.Random(seed)
    attempts = itertools.count()
    while True:
        program = generator.choice(SOURCES)(seed * 100 + next(attempts))
        extents = sorted({extent for line in program.inputs if not line.strides for extent in line.shape if extent > 4})
        strided = {extent for line in program.inputs if line.strides for extent in line.shape}
        free = [extent for extent in extents if extent not in strided]
        chosen = generator.sample(free, min(len(free), generator.choice([1, 1, 2])))
        ranged = program._replace(ranges=tuple(_range(*pair, generator) for pair in zip("NM", chosen, strict=False)))
        try:
            if chosen and ranged_pipeline_of(ranged):
                return ranged
        except (ArgumentError, TraceError):
            continue


def _range(name, extent, generator):
    multiple = generator.choice([1, 1, *(unit for unit in (4, 8) if not extent % unit and extent > unit)])
    least = generator.choice([1, 2, 3, extent // 2, extent - multiple])
    return name, max(least, 1) + -max(least, 1) % multiple, extent, multiple


def sizes_to_try(program, seed):
    """Return both ends of the ranges, and values beside powers of two."""
    generator = random.Random(seed)

    def beside_a_tile(least, most, multiple):
        tile = generator.choice([4, 8, 16, 32, 64, 128])
        value = generator.randint(least, most) // tile * tile + generator.choice([-1, 0, 1]) * multiple
        return min(most, max(least, value - value % multiple))

    found = [{name: ends[side] for name, *ends in program.ranges} for side in (1, 0)]
    found += [{name: beside_a_tile(*rest) for name, *rest in program.ranges} for _ in range(SIZES_TRIED - 2)]
    return list({tuple(sizes.values()): sizes for sizes in found}.values())
