"""The search puts a product that feeds a product in one kernel, and the array between them is never stored."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from loopwright.codegen.cuda.nvrtc import compile_cuda
from loopwright.cost_model.features.description import features
from loopwright.datasets.workloads.attention import causal_attention
from loopwright.datasets.workloads.layers import attention, softmax
from loopwright.ir.hardware.target import TARGETS
from loopwright.ir.pipeline.products import product_axes
from loopwright.ir.schedule.parts import cut
from loopwright.search.rules.chain_finding import links_of
from support.chain_cases import chain_cases, chained, with_bias
from support.running import normal, workspace_bytes

SMALL, LARGE = chain_cases(2, 72, 24), chain_cases(8, 4096, 128)
TWO_SMS = replace(TARGETS["h100"], sms=2)
"""On it, even a few tiles are enough for persistent blocks."""


def input_bytes(pipeline):
    return sum(spec.bytes for spec in pipeline.inputs.values())


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize(("target", "unit"), [("h100", "wgmma"), ("a100", "mma")])
def test_by_default_both_products_share_a_kernel(name, target, unit):
    schedule = lw.Space(LARGE[name], target).default.schedule
    launches = schedule.plan.launches
    unit = "mma" if name == "decode_attention" else unit  # whose few rows fit in one instruction
    multiplying = [{x.stage for x in launch.statements if x.note == f"multiply by {unit}"} for launch in launches]
    assert [len(stages) >= 2 for stages in multiplying if stages] == [True]
    assert workspace_bytes(schedule) < input_bytes(LARGE[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_a_chained_kernel_passes_the_check(machine, name):
    machine.check(chained(SMALL[name], BK=32))


@pytest.mark.parametrize(
    ("name", "target", "pins"),
    [
        ("causal_attention", "h100", {"instruction": "mma", "BK": 32}),
        ("gated_mlp", "h100", {"instruction": "mma", "BK": 16, "repeats": 2}),
        ("decode_attention", "h100", {"BK": 16, "split": 2}),
        ("with_log_sum_exp", "h100", {"instruction": "mma", "BK": 16, "split": 2}),
        ("linear_attention", "h100", {"BK": 16, "split": 2}),
        ("attention", "h100", {"BK": 80, "warpgroups": 1, "repeats": 2}),
        ("attention", TWO_SMS, {"BK": 32, "warpgroups": 1, "repeats": 1, "occupancy": 1, "persist": True}),
        ("with_bias", TWO_SMS, {"BK": 32, "warpgroups": 1, "repeats": 1, "occupancy": 1, "cluster": "rows"}),
        ("attention", TWO_SMS, {"overlap": "product", "BK": 32, "warpgroups": 1, "repeats": 1, "occupancy": 1}),
        ("causal_attention", TWO_SMS, {"overlap": "turns", "BK": 16, "warpgroups": 2, "repeats": 1}),
        ("gated_mlp", "h100", {"overlap": "turns", "BK": 32, "warpgroups": 3, "skip": False}),
    ],
)
def test_other_forms_of_the_kernel_pass_the_check(machine, name, target, pins):
    machine.check(chained(SMALL[name], target, **pins))


@pytest.mark.slow
@pytest.mark.parametrize(("l2_bytes", "abreast"), [(1, 1), (64 << 10, 2), (128 << 10, 4), (1 << 20, 12)])
def test_as_many_masked_heads_as_fit_in_l2_run_side_by_side(machine, l2_bytes, abreast):
    pipeline = lw.trace(causal_attention, *[lw.spec((3, 4, 136, 32), "bfloat16")] * 3)
    pins = {"matmul_2.warpgroups": 1, "matmul_2.repeats": 1, "matmul_2.split": 1}
    default = lw.Space(pipeline, replace(TARGETS["h100"], l2_bytes=l2_bytes), pin=pins).default
    assert default.answers["matmul_2.abreast"] == abreast
    machine.check(default.schedule)


def test_heads_that_run_side_by_side_are_predicted_to_end_sooner():
    def predicted(**pins):
        return features(chained(lw.workloads.get("causal_attention"), **pins))[-1, 0]

    assert predicted() < 0.95 * predicted(abreast=1)


def through_a_log_sum_exp(q, k, v):
    scores = (q @ k.mT).astype(np.float32)
    top = scores.max(-1, keepdims=True)
    return np.exp(scores - (top + np.log(np.exp(scores - top).sum(-1, keepdims=True)))).astype(v.dtype) @ v


@pytest.mark.parametrize("size", [3e38, 1e-36])
@pytest.mark.parametrize(("function", "split"), [(attention, 1), (attention, 2), (through_a_log_sum_exp, 1)])
def test_values_at_either_end_of_bfloat16_keep_their_weighted_mean(machine, function, split, size):
    q, k = ((normal(rows, 16, seed=rows) / 4).astype(ml_dtypes.bfloat16) for rows in (24, 136))
    v = (np.random.default_rng(0).uniform(0.5, 1, (136, 16)) * size).astype(q.dtype)
    kernel = lw.build(chained(lw.trace(function, q, k, v), BK=16, split=split))
    expected = function(*(x.astype(float) for x in (q, k, v)))
    np.testing.assert_allclose(machine.run(kernel, q, k, v).astype(float), expected, rtol=0.01)


@pytest.mark.parametrize("pins", [{"BK": 16}, {"BK": 16, "split": 2}])
def test_masked_and_huge_scores_give_what_numpy_gives(machine, pins):
    q, k, v = (normal(1, 2, 72, 24, dtype=ml_dtypes.bfloat16, seed=seed) for seed in range(3))
    bias = np.zeros((2, 72, 72), q.dtype)
    bias[0, 0], bias[0, 1, :60], bias[0, 2, 20:], bias[0, 3] = -np.inf, -np.inf, -np.inf, -(2.0**100)
    bias[0, 4], bias[0, 5, 70], bias[0, 6] = 8 * np.arange(72), np.nan, 2.0**13
    result = machine.run(lw.build(chained(SMALL["with_bias"], **pins)), q, k, v, bias).astype(float)
    with np.errstate(invalid="ignore"):
        expected = with_bias(*(x.astype(float) for x in (q, k, v, bias)))
    assert np.isnan(expected[0, 0]).any(-1).nonzero()[0].tolist() == [0, 5]
    np.testing.assert_allclose(result, expected, atol=0.02)


@pytest.mark.parametrize("name", ["grouped_attention", "small_mlp"])
def test_a_backward_pass_computes_the_scores_again(machine, name):
    backward = lw.vjp(LARGE[name], split=True)[1]
    assert workspace_bytes(lw.Space(backward, "h100").default.schedule) < input_bytes(backward)
    small = lw.vjp(chain_cases(2, 96, 32)[name])
    schedule = lw.Space(small, "h100").default.schedule
    assert any(step.kind == "clone" for step in schedule.steps)
    machine.check(schedule)


@pytest.mark.parametrize("size", [40, 64, 128, 256])
def test_the_default_for_each_head_size_compiles_with_no_spills(size):
    schedule = lw.Space(lw.trace(attention, *[lw.spec((32, 4000, size), "float16")] * 3), "h100").default.schedule
    assert len(schedule.plan.launches) == 1
    assert compile_cuda(lw.build(schedule).source, schedule.target.architecture).spill_bytes == 0


def test_an_overlapped_kernel_compiles_with_no_spills():
    schedule = chained(LARGE["causal_attention"], overlap="turns")
    assert "wait for this warpgroup's turn" in str(schedule)
    assert compile_cuda(lw.build(schedule).source, schedule.target.architecture).spill_bytes == 0


def test_a_chain_whose_result_feeds_another_product(machine):
    def projected(q, k, v, w):
        return np.tanh(attention(q, k, v)) @ w

    pipeline = lw.trace(projected, *[lw.spec((72, 32), "bfloat16")] * 3, lw.spec((32, 24), "bfloat16"))
    machine.check(chained(pipeline, BK=32))


def test_a_later_chain_leaves_an_earlier_ones_operand_in_memory(machine):
    def projected_queries(x, w, k, v):
        scores = (x @ w / 4) @ k.mT
        return np.tanh(scores) @ v, scores.max()

    def chaining(name, choices, default):
        return name.endswith(".chain") or default

    shapes = (72, 24), (24, 24), (77, 24), (77, 24)
    pipeline = lw.trace(projected_queries, *(lw.spec(shape, "float16") for shape in shapes))
    machine.check(lw.Space(pipeline, "h100").walk(chaining).schedule)


def test_heads_are_put_side_by_side_by_the_same_kernel():
    assert len(lw.Space(LARGE["heads_side_by_side"], "h100").default.schedule.plan.launches) == 1


def test_a_layer_hands_rounded_heads_from_kernel_to_kernel(machine):
    def layer(x, projections, output):
        q, k, v = (x @ projections).reshape(len(x), 3, 2, -1).transpose(1, 2, 0, 3)
        return x + attention(q, k, v).transpose(1, 0, 2).reshape(x.shape) @ output

    def traced(length, width):
        return lw.trace(layer, *(lw.spec(x, "bfloat16") for x in [(length, width), (width, 3 * width), (width, width)]))

    schedule = lw.Space(traced(16384, 256), "h100").default.schedule
    assert len(schedule.plan.launches) == len(cut(schedule)) == 3
    machine.check(chained(traced(72, 32), BK=32))


def test_decoding_with_few_heads_splits_the_keys_over_blocks():
    q, k = lw.spec((2, 8, 128), "bfloat16"), lw.spec((2, 32749, 128), "bfloat16")
    schedule = lw.Space(lw.trace(attention, q, k, k), "h100").default.schedule
    assert schedule.plan.launches[0].blocks > schedule.target.sms // 2
    assert workspace_bytes(schedule) < k.bytes // 8


def test_decoding_with_repeated_heads_makes_each_group_the_rows_of_one_tile(machine):
    def repeated(q, k, v):
        return attention(q, np.repeat(k, 4, 1), np.repeat(v, 4, 1))

    def traced(batch, keys):
        return lw.trace(repeated, lw.spec((batch, 8, 1, 32), "f16"), *[lw.spec((batch, 2, keys, 32), "f16")] * 2)

    assert workspace_bytes(lw.Space(traced(512, 4096), "h100").default.schedule) == 0
    machine.check(chained(traced(2, 72), BK=16, split=2))


def masked_after_the_exponential(q, k, v):
    scores = q @ k.mT / 4
    is_near = abs(4 * lw.arange(len(q))[:, None] - lw.arange(len(k))) < 30
    weights = np.where(is_near, np.exp(scores - scores.max(-1, keepdims=True)), 0)
    total = weights.sum(-1, keepdims=True)
    return weights / np.where(total == 0, 1, total) @ v


def test_weights_that_are_masked_afterwards_may_lie_far_below_the_maximum(machine):
    q, k = np.zeros((24, 16), ml_dtypes.bfloat16), np.zeros((136, 16), ml_dtypes.bfloat16)
    q[:, 0], k[-1, 0], v = 4, 85, normal(136, 16, dtype=q.dtype)
    kernel = lw.build(chained(lw.trace(masked_after_the_exponential, q, k, v), BK=16))
    expected = masked_after_the_exponential(*(x.astype(float) for x in (q, k, v)))
    np.testing.assert_allclose(machine.run(kernel, q, k, v).astype(float), expected, atol=0.01)


@pytest.mark.parametrize("hidden", [np.nan, np.inf])
def test_a_score_that_is_masked_afterwards_does_not_spoil_a_guarded_maximum(machine, hidden):
    def guarded(q, k, v):
        scores = q @ k.mT / 4
        top = scores.max(-1, keepdims=True)
        weights = np.tril(np.exp(scores - np.where(np.isfinite(top), top, 0)))
        return weights / weights.sum(-1, keepdims=True) @ v

    q, k, v = (normal(rows, 16, dtype=ml_dtypes.bfloat16, seed=n) for n, rows in enumerate((24, 40, 40)))
    k[-1, 0] = hidden
    result = machine.run(lw.build(chained(lw.trace(guarded, q, k, v), BK=16)), q, k, v)
    np.testing.assert_allclose(result.astype(float), guarded(*(x.astype(float) for x in (q, k, v))), atol=0.02)


def under_two_masks(q, k, v):
    scores = q @ k.mT / 4
    weights = np.tril(np.exp(scores - scores.max(-1, keepdims=True)), 100)
    return np.triu(weights / weights.sum(-1, keepdims=True), 20) @ v


def beside_a_log_sum_exp(q, k, v):
    scores = q @ k.mT / 4
    top = scores.max(-1, keepdims=True)
    return np.tanh(scores) @ v, top + np.log(np.exp(scores - top).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("function", "maxima"), [(masked_after_the_exponential, 1), (under_two_masks, 2), (beside_a_log_sum_exp, 1)]
)
def test_a_split_gives_each_part_its_own_copy_of_every_maximum(machine, function, maxima):
    pipeline = lw.trace(function, lw.spec((24, 16), "float16"), *[lw.spec((136, 16), "float16")] * 2)
    schedule = chained(pipeline, BK=16, split=2)
    assert [step.kind for step in schedule.steps].count("partition") == maxima
    machine.check(schedule)


def test_a_softmax_that_cannot_follow_its_maximum_takes_two_passes(machine):
    def down_columns(q, k, v):
        return softmax(k @ q.mT * 0.1).mT @ v

    pipeline = lw.trace(down_columns, *[lw.spec((72, 24), "float16")] * 3)
    schedule = chained(pipeline, BK=32)
    assert {"chain", "clone"} <= {step.kind for step in schedule.steps}
    machine.check(schedule)


def test_weights_that_are_returned_are_not_chained():
    def with_weights(q, k, v):
        return (weights := softmax(q @ k.mT)) @ v, weights

    space = lw.Space(lw.trace(with_weights, *[lw.spec((512, 64), "bfloat16")] * 3), "h100")
    assert not any(name.endswith(".chain") for name in space.default.answers)


def hard_attention(q, k, v):
    scores = q.astype(np.float32) @ k.astype(np.float32).mT
    return (scores == scores.max(-1, keepdims=True)).astype(v.dtype) @ v


def top_attention(q, k, v):
    scores = q @ k.mT
    return softmax(np.where(scores >= np.sort(scores)[:, -4:-3], scores, -np.inf)) @ v


@pytest.mark.parametrize("function", [hard_attention, top_attention])
def test_scores_that_are_compared_with_their_own_reduction_are_computed_once(function):
    pipeline = lw.trace(function, *[lw.spec((512, 64), "bfloat16")] * 3)
    for each in pipeline, lw.vjp(pipeline):
        assert all("matmul" not in link.firsts for link in links_of(each, TARGETS["h100"]))
    with pytest.raises(lw.Error, match="could have other last bits"):
        lw.Schedule(pipeline).clone("matmul", [lw.Schedule(pipeline).nests.readers("matmul")[0].name])
    backward = lw.vjp(pipeline, split=True)[1]
    assert any(stage.reducer and not product_axes(stage) and "matmul" in stage.sources for stage in backward.stages)


def test_the_gradient_of_a_maximum_of_few_scores_computes_them_once():
    pipeline = lw.trace(lambda q, k: (q @ k.mT).max(0), lw.spec((2, 72), "bfloat16"), lw.spec((72, 72), "bfloat16"))
    assert not links_of(lw.vjp(pipeline), TARGETS["h100"])


def test_a_first_product_whose_rows_operand_changes_along_the_sum_is_not_chained():
    def over_heads(q, k, v):
        return np.einsum("hij,hjc->ic", np.tanh(q @ k.mT), v)

    heads, shared = lw.spec((2, 256, 32), "float16"), lw.spec((256, 32), "float16")
    assert links_of(lw.trace(over_heads, shared, heads, heads), TARGETS["h100"])
    assert not links_of(lw.trace(over_heads, heads, heads, heads), TARGETS["h100"])


def test_a_test_for_nan_does_not_keep_scores_in_memory():
    heads = lw.spec((16, 2048, 64), "bfloat16")
    pipeline = lw.trace(lambda q, k, v: np.nan_to_num(softmax(q @ k.mT)) @ v, heads, heads, heads)
    assert workspace_bytes(lw.Space(pipeline, "h100").default.schedule) < heads.bytes


def test_a_rule_of_ones_own_is_asked_first():
    def serial_scores(schedule, name, choose):
        return schedule.bind(name, "j", "block") if name == "matmul" else None

    schedule = lw.Space(LARGE["attention"], "h100", rules=[serial_scores]).default.schedule
    assert schedule.plan.launches[0].stage == "matmul"
    assert all(step.kind != "chain" for step in schedule.steps)
