"""The catalogue's second set of cases as a PyTorch user would write them, and their rivals.

A rival is a library kernel that computes a case but needs preparation, such as a block mask or sorted tokens. The
preparation is not timed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from attention_variants import VARIANTS
from cases import CASES, CONVOLUTION_GRADIENTS
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from loopwright.datasets.workloads import stencils
from loopwright.datasets.workloads.attention import SCORE_CAP, WINDOW
from loopwright.datasets.workloads.contractions import Convolution


class Prepared(NamedTuple):
    """A rival that is ready to run on one set of inputs."""

    call: Callable[[], torch.Tensor]
    arrange: Callable[[torch.Tensor], torch.Tensor] = lambda output: output
    """Puts the call's output in the case's own order and shape, to measure its error. It is not timed."""


def _library_attention(q, k, v, *, causal):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=k.shape[1] < q.shape[1])


def _on_backend(backend: SDPBackend, attend, *inputs) -> Prepared:
    def call():
        with sdpa_kernel(backend):
            return attend(*inputs)

    return Prepared(call)


def _causal(batch, head, query, key):
    return key <= query


def _in_window(batch, head, query, key):
    return (key <= query) & (key > query - WINDOW)


def _unchanged(score, batch, head, query, key):
    return score


def _alibi(score, batch, head, query, key):
    return score - torch.exp2(-0.5 * (head + 1)) * (query - key)


def _capped(score, batch, head, query, key):
    return torch.tanh(score / SCORE_CAP) * SCORE_CAP


def _for_flex(modify, is_visible):
    """Give a variant's two functions FlexAttention's parameters."""
    return (
        lambda score, batch, head, query, key: modify(torch, score, query, key),
        lambda batch, head, query, key: is_visible(query, key),
    )


def _modified_attention(modify, is_visible):
    """Return attention in plain operators, given FlexAttention's `score_mod` and `mask_mod`."""

    def attend(q, k, v):
        head = torch.arange(q.shape[1], device=q.device).view(-1, 1, 1)
        key = torch.arange(q.shape[2], device=q.device)
        where = None, head, key[:, None], key
        scores = modify((q @ k.mT).float() * q.shape[-1] ** -0.5, *where)
        return torch.where(is_visible(*where), scores, -torch.inf).softmax(-1).to(v.dtype) @ v

    return attend


