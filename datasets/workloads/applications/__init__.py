"""The applications on which Li2018 and Anderson2021 were published, as NumPy functions.

They have the algorithms, sizes and parameters of Halide's `apps/`. Images have their colour planes first.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final

from loopwright.datasets.workloads.applications import camera, filters, layers, pyramids, tone
from loopwright.datasets.workloads.workload import Workload
from loopwright.ir.pipeline.stage import spec


def _application(function: Callable[..., Any], dtype: str, *shapes: tuple[int, ...]) -> Workload:
    return Workload("application", function, tuple(spec(shape, dtype) for shape in shapes), allow=("atomics",))


def _gradient(forward: Workload) -> Workload:
    return replace(forward, with_gradients=True, with_results=False)


_GREY: Final = (2560, 1536)
_COLOUR: Final = (3, *_GREY)
_CONV_LAYER: Final = _application(layers.conv_layer, "f32", (5, 82, 102, 128), (128, 3, 3, 128), (128,))
APPLICATIONS: Final = {
    "blur": _application(filters.blur, "uint16", (1922, 2568)),
    "unsharp": _application(filters.unsharp, "f32", _COLOUR),
    "harris_corners": _application(filters.harris_corners, "f32", _COLOUR),
    "stencil_chain": _application(filters.stencil_chain, "uint16", _GREY),
    "max_filter": _application(filters.max_filter, "f32", _COLOUR),
    "histogram_equalisation": _application(tone.histogram_equalisation, "uint8", _COLOUR),
    "bilateral_grid": _application(tone.bilateral_grid, "f32", _GREY),
    "local_laplacian": _application(pyramids.local_laplacian, "uint16", _COLOUR),
    "non_local_means": _application(filters.non_local_means, "f32", _COLOUR),
    "interpolate": _application(pyramids.interpolate, "f32", (4, *_GREY)),
    "lens_blur": _application(pyramids.lens_blur, "uint8", (3, 320, 192), (3, 320, 192)),
    "camera_pipe": _application(camera.camera_pipe, "uint16", (1944, 2592)),
    "iir_blur": _application(filters.iir_blur, "f32", _COLOUR),
    "conv_layer": _CONV_LAYER,
    "depthwise_separable": _application(
        layers.depthwise_separable, "f32", (4, 112, 112, 32), (3, 3, 32), (32, 16), (16,)
    ),
    "conv_layer_gradient": _gradient(_CONV_LAYER),
    "bilateral_slice_gradient": _gradient(
        _application(layers.bilateral_slice, "f32", (3, 4, 8, 64, 64), (1024, 1024), (3, 1024, 1024))
    ),
    "warp_gradient": _gradient(_application(layers.warp, "f32", (4, 16, 512, 512), (4, 2, 512, 512))),
}
