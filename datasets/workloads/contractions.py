"""Products whose operands are read through a window or a conversion, as plain NumPy functions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


@dataclass(frozen=True)
class Convolution:
    """A convolution in one to three dimensions, padded with half a window of zeros on each side.

    Images are (batch, *space, channel), and filters (filter, *window, channel). With `channels_first`, the channel is
    the second axis of both. Filters with fewer channels than the images make groups.
    """

    stride: int = 1
    dilation: int = 1
    channels_first: bool = False

    def plain(self, x: Any, filters: Any) -> Any:
        if self.channels_first:
            x, filters = np.moveaxis(x, 1, -1), np.moveaxis(filters, 1, -1)
        rank, groups = x.ndim - 2, x.shape[-1] // filters.shape[-1]
        spans = tuple((side - 1) * self.dilation + 1 for side in filters.shape[1:-1])
        x = np.pad(x, [(0, 0), *((span // 2, span // 2) for span in spans), (0, 0)])
        windows = sliding_window_view(x.reshape(*x.shape[:-1], groups, -1), spans, axis=tuple(range(1, 1 + rank)))
        places, taps = (slice(None, None, self.stride),) * rank, (slice(None, None, self.dilation),) * rank
        space, window = "dhw"[-rank:], "trs"[-rank:]
        y = np.einsum(
            f"n{space}gc{window},gk{window}c->n{space}gk",
            windows[:, *places, :, :, *taps],
            filters.reshape(groups, -1, *filters.shape[1:]),
        )
        y = y.reshape(*y.shape[:-2], -1)
        return np.moveaxis(y, -1, 1) if self.channels_first else y

    def with_bias_and_relu(self, x: Any, filters: Any, bias: Any) -> Any:
        bias = bias.reshape(-1, *[1] * (x.ndim - 2)) if self.channels_first else bias
        return np.maximum(self.plain(x, filters) + bias, 0)


def int8_linear(x: Any, weight: Any, scales: Any) -> Any:
    """Multiply by int8 weights, which have a scale for each output."""
    return x @ weight.astype(x.dtype).T * scales


def int4_linear(x: Any, packed: Any, scales: Any) -> Any:
    """Multiply by 4-bit weights, two to a byte with the low one first. Each group of a row's weights has a scale."""
    levels = np.stack([packed & 15, packed >> 4], axis=-1).astype(x.dtype) - 8
    weight = levels.reshape(*scales.shape, -1) * scales[..., None]
    return x @ weight.reshape(len(packed), -1).T


def int4_halves_linear(x: Any, packed: Any, scales: Any) -> Any:
    """Multiply by 4-bit weights. A group's first half is in the low bits of its bytes, and its second in the high."""
    groups = packed.reshape(*scales.shape, -1)
    levels = np.concatenate([groups & 15, groups >> 4], axis=-1).astype(x.dtype) - 8
    return x @ (levels * scales[..., None]).reshape(len(packed), -1).T


def dequantised_linear(x: Any, weight: Any, x_scales: Any, scales: Any) -> Any:
    """Multiply int8 activations by int8 weights, after each row of both was scaled back to floats."""
    return (x.astype(scales.dtype) * x_scales[:, None]) @ (weight.astype(scales.dtype) * scales[:, None]).T


def integer_linear(x: Any, weight: Any) -> Any:
    return x.astype(np.int32) @ weight.astype(np.int32).T
