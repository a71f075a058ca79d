"""Convolutions, quantised weights and gathered operands reach the tensor cores, and no wide copy is stored."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from loopwright.cost_model.features.description import features
from loopwright.datasets.workloads.contractions import (
    Convolution,
    dequantised_linear,
    int4_halves_linear,
    int4_linear,
    int8_linear,
)
from loopwright.datasets.workloads.layers import expert_product
from support.contraction_cases import (
    CONTRACTIONS,
    MMA,
    WGMMA,
    Contraction,
    by_loop,
    by_patch_matrix,
    by_strided_writes,
    by_tensordot,
    in_quarters,
)
from support.running import quietly_traced, workspace_bytes

LARGE = [
    "conv_56", "conv_14", "conv_strided", "conv_stem", "conv_nchw", "int8_decode", "int4_decode", "fp8_blocks",
    "expert_product",
]  # fmt: skip
CONV_14 = lw.spec((128, 14, 14, 256), "bf16"), lw.spec((256, 3, 3, 256), "bf16")


def instructions(schedule):
    notes = [{x.note for x in launch.statements} for launch in schedule.plan.launches]
    return [unit for own in notes for unit in ("wgmma", "mma") if f"multiply by {unit}" in own]


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_each_path_passes_the_check(machine, name):
    schedule = CONTRACTIONS[name].schedule()
    assert CONTRACTIONS[name].shows in lw.build(schedule).source
    machine.check(schedule)


@pytest.mark.parametrize("name", CONTRACTIONS)
def test_each_path_is_saved_and_has_features(name):
    schedule = CONTRACTIONS[name].schedule()
    assert lw.Schedule.from_json(schedule.to_json()).steps == schedule.steps
    assert np.isfinite(features(schedule)).all()


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize(("target", "unit"), [("h100", "wgmma"), ("rtx4090", "mma")])
def test_by_default_one_launch_multiplies_and_no_operand_is_widened(name, target, unit):
    pipeline = lw.workloads.get(name)
    schedule = lw.Space(pipeline, target).default.schedule
    inputs = sum(spec.bytes for spec in pipeline.inputs.values())
    assert instructions(schedule) == [unit]
    assert workspace_bytes(schedule) < inputs * (1.5 if name in ("conv_stem", "conv_nchw") else 0.1)


@pytest.mark.parametrize("target", ["h100", "rtx4090"])
@pytest.mark.parametrize(
    ("function", "inputs", "allow"),
    [
        (int4_halves_linear, "16x4096:bf16 16384x2048:uint8 16384x128:bf16", ()),
        (int4_halves_linear, "16x4096:bf16 16384x2048:uint8 16384x1:bf16", ()),
        (by_strided_writes, "16x4096:bf16 16384x2048:uint8", ()),
        (in_quarters, "16x4096:bf16 16384x1024:uint8", ()),
        (int8_linear, "16x4096 16384x4096:int8 16384:f32", ()),
        (int8_linear, "16x4096 16384x4096:int8 16384:f32", ("tf32",)),
        (int4_linear, "16x4096 16384x2048:uint8 16384x32:f32", ()),
        (dequantised_linear, "4096x4096:int8 4096x4096 4096:f32 4096", ()),
    ],
)
def test_quantised_weights_are_never_stored_wide(function, inputs, allow, target):
    schedule = Contraction(function, inputs, {}, "", allow).schedule(target)
    assert workspace_bytes(schedule) < 1 << 24


def test_integers_are_not_summed_where_int32_could_overflow():
    def poses(depth):
        space = Contraction(dequantised_linear, f"64x{depth}:int8 64x{depth} 64:f32 64", {}, "").space("h100")
        return "matmul.sum_integers" in space.default.answers

    assert (poses((1 << 17) - 1), poses(1 << 17)) == (True, False)


@pytest.mark.parametrize("function", [by_tensordot, by_loop, by_patch_matrix])
def test_every_spelling_of_a_convolution_is_one_launch(function):
    schedule = lw.Space(lw.trace(function, *CONV_14), "h100").default.schedule
    assert (instructions(schedule), len(schedule.plan.launches)) == (["wgmma"], 1)


def _spread_out(x):
    spread = np.zeros((len(x), 2 * x.shape[1], 2 * x.shape[2], x.shape[3]), x.dtype)
    spread[:, ::2, ::2] = x
    return spread


def _unpadded(x, filters):
    return np.einsum("nhwcrs,krsc->nhwk", np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2)), filters)


@pytest.mark.parametrize("upsample", [_spread_out, lambda x: x.repeat(2, axis=1).repeat(2, axis=2)])
@pytest.mark.parametrize("convolve", [by_tensordot, _unpadded])
def test_a_convolution_of_an_upsampled_image_stores_no_patches(machine, upsample, convolve):
    def function(x, filters):
        return convolve(upsample(x), filters)

    schedule = lw.Space(lw.trace(function, *CONV_14), "h100").default.schedule
    assert instructions(schedule)
    assert workspace_bytes(schedule) < 6 * CONV_14[0].bytes
    machine.check(
        lw.Space(lw.trace(function, *(lw.spec((n, 3, 3, 32), "f16") for n in (5, 24))), "h100").default.schedule
    )


@pytest.mark.parametrize("wrt", ["x", "filters"])
def test_a_convolutions_gradient_stores_no_patches(wrt):
    schedule = lw.Space(lw.vjp(lw.trace(Convolution().plain, *CONV_14), wrt=[wrt]), "h100").default.schedule
    assert instructions(schedule) == ["wgmma"]
    assert workspace_bytes(schedule) < 2 * CONV_14[0].bytes


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2)])
def test_the_catalogues_convolution_is_its_definition(stride, dilation):
    random = np.random.default_rng(0)
    x, filters = random.normal(size=(2, 6, 7, 4)), random.normal(size=(6, 3, 3, 2))
    padded = np.pad(x, ((0, 0), (dilation,) * 2, (dilation,) * 2, (0, 0)))
    expected = np.zeros((2, 6, 7, 6))
    for k, r, s, c in itertools.product(*map(range, filters.shape)):
        window = padded[:, r * dilation : r * dilation + 6, s * dilation : s * dilation + 7, k // 3 * 2 + c]
        expected[..., k] += window * filters[k, r, s, c]
    np.testing.assert_allclose(Convolution(stride, dilation).plain(x, filters), expected[:, ::stride, ::stride])


@pytest.mark.parametrize("pins", [WGMMA, MMA])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_byte_gives_numpys_weights_exactly(machine, dtype, pins):
    """Multiplied by an identity matrix, the weights come out as they were widened."""
    every, name = np.arange(256, dtype=np.uint8), np.dtype(dtype).name
    rows = np.stack([np.roll(every, 7 * n)[:64] for n in range(40)])
    scales = np.random.default_rng(0).normal(size=(40, 4)).astype(dtype)
    for function, inputs, arrays in (
        (int4_linear, f"128x128:{name} 40x64:uint8 40x4:{name}", (np.eye(128, dtype=dtype), rows, scales)),
        (int8_linear, f"64x64:{name} 40x64:int8 40:{name}", (np.eye(64, dtype=dtype), rows.view("i1"), scales[:, 0])),
    ):
        kernel = lw.build(Contraction(function, inputs, pins | {"swap": True}, "").schedule())
        assert "lw_mask_and_flip" in kernel.source
        np.testing.assert_array_equal(machine.run(kernel, *arrays), function(*arrays).astype(dtype))


@pytest.mark.parametrize("pins", [WGMMA, MMA])
def test_a_scaled_weight_is_rounded_to_the_nearest_tf32(machine, pins):
    scales = np.full((40, 2), 1 + 3 * 2.0**-12, np.float32)
    scales[0] = np.nan
    kernel = lw.build(Contraction(int4_linear, "64x64 40x32:uint8 40x2:f32", pins, "", ("tf32",)).schedule())
    weights = machine.run(kernel, np.eye(64, dtype=np.float32), np.full((40, 32), 0x99, np.uint8), scales)
    assert np.isnan(weights[:, 0]).all()
    assert (weights[:, 1:] == 1 + 2.0**-10).all()


def test_an_infinite_weight_meets_the_zeros_of_the_border_as_in_numpy(machine):
    x, filters = np.ones((1, 8, 8, 32), np.float16), np.ones((8, 3, 3, 32), np.float16)
    filters[0, 0, 0, 0] = np.inf
    kernel = lw.build(Contraction(Convolution().plain, "1x8x8x32:f16 8x3x3x32", WGMMA, "").schedule())
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(machine.run(kernel, x, filters), Convolution().plain(x, filters))


@pytest.mark.parametrize("slots", [2, 3, 4, 5])
def test_fragments_are_prefetched_only_where_the_steps_outnumber_the_slots(machine, slots):
    pins = MMA | {"prefetch_fragments": True, "slots": slots, "BK": 32, "split": 1}
    schedule = Contraction(lambda a, b: a @ b, "70x128:f16 128x56", pins, "").schedule()
    machine.check(schedule)
    assert any(step.kind == "prefetch_fragments" for step in schedule.steps) == (slots < 4)
    if slots >= 4:
        with pytest.raises(lw.Error, match="fewer of those than it has steps"):
            lw.build(schedule.prefetch_fragments("matmul"))


def test_a_bad_expert_is_reported_from_the_fast_path():
    kernel = lw.build(CONTRACTIONS["experts"].schedule())
    tokens, weights = np.ones((5, 40, 72), ml_dtypes.bfloat16), np.ones((3, 56, 72), ml_dtypes.bfloat16)
    assert (kernel.emulate(tokens, weights, np.array([0, -1, 2, -3, 1])) == 72).all()
    with pytest.raises(IndexError):
        kernel.emulate(tokens, weights, np.array([0, 1, 3, 0, 0]))


def test_batches_that_gather_their_matrices_run_side_by_side():
    specs = lw.spec((128, 128, 512), "bf16"), lw.spec((16, 1024, 512), "bf16"), lw.spec(128, "int32")
    assert lw.Space(quietly_traced(expert_product, *specs), "h100").default.answers["matmul_unchecked.abreast"] == 128


def test_a_kernel_that_loads_scales_leaves_room_for_l1():
    (launch,) = lw.Space(lw.workloads.get("fp8_blocks"), "h100").default.schedule.plan.launches
    assert launch.shared_bytes <= 195 * 1024


@pytest.mark.parametrize(
    ("step", "arguments", "cause"),
    [
        ("flatten", (["i"],), "two axes or more"),
        ("lengthen", ("k", 8), "must be over"),
        ("lengthen", ("i", 99), "summed axis"),
        ("join", (), "one reader"),
        ("roll", ([],), "must be a map"),
        ("scale_blocks", (), "two FP8 factors"),
        ("sum_integers", (), "two 8-bit integers"),
        ("hoist_checks", (), "gathered factor"),
        ("prefetch_fragments", (), "tensorize it"),
    ],
)
def test_a_step_that_does_not_fit_names_the_cause(step, arguments, cause):
    schedule = lw.Schedule(lw.trace(lambda a, b: a @ b, lw.spec((8, 16)), lw.spec((16, 8))), "h100")
    with pytest.raises(lw.Error, match=cause):
        getattr(schedule, step)("matmul", *arguments)


def test_one_step_of_an_integer_product_whose_rows_are_summed_compiles():
    def summed(a, b):
        return (a.astype(np.float16) @ b.T.astype(np.float16)).sum(-1)

    pipeline = lw.trace(summed, lw.spec((4, 128), "int8"), lw.spec((24, 128), "uint8"))
    kernel = lw.build(lw.Space(pipeline, "h100", pin={"matmul_integers.instruction": "wgmma"}).default.schedule)
    assert "lw_wgmma" in kernel.source
    assert kernel.cubin


def test_a_window_of_one_row_may_have_its_sum_split_unevenly(machine):
    def convolved(x, filters):
        windows = np.lib.stride_tricks.sliding_window_view(x, (1, 3), (1, 2))
        return np.einsum("nhwcrs,krsc->nhwk", windows[:, :, ::2], filters.swapaxes(-1, -2))

    pipeline = lw.trace(convolved, lw.spec((2, 9, 14, 24), "float16"), lw.spec((8, 1, 24, 3), "float16"))
    pins = {"pack0": True, "instruction": "mma", "swap": True, "BK": 16, "split": 2}
    space = lw.Space(pipeline, "h100", pin={f"einsum.{name}": value for name, value in pins.items()})
    machine.check(space.default.schedule)


def test_a_sum_may_be_split_with_an_axis_of_length_one_between_its_others(machine):
    def convolved(x, filters):
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 1), (1, 2))
        return np.einsum("nhwcrs,krsc->nhwk", windows, filters)

    pipeline = lw.trace(convolved, lw.spec((2, 9, 8, 64)), lw.spec((16, 3, 1, 64)))
    machine.check(lw.Space(pipeline, "h100", pin={"einsum.split": 2}).default.schedule)


@pytest.mark.parametrize("depth", [384, 1152, 4096])
def test_weights_whose_nibbles_hold_the_two_halves_of_a_row_fit_in_shared_memory(depth):
    def linear(x, packed, scales):
        levels = np.concatenate([packed & 15, packed >> 4], -1).astype(x.dtype)
        return x @ (levels.reshape(len(packed), -1, 16) * scales).reshape(len(packed), -1).T

    inputs = ((64, depth), "bf16"), ((4096, depth // 2), "uint8"), ((4096, depth // 16, 1), "bf16")
    schedule = lw.Space(lw.trace(linear, *(lw.spec(*each) for each in inputs)), "h100").default.schedule
    assert "tensorize" in {step.kind for step in schedule.steps}
    assert schedule.plan.launches
