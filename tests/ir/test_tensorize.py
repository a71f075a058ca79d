"""The steps for products compose with each other, and say why when they cannot."""

import itertools

import numpy as np
import pytest

import loopwright as lw
from loopwright.codegen.cuda.nvrtc import compile_cuda
from loopwright.measure.check.input_sets import expectations


def layer(a, b, bias):
    return np.maximum(a @ b + bias, 0)


PIPELINE = lw.trace(layer, lw.spec((136, 200), "bf16"), lw.spec((200, 40), "bf16"), lw.spec(40, "bf16"))
KNOWN = expectations(PIPELINE)
STEPS = ("tensorize", "persist", "prefetch", "rfactor", "consume_at")


def tiled(pipeline=PIPELINE, target="h100", terms=16):
    """Blocks of 64 × 16 results, which take two runs of `terms` at a time."""
    s = lw.Schedule(pipeline, target).split("matmul", "i", 64, "m").split("matmul", "j", 16, "n")
    s = s.split("matmul", "k", terms, "t").split("matmul", "k", 2, "run")
    return (
        s.reorder("matmul", ["i", "j", "k", "run", "m", "n", "t"])
        .bind("matmul", "i", "block")
        .bind("matmul", "j", "block")
    )


def crossed(steps, unit, engine, across="block"):
    s, name, tile, step = tiled(), "matmul", "j", "k"
    if "rfactor" in steps and across != "warp":
        s, step = s.split(name, "k", 3, "step").reorder(name, ["k", "i", "j"] if across == "block" else ["k"]), "step"
        s = s.rfactor(name, "k", across)
        name = "matmul_partial" if across == "block" else name
    s = s.rfactor(name, "run", "warp") if "rfactor" in steps and across == "warp" else s.unroll(name, "run")
    if "tensorize" not in steps:
        s = s.split(name, "m", 32, "lane").bind(name, "m", "warp").bind(name, "lane", "lane").unroll(name, "n")
    elif unit == "mma":
        s = s.split(name, "m", 16, "rows").bind(name, "m", "warp").tensorize(name, unit)
    else:
        s = s.tensorize(name, unit)
    if "persist" in steps:
        s, tile = s.persist(name, 4), "tile"
    for operand in "ab":
        copy = f"{operand}_shared"
        s = s.cache(name, operand, step, swizzle=32)
        if engine != "tma" or "prefetch" not in steps:
            s = s.fuse(copy, [loop.name for loop in s.nests[copy].loops], "all").split(copy, "all", 8, "vector")
            s = (
                s.split(copy, "all", 32, "lane")
                .bind(copy, "lane", "lane")
                .unroll(copy, "all")
                .vectorize(copy, "vector")
            )
        s = s.prefetch(copy, 2 if engine == "registers" else 3, engine) if "prefetch" in steps else s
    if "consume_at" in steps:
        s = s.consume_at("maximum", "matmul", tile if name == "matmul" else "j")
    return s


@pytest.mark.parametrize("steps", [*itertools.combinations(STEPS, 2), STEPS], ids="+".join)
def test_each_pair_of_steps_around_mma_gives_the_right_product(machine, steps):
    schedule = crossed(steps, "mma", "async")
    assert {step.kind for step in schedule.steps} >= set(steps)
    assert lw.Schedule.from_json(schedule.to_json()) == schedule
    machine.check(schedule, KNOWN)


@pytest.mark.parametrize("more", [*itertools.combinations(["persist", "rfactor", "consume_at"], 2), ()], ids="+".join)
def test_each_pair_of_steps_around_wgmma_gives_the_right_product(machine, more):
    machine.check(crossed(("tensorize", "prefetch", *more), "wgmma", "tma"), KNOWN)


@pytest.mark.parametrize(
    ("steps", "unit", "engine", "across"),
    [
        (STEPS, "mma", "tma", "block"),
        (STEPS, "wgmma", "tma", "warp"),
        (STEPS, "mma", "registers", "cluster"),
        (STEPS[1:], None, "tma", "warp"),
    ],
)
def test_any_engine_feeds_any_unit_under_any_split(machine, steps, unit, engine, across):
    machine.check(crossed(steps, unit, engine, across), KNOWN)


def product(dtype, depth=200, **options):
    return lw.trace(lambda a, b: a @ b, lw.spec((136, depth), dtype), lw.spec((depth, 40), dtype), **options)


def by_tma(schedule, **options):
    for operand in "ab":
        schedule = schedule.cache("matmul", operand, "k", swizzle=32, **options).prefetch(f"{operand}_shared", 2, "tma")
    return schedule


