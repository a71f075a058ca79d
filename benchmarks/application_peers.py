"""The applications in PyTorch. Most are their NumPy functions, operation for operation.

Those for which PyTorch has a library call use it. uint16 is held as int16, which gives the same bits on ten-bit inputs.
"""

from __future__ import annotations

from threading import Lock

import torch
from numpy_on_torch import on_tensors
from torch._higher_order_ops import associative_scan
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from loopwright.datasets.workloads.applications import APPLICATIONS, filters, layers


def conv_layer(x, weights, bias):
    return (functional.conv2d(x.permute(0, 3, 1, 2), weights.permute(3, 0, 1, 2), bias).relu().permute(0, 2, 3, 1),)


def depthwise_separable(x, depthwise, pointwise, bias):
    weights = depthwise.permute(2, 0, 1)[:, None]
    filtered = functional.conv2d(x.permute(0, 3, 1, 2), weights, padding=1, groups=len(weights))
    return ((filtered.permute(0, 2, 3, 1) @ pointwise + bias).relu(),)


def warp(images, flow):
    height, width = images.shape[2:]
    down = (torch.arange(height, device=flow.device)[:, None] + flow[:, 0]) * (2 / (height - 1)) - 1
    across = (torch.arange(width, device=flow.device) + flow[:, 1]) * (2 / (width - 1)) - 1
    return (functional.grid_sample(images, torch.stack([across, down], -1), "bilinear", "border", True),)


def iir_blur(image, alpha=0.1):
    def combine(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    for axis in (1, 1, 2, 2):
        is_first = (torch.arange(image.shape[axis], device=image.device) == 0).reshape(-1, *[1] * (2 - axis))
        terms = torch.full_like(image, 1 - alpha), torch.where(is_first, image, alpha * image)
        mode = "pointwise" if image.is_cuda else "generic"
        image = associative_scan(combine, terms, axis, combine_mode=mode)[1].flip(axis)
    return (image,)


BY_HAND = {layers.conv_layer: conv_layer, layers.depthwise_separable: depthwise_separable, layers.warp: warp}


def in_torch(case, tensors):
    """Return a function of an application's inputs that `torch.compile` takes whole."""
    if case.function is filters.iir_blur:
        return iir_blur
    forward = BY_HAND.get(case.function) or on_tensors(case.function)

    def backward(*arguments):
        *inputs, seed = arguments
        return torch.func.vjp(forward, *inputs)[1]((seed,))

    return make_fx(backward if case.with_gradients else forward, tracing_mode="fake")(*tensors)


def autotune_under(card: Lock) -> None:
    """Have Inductor hold a lock while it times a kernel's configurations, as the rivals do in their race."""
    autotune = CachingAutotuner.autotune_to_one_config

    def alone(*arguments, **options):
        with card:
            return autotune(*arguments, **options)

    CachingAutotuner.autotune_to_one_config = alone


def compiled(name: str, arrays: list):
    """Return an application under `torch.compile`, as a function of CuPy's arrays. Products keep all of float32."""
    import cupy

    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    shared = {}

    def tensor(array):
        if array.data.ptr not in shared:
            shared[array.data.ptr] = torch.from_dlpack(array.view("int16") if array.dtype == "uint16" else array)
        return shared[array.data.ptr]

    function = torch.compile(in_torch(APPLICATIONS[name], [*map(tensor, arrays)]), fullgraph=True, dynamic=False)

    def call(*inputs):
        results = (cupy.from_dlpack(result) for result in function(*map(tensor, inputs)))
        return tuple(result.view("uint16") if result.dtype == "int16" else result for result in results)

    return call