def _flex(modify, is_visible, q, k, v) -> Prepared:
    mask = create_block_mask(is_visible, None, None, q.shape[2], k.shape[2], device=q.device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return Prepared(lambda: compiled(q, k, v, score_mod=modify, block_mask=mask))


def _gaussian_kernel_sum(targets, sources, weights):
    return ((targets[:, None] - sources).square().sum(2).neg().exp() * weights).sum(1)


def _layernorm_backward(upstream, x, weight):
    wide, upstream = x.float(), upstream.float()
    inverse_deviation = torch.rsqrt(wide.var(dim=1, correction=0, keepdim=True) + 1e-5)
    normed = (wide - wide.mean(dim=1, keepdim=True)) * inverse_deviation
    scaled = upstream * weight
    centred = scaled - scaled.mean(dim=1, keepdim=True) - normed * (scaled * normed).mean(dim=1, keepdim=True)
    return (centred * inverse_deviation).to(x.dtype), (upstream * normed).sum(dim=0), upstream.sum(dim=0)


def _dequantised(x, scales):
    blocks = x.float().view(scales.shape[0], -1, scales.shape[1], x.shape[1] // scales.shape[1])
    return (blocks * scales[:, None, :, None]).view(x.shape).bfloat16()


def _block_scaled_cublas(x, weight, x_scales, weight_scales) -> Prepared:
    column_major = x_scales.T.contiguous().T  # as cuBLAS wants the scales of 1 × 128 blocks
    return Prepared(lambda: torch._scaled_mm(x, weight.T, column_major, weight_scales.T, out_dtype=torch.bfloat16))


def _grouped_product(tokens, weights, experts) -> Prepared:
    """`_grouped_mm` takes the tokens sorted by expert, and the row at which each expert's tokens end."""
    order = experts.argsort()
    rows = tokens[order].flatten(0, 1)
    ends = (experts.bincount(minlength=len(weights)) * tokens.shape[1]).cumsum(0).to(torch.int32)
    return Prepared(
        call=lambda: torch._grouped_mm(rows, weights.mT, ends),
        arrange=lambda output: output.unflatten(0, tokens.shape[:2])[order.argsort()],
    )


def _convolution(layer: Convolution, x, filters, bias=None):
    """Convolve in one to three dimensions. With a bias, a ReLU follows."""
    channels = 1 if layer.channels_first else -1
    x, filters = x.movedim(channels, 1), filters.movedim(channels, 1)
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    y = convolve(x, filters, bias, *_geometry(layer, x, filters)).movedim(1, channels)
    return y if bias is None else y.relu()


def _geometry(layer: Convolution, x, filters) -> tuple:
    """Return PyTorch's stride, padding, dilation and groups, for arrays whose second axis is the channel."""
    padding = [((side - 1) * layer.dilation + 1) // 2 for side in filters.shape[2:]]
    return [layer.stride] * len(padding), padding, [layer.dilation] * len(padding), x.shape[1] // filters.shape[1]


def _fused_convolution(layer: Convolution, x, filters, bias) -> Prepared:
    channels = 1 if layer.channels_first else -1
    x, filters = x.movedim(channels, 1), filters.movedim(channels, 1)
    geometry = _geometry(layer, x, filters)
    return Prepared(lambda: torch.cudnn_convolution_relu(x, filters, bias, *geometry), lambda y: y.movedim(1, channels))


def _convolution_gradient(which: int, x, filters, upstream):
    """Return cuDNN's gradient of the images (0) or of the filters (1), with the channels last."""
    x, filters, upstream = (array.movedim(-1, 1) for array in (x, filters, upstream))
    *geometry, groups = _geometry(Convolution(), x, filters)
    wanted = [which == 0, which == 1, False]
    gradients = torch.ops.aten.convolution_backward(
        upstream, x, filters, None, *geometry, False, [0, 0], groups, wanted
    )
    return gradients[which].movedim(1, -1)


def _int8_weights(weight, scales):
    return weight.to(scales.dtype) * scales[:, None]


def _int4_weights(packed, scales):
    levels = torch.stack([packed & 15, packed >> 4], dim=-1).to(scales.dtype) - 8
    return (levels.view(*scales.shape, -1) * scales[..., None]).flatten(1)


def _unquantised(widen, x, *stored) -> Prepared:
    """Multiply by weights that were widened beforehand, which is faster than PyTorch's quantised products."""
    weight = widen(*stored)
    return Prepared(lambda: functional.linear(x, weight))


_CONVOLUTIONS = {
    name: case.function.__self__
    for name, case in CASES.items()
    if getattr(case.function, "__func__", None) is Convolution.with_bias_and_relu
}
_LIBRARY_ATTENTION = {
    "causal_attention": lambda q, k, v: _library_attention(q, k, v, causal=True),
    "grouped_attention": lambda q, k, v: _library_attention(q, k, v, causal=True),
    "encoder_attention": lambda q, k, v: _library_attention(q, k, v, causal=False),
    "decode_attention": lambda q, k, v: _library_attention(q, k, v, causal=False),
}
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash2": SDPBackend.FLASH_ATTENTION}
_MODIFIED_ATTENTION = {
    "window_attention": (_unchanged, _in_window),
    "alibi_attention": (_alibi, _causal),
    "capped_attention": (_capped, _causal),
    **{name: _for_flex(*functions) for name, functions in VARIANTS.items()},
}

PEERS = {
    **_LIBRARY_ATTENTION,
    **{name: _modified_attention(*functions) for name, functions in _MODIFIED_ATTENTION.items()},
    "matmul_softmax": lambda x, w: (x @ w).softmax(dim=1),
    "matmul_rmsnorm": lambda x, w, gain: functional.rms_norm(x @ w, gain.shape, gain, 1e-6),
    "linear_cross_entropy": lambda x, w, labels: functional.cross_entropy((x @ w.T).float(), labels, reduction="none"),
    "small_mlp": lambda x, up, down: functional.linear(functional.linear(x, up).relu(), down),
    "gaussian_kernel_sum": _gaussian_kernel_sum,
    **{name: partial(_convolution, layer) for name, layer in _CONVOLUTIONS.items()},
    **{name: partial(_convolution_gradient, which) for which, name in enumerate(CONVOLUTION_GRADIENTS)},
    "conv_nchw": lambda x, filters: functional.conv2d(x, filters),
    "max_pool": lambda x: functional.max_pool2d(x.movedim(3, 1), 3, 2).movedim(1, 3),
    "harris": stencils.harris,
    "blur_chain": stencils.blur_chain,
    "unsharp_mask": stencils.unsharp_mask,
    "layernorm_backward": _layernorm_backward,
    "batchnorm_relu": lambda x: functional.batch_norm(x, None, None, training=True).relu(),
    "int8_decode": lambda x, weight, scales: x @ weight.to(x.dtype).T * scales,
    "int4_decode": lambda x, packed, scales: x @ _int4_weights(packed, scales).T,
    "fp8_blocks": lambda x, w, x_scales, w_scales: _dequantised(x, x_scales) @ _dequantised(w, w_scales).T,
    "expert_product": lambda tokens, weights, experts: tokens @ weights[experts].mT,
}
"""Each case's function, which is timed eagerly and under `torch.compile`. The image filters use only slices and
arithmetic, so their NumPy functions are PyTorch functions too."""

RIVALS: dict[str, dict[str, Callable[..., Prepared]]] = {
    **{
        name: {label: partial(_on_backend, backend, attend) for label, backend in BACKENDS.items()}
        for name, attend in {**_LIBRARY_ATTENTION, "attention": functional.scaled_dot_product_attention}.items()
    },
    **{name: {"flex": partial(_flex, *functions)} for name, functions in _MODIFIED_ATTENTION.items()},
    **{name: {"cudnn": partial(_fused_convolution, layer)} for name, layer in _CONVOLUTIONS.items()},
    "int8_decode": {"unquantised": partial(_unquantised, _int8_weights)},
    "int4_decode": {"unquantised": partial(_unquantised, _int4_weights)},
    "fp8_blocks": {"cublas": _block_scaled_cublas},
    "expert_product": {"grouped": _grouped_product},
}
"""For each case that has rivals, a function by label that takes the inputs and prepares the call."""
