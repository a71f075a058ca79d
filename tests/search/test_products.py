"""Each path of the rules for products does what it says, and is right."""

import random

import numpy as np
import pytest

import loopwright as lw
from loopwright.cost_model.features.description import FEATURE_NAMES, features
from loopwright.datasets.workloads.catalogue import CATALOGUE
from loopwright.ir.plan.nodes import Memory
from loopwright.measure.check.input_sets import expectations
from support.product_cases import PRODUCTS, linear, matmul


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_path_shows_in_the_plan_and_gives_the_right_result(machine, name):
    space = PRODUCTS[name].space()
    default, known = space.default.schedule, expectations(space.pipeline)
    assert PRODUCTS[name].shows in str(default)
    for schedule in (default, *map(space.sample, range(machine.samples - 1))):
        machine.check(schedule, known)


def traced(function, dtype, *shapes):
    return lw.trace(function, *(lw.spec(shape, dtype) for shape in shapes))


def is_on_tensor_cores(launch):
    return any(assign.is_matrix for assign in launch.statements)


def test_a_flipped_operand_is_copied_asynchronously_in_whole_vectors(machine):
    flipped = np.zeros((136, 72), np.float16)[::-1]
    pipeline = lw.trace(lambda a, b: a @ b, lw.spec((64, 136), "float16"), flipped)
    machine.check(
        lw.Space(pipeline, "h100", pin={"matmul.instruction": "mma", "matmul.engine": "async"}).default.schedule
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "a100"])
@pytest.mark.parametrize("name", [n for n, w in CATALOGUE.items() if w.group in ("tensor", "epilogue", "chain")])
def test_by_default_each_narrow_product_is_on_the_tensor_cores(name, target):
    pipeline = lw.workloads.get(name)
    schedule = lw.Space(pipeline, target).default.schedule
    launches = [launch for launch in schedule.plan.launches if is_on_tensor_cores(launch)]
    assert len(launches) == (0 if (name, target) == ("fp8_8192", "a100") else 1)
    assert lw.build(schedule).cubin  # which a serialised `wgmma` would fail
    if CATALOGUE[name].group == "epilogue" or name == "nearest_centroid":
        assert all(b.size < 10_000 for b in launches[0].buffers if b.memory is Memory.WORKSPACE)


@pytest.mark.parametrize("warpgroups", [1, 2])
def test_results_that_are_stored_singly_do_not_serialise_wgmma(warpgroups):
    pin = {"matmul.swap": True, "matmul.warpgroups": warpgroups, "matmul.BN": 8, "matmul.split": 1}
    assert lw.build(lw.Space(lw.workloads.get("bf16_decode"), "h100", pin=pin).default.schedule).cubin


def test_float32_is_never_rounded_to_tf32_unless_allowed():
    space = lw.Space(lw.workloads.get("sgemm_1024"), "h100")
    assert not any(is_on_tensor_cores(launch) for seed in range(20) for launch in space.sample(seed).plan.launches)


@pytest.mark.parametrize("name", ["sgemm_1024", "bf16_4096"])
def test_the_prefix_is_a_decision_that_the_model_sees_and_a_pin_turns_off(name):
    spaces = [lw.Space(lw.workloads.get(name), "h100", pin={"matmul.prefix": x}) for x in ("none", "cutlass")]
    assert not any("cutlass" in lw.build(spaces[0].sample(seed)).source for seed in range(4))
    assert "\ncutlass_kernel_matmul" in lw.build(spaces[1].default.schedule).source
    assert (features(spaces[0].default.schedule) != features(spaces[1].default.schedule)).sum() == 1


