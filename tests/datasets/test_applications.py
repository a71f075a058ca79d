"""The applications compute what their names say, and every set of rules schedules them rightly."""

import itertools

import numpy as np
import pytest
from scipy import ndimage, signal

import loopwright as lw
from loopwright.datasets.workloads.applications import APPLICATIONS, camera, filters, layers, pyramids, tone
from loopwright.ir.pipeline.scatters import as_scatter
from support.running import as_tuple
from support.small_applications import images, small

IMAGE = np.random.default_rng(0).random((3, 24, 40)).astype(np.float32)
GREY = np.tensordot([0.299, 0.587, 0.114], IMAGE, 1)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("name", [x for x, case in APPLICATIONS.items() if not case.with_gradients and x != "iir_blur"])
def test_a_kernel_gives_what_numpy_does(machine, name):
    case = small(name)
    arrays = images(case.inputs)
    found, expected = (
        machine.run(lw.build(lw.Space(case.traced(), "h100").default.schedule), *arrays),
        case.function(*arrays),
    )
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=1 if name == "local_laplacian" else 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rules", ["default", "li2018", "anderson2021", "halide"])
@pytest.mark.parametrize("name", APPLICATIONS)
def test_a_random_schedule_passes_the_check(machine, name, rules):
    machine.check(lw.Space(small(name).traced(), "h100", rules=rules).sample(1))


