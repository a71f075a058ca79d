"""The applications at sizes that the emulator runs in a moment."""

from dataclasses import replace
from functools import partial

import numpy as np

from loopwright.datasets.workloads.applications import APPLICATIONS

_CONV = [(2, 6, 7, 8), (8, 3, 3, 12), (12,)]
_SMALL = {
    "blur": ([(22, 48)], {}),
    "unsharp": ([(3, 20, 36)], {}),
    "harris_corners": ([(3, 22, 38)], {}),
    "stencil_chain": ([(20, 36)], {"stencils": 3}),
    "max_filter": ([(2, 20, 36)], {"radius": 5}),
    "histogram_equalisation": ([(3, 20, 36)], {}),
    "bilateral_grid": ([(24, 40)], {}),
    "local_laplacian": ([(3, 20, 36)], {"levels": 3}),
    "non_local_means": ([(3, 12, 20)], {"patch": 3, "search": 3, "sigma": 1.0}),
    "interpolate": ([(4, 20, 36)], {"levels": 3}),
    "lens_blur": ([(3, 12, 20)] * 2, {"slices": 6, "focus": 2, "samples": 4, "levels": 2}),
    "camera_pipe": ([(44, 68)], {}),
    "iir_blur": ([(2, 20, 36)], {}),
    "conv_layer": (_CONV, {}),
    "depthwise_separable": ([(2, 8, 9, 8), (3, 3, 8), (8, 6), (6,)], {}),
    "conv_layer_gradient": (_CONV, {}),
    "bilateral_slice_gradient": ([(3, 4, 4, 3, 5), (12, 20), (3, 12, 20)], {}),
    "warp_gradient": ([(2, 3, 10, 12), (2, 2, 10, 12)], {}),
}


def small(name):
    """Return an application's case with small inputs, and fewer levels, stages or samples."""
    case, (shapes, options) = APPLICATIONS[name], _SMALL[name]
    inputs = tuple(replace(spec, shape=shape) for spec, shape in zip(case.inputs, shapes, strict=True))
    return replace(case, function=partial(case.function, **options), inputs=inputs)


def images(specs, seed=0):
    """Return inputs like an application's own: floats between 0 and 1, bytes, or a sensor's ten bits."""
    random = np.random.default_rng(seed)
    highest = {"uint8": 256, "uint16": 1024}
    return [(random.random(x.shape) * highest.get(x.dtype.name, 1)).astype(x.dtype.numpy) for x in specs]