@pytest.mark.parametrize(
    ("decision", "values", "feature"),
    [
        ("slots", (2, 4), "ring_slots"),
        ("group", (1, 8), "wave_bytes"),
        ("cluster", ("none", "rows"), "multicast_bytes"),
        ("persist", (False, True), "tiles_a_block"),
        ("store", ("direct", "tiles"), "tma_stores"),
        ("instruction", ("mma", "wgmma"), "is_asynchronous"),
    ],
)
def test_a_decision_changes_the_feature_that_describes_it(decision, values, feature):
    space, column = lw.Space(lw.workloads.get("bf16_8192"), "h100"), FEATURE_NAMES.index(feature)
    first, second = (features(space.complete({f"matmul.{decision}": value}).schedule)[0, column] for value in values)
    assert first != second


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "a100", "rtx3090"])
def test_the_space_offers_only_products_that_can_launch(target):
    generator = random.Random(0)
    functions = [matmul, linear, lambda a, b: (a.T @ b).argmax(axis=0), lambda a, b: (abs(a) @ b).sum()]
    for seed in range(60):
        m, n, k = (generator.choice([5, 24, 129, 1000, 4096, 20_000]) for _ in range(3))
        number, dtype = generator.randrange(4), generator.choice(["f32", "f16", "bf16", "e4m3", "f64"])
        shapes = (k, m) if number == 2 else (m, k), (n, k) if number == 1 else (k, n)
        space = lw.Space(traced(functions[number], dtype, *shapes), target)
        for schedule in (space.default.schedule, space.sample(seed), space.sample(-seed - 1)):
            assert all(launch.shared_bytes <= space.target.block_shared_bytes for launch in schedule.plan.launches)


@pytest.mark.parametrize(
    ("dtype", "factor", "is_offered"),
    [("f16", lambda a: a, True), ("f16", lambda a: a - 3, False), ("bf16", lambda a: a, False)],
)
def test_scales_leave_a_sum_only_if_its_factors_stay_exact_and_in_range(dtype, factor, is_offered):
    specs = lw.spec((64, 64), dtype), lw.spec((64, 1)), lw.spec((64, 64), dtype)
    space = lw.Space(lw.trace(lambda a, scale, b: (factor(a) * scale) @ b, *specs))
    assert ("matmul.unscale" in space.complete({"multiply.inline": True}).answers) == is_offered


def test_a_product_one_term_at_a_time_streams_no_operand():
    space = lw.Space(traced(matmul, "f64", (300, 64), (64, 300)), pin={"matmul.BK": 1})
    assert space.complete({**space.default.answers, "matmul.streamed": "rows"}).answers["matmul.streamed"] == "none"


def test_by_default_a_deep_product_is_split_and_keeps_large_tiles():
    answers = lw.Space(traced(matmul, "bf16", (256, 65536), (65536, 256)), "h100").default.answers
    assert answers["matmul.split"] > 8
    assert answers["matmul.BN"] >= 128


def test_a_prime_number_of_row_tiles_is_still_grouped(machine):
    space = lw.Space(traced(matmul, "f32", (37 * 16 - 3, 5), (5, 2000)), pin={"matmul.BM": 16, "matmul.BN": 32})
    assert space.default.answers["matmul.group"] == 2
    machine.check(space.default.schedule)


@pytest.mark.parametrize("instruction", ["wgmma", "mma"])
@pytest.mark.parametrize(("depth", "fewest"), [(65536, 1), (917504, 14)])
def test_a_very_deep_sum_on_the_tensor_cores_is_always_split(instruction, depth, fewest):
    pipeline = lw.trace(lambda a, b: a @ b.T, lw.spec((36, depth), "bf16"), lw.spec((72, depth), "bf16"))
    space = lw.Space(pipeline, "h100", pin={"matmul.instruction": instruction})
    assert space.complete({"matmul.split": 1}).answers["matmul.split"] == fewest
    assert lw.build(space.complete({"matmul.split": 1}).schedule).source.count("__global__") == 1 + (fewest > 1)


def test_by_default_the_rows_of_an_all_pairs_sum_share_each_load():
    answers = lw.Space(lw.workloads.get("gaussian_kernel_sum"), "h200").default.answers
    assert (answers["sum_2.rows"], answers["sum_2.unroll"]) == (8, 4)