def test_blur_is_two_rounded_means():
    image = (IMAGE[0] * 4096).astype(np.uint16)
    rows = ndimage.correlate1d(image, [1, 1, 1], axis=1)[:, 1:-7] // 3
    np.testing.assert_array_equal(filters.blur(image), ndimage.correlate1d(rows, [1, 1, 1], axis=0)[1:-1] // 3)


def test_unsharp_takes_away_a_gaussian_blur():
    taps = np.exp(-(np.arange(-3, 4) ** 2) / 4.5) / (1.5 * np.sqrt(2 * np.pi))
    assert_close(
        filters.unsharp(IMAGE), (2 - ndimage.correlate(GREY, np.outer(taps, taps), mode="nearest") / GREY) * IMAGE
    )


def test_harris_is_the_response_of_sobel_gradients():
    across, down = (ndimage.sobel(GREY, axis) / 12 for axis in (1, 0))
    a, b, c = (9 * ndimage.uniform_filter(x, 3)[3:-3, 3:-3] for x in (across**2, across * down, down**2))
    np.testing.assert_allclose(filters.harris_corners(IMAGE), a * c - b * b - 0.04 * (a + c) ** 2, atol=1e-7)


def test_a_chain_of_stencils_wraps():
    image = (IMAGE[0] * 65536).astype(np.uint16)
    expected, weights = np.pad(image, 4, "edge").astype(np.int64), np.outer(*[np.arange(1, 6)] * 2)
    for _ in range(2):
        expected = signal.correlate2d(expected, weights, "valid") % 65536
    np.testing.assert_array_equal(filters.stencil_chain(image, 2), expected)


@pytest.mark.parametrize("radius", [3, 7, 26])
def test_the_max_filter_has_halides_disc(radius):
    """Halide's disc is one row higher and lower than the true one."""
    down, across = np.ogrid[-radius - 1 : radius + 2, -radius : radius + 1]
    disc = np.maximum(abs(down) - 1, 0) ** 2 + across**2 < (radius + 0.25) ** 2
    expected = ndimage.maximum_filter(IMAGE, footprint=disc[None], mode="nearest")
    np.testing.assert_array_equal(filters.max_filter(IMAGE, radius), expected)


def test_non_local_means_weighs_neighbours_by_their_patches():
    padded, total, weights = np.pad(IMAGE, [(0, 0), (2, 2), (2, 2)], "edge"), 0, 0
    for shift in itertools.product((-1, 0, 1), repeat=2):
        moved = np.roll(padded, shift, (1, 2))
        weight = np.exp(-ndimage.uniform_filter(((padded - moved) ** 2).sum(0), 3) / 0.25)
        total, weights = total + weight * moved, weights + weight
    assert_close(filters.non_local_means(IMAGE, 3, 3, 0.5), (total / weights)[:, 2:-2, 2:-2])


def test_iir_blur_filters_both_ways_along_both_axes():
    expected = IMAGE
    for axis in (1, 1, 2, 2):
        start = 0.9 * expected.take([0], axis)
        expected = np.flip(signal.lfilter([0.1], [1, -0.9], expected, axis, start)[0], axis)
    assert_close(lw.trace(filters.iir_blur, IMAGE).reference(IMAGE), expected)


def test_equalising_spreads_a_dull_grey_image_evenly():
    dull = np.repeat(100 + 10 * np.arange(8, dtype=np.uint8), 4) * np.ones((3, 6, 1), np.uint8)
    assert abs(tone.histogram_equalisation(dull)[:, 0, ::4] - np.arange(1, 9) * 255 / 8).max() <= 1.01


def test_the_bilateral_grid_smooths_noise_and_keeps_an_edge():
    step = np.where(np.arange(40) < 17, 0.15, 0.85).astype(np.float32)
    assert abs(tone.bilateral_grid(step + (IMAGE[0] - 0.5) / 10) - step).max() < 0.02


def test_the_local_laplacian_keeps_a_flat_image_and_raises_fine_detail():
    flat = np.full((3, 16, 32), 30000, np.uint16)
    assert abs(pyramids.local_laplacian(flat).astype(int) - 30000).max() < 400
    rough = flat + (np.indices((16, 32)).sum(0) % 2 * 1000).astype(np.uint16)
    assert 1.5 < pyramids.local_laplacian(rough).std() / rough.std() < 2.1


def test_interpolating_keeps_opaque_pixels_and_fills_the_others():
    image = np.concatenate([np.full((3, 24, 40), 0.25, np.float32), IMAGE[:1] > 0.5])
    image[:3] += (1 - image[3]) * IMAGE
    assert_close(pyramids.interpolate(image), 0.25)


def test_lens_blur_keeps_what_is_in_focus_and_blurs_the_rest():
    left = (IMAGE * 255).astype(np.uint8)
    right = np.roll(left, 4, axis=2)
    sharp, blurred = (pyramids.lens_blur(left, right, 8, focus, levels=2)[..., :24] for focus in (2, 7))
    assert_close(sharp, left[..., :24] / 255)
    assert blurred.std() < sharp.std() / 2


def test_the_camera_gives_a_flat_scene_its_colour_despite_a_hot_pixel():
    raw = np.tile(np.array([[400, 300], [200, 400]], np.uint16), (20, 24))
    raw[20, 24] = 1023
    linear = np.array(camera.COLOUR_MATRIX) @ [300, 400, 200, 1] // 256
    colours = camera.camera_pipe(raw)
    assert colours.shape == (3, 16, 16)
    assert (colours == camera.tone_curve()[linear.clip(0)][:, None, None]).all()


def test_a_warp_and_a_slice_interpolate_linearly():
    flow = (np.random.default_rng(1).normal(size=(1, 2, 24, 40)) * 3).astype(np.float32)
    places = np.indices((24, 40)) + flow[0]
    assert_close(
        layers.warp(IMAGE[None], flow)[0, 1], ndimage.map_coordinates(IMAGE[1], places, order=1, mode="nearest")
    )

    grid = np.random.default_rng(2).random((3, 4, 5, 6, 10)).astype(np.float32)
    places = [IMAGE[0] * 5 - 0.5, *((np.indices((24, 40)) + 0.5) / 4 - 0.5)]
    maps = [ndimage.map_coordinates(plane, places, order=1, mode="nearest") for plane in grid[2]]
    assert_close(layers.bilateral_slice(grid, IMAGE[0], IMAGE)[2], (maps[:3] * IMAGE).sum(0) + maps[3])


@pytest.mark.parametrize("name", [name for name, case in APPLICATIONS.items() if case.with_gradients])
def test_a_gradient_agrees_with_a_finite_difference(name):
    case = small(name)
    *arrays, seed = (x.astype(float) for x in images(case.traced().inputs.values()))
    steps = [1e-7 * x for x in images(case.inputs, 1)]
    forward = lw.trace(case.function, *case.inputs, allow=["extra_precision"]).reference
    change = (seed * (forward(*map(np.add, arrays, steps)) - forward(*arrays))).sum()
    gradients = as_tuple(case.traced().reference(*arrays, seed))
    assert sum((g * step).sum() for g, step in zip(gradients, steps, strict=True)) == pytest.approx(change, 1e-3)


@pytest.mark.parametrize("name", ["histogram_equalisation", "bilateral_grid"])
def test_counting_by_comparison_with_arange_visits_each_term_once(name):
    assert sum(as_scatter(stage) is not None for stage in small(name).traced().stages) == 1