def wgmma(*arguments, **options):
    return tiled(*arguments, **options).unroll("matmul", "run").tensorize("matmul", "wgmma")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tiled().tensorize("matmul", "wmma"), "did you mean.*wgmma"),
        (lambda: tiled().tensorize("matmul", "mma"), "takes 16 rows.*not 64, 16 and 16"),
        (lambda: tiled().tensorize("maximum", "mma"), "not a float32 or int32 sum of products"),
        (lambda: wgmma(product("f32"), terms=8), 'allow={"tf32"}'),
        (lambda: tiled().reorder("matmul", ["t", "n"]).tensorize("matmul", "wgmma"), "rows, columns and terms"),
        (wgmma, "its factors in tiles"),
        (lambda: wgmma(product("bf16", 64)), "reads swizzled tiles"),
        (lambda: wgmma().cache("matmul", "a", "k", swizzle=64).cache("matmul", "b", "k", swizzle=32), "the TMA brings"),
        (lambda: by_tma(wgmma(PIPELINE, "a100")), "a100 has no wgmma|a100 lacks"),
        (lambda: by_tma(wgmma(product("bf16", 201))), "multiple of 16 bytes; pack it first"),
        (lambda: by_tma(wgmma(product("f32", allow=["tf32"]), terms=8)), "must be j and k"),
        (lambda: by_tma(wgmma().reorder("matmul", ["n_group", "t"])), "must stay innermost"),
        (lambda: by_tma(wgmma().rfactor("matmul", "t", "register")), "sums all of loop 't'"),
        (lambda: by_tma(tiled().reorder("matmul", ["t", "k"])), "each tile must start at a multiple of 16 bytes"),
        (lambda: tiled().cache("matmul", "a", "k").prefetch("a_shared", 2, "tma"), "swizzled tiles"),
        (lambda: tiled().cache("matmul", "a", "k").prefetch("a_shared", 3), "from 2 to 2 slots"),
        (lambda: tiled().cache("matmul", "a", "k").prefetch("a_shared", 3, "async"), "4 aligned bytes"),
        (lambda: tiled().cache("matmul", "a", "k", swizzle=48), "32, 64 or 128"),
        (lambda: tiled().store_tiles("matmul"), "must fill a box"),
        (lambda: tiled().persist("matmul", 4).unroll("matmul", "tile"), "must stay outermost"),
        (lambda: lw.Schedule(PIPELINE).persist("matmul", 4), "bound to blocks"),
        (lambda: tiled().snake("matmul", "m"), "unrolled output loops"),
        (lambda: tiled().prefix("matmul", 'x(); //"'), "lower-case letters and digits"),
        (lambda: lw.Schedule(PIPELINE).pack("matmul", 2), "2 operand"),
        (lambda: lw.Schedule(PIPELINE).unscale("matmul"), "no factor that stays the same"),
    ],
)
def test_an_illegal_tensorized_schedule_is_refused_with_its_cause(make, cause):
    with pytest.raises(lw.Error, match=cause):
        lw.build(make())


def test_an_occupancy_is_refused_just_where_the_assembler_would_lack_registers_for_wgmma():
    def crowded(width):
        pins = {"instruction": "wgmma", "warpgroups": 1, "repeats": 1, "BN": width, "BK": 32, "slots": 2}
        pipeline = lw.trace(lambda a, b: a @ b.T, lw.spec((128, 128), "bf16"), lw.spec((512, 128), "bf16"))
        space = lw.Space(pipeline, "h100", pin={f"matmul.{name}": value for name, value in pins.items()})
        return lw.build(space.default.schedule.occupy("matmul", 3))

    assert crowded(96).cubin
    with pytest.raises(lw.Error, match="needs 82 registers, and a thread starts with 80"):
        crowded(112)


def test_the_emulator_too_refuses_a_box_that_starts_between_vectors(monkeypatch):
    def unchecked_corner(_, found, base):
        return [each.coordinate.substitute(base) for each in found.dimensions]

    monkeypatch.setattr("loopwright.ir.plan.tma_pipelines.corner_of", unchecked_corner)
    kernel = lw.build(by_tma(tiled().reorder("matmul", ["t", "k"])))
    with pytest.raises(lw.Error, match="a box starts at column 1, off 16 bytes"):
        kernel.emulate(*(np.zeros(spec.shape, spec.dtype.numpy) for spec in PIPELINE.inputs.values()))


def test_a_reduction_of_compared_results_compiles():
    def positive_sums(a, b):
        return np.where((scores := a @ b.T) > 0, scores, 0).sum(0)

    schedule = lw.Space(lw.trace(positive_sums, *[lw.spec((512, 160), "bfloat16")] * 2), "h100").default.schedule
    assert compile_cuda(lw.build(schedule).source, schedule.target.architecture).spill_bytes == 0
