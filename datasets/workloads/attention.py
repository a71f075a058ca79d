"""Attention and its variants as plain NumPy functions. The axes are batch, head, position and feature."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from loopwright.datasets.workloads.layers import attention, softmax

WINDOW: Final = 1024
"""How many positions a query of `window_attention` sees, its own included."""
SCORE_CAP: Final = 30
"""`capped_attention` squeezes its scores to below this magnitude."""


def _scores(q: Any, k: Any) -> Any:
    return q @ k.mT * q.shape[-1] ** -0.5


def _distances(q: Any) -> Any:
    """Return how far each key (a column) lies before each query (a row). It is negative for a key in the future."""
    position = np.arange(q.shape[-2], like=q)
    return position[:, None] - position


def causal_attention(q: Any, k: Any, v: Any) -> Any:
    return softmax(np.where(_distances(q) >= 0, _scores(q, k), -np.inf)) @ v


def _by_groups(attend: Any, q: Any, k: Any, v: Any) -> Any:
    """Let each head of the keys and values serve a group of consecutive query heads."""
    batch, _, length, features = q.shape
    groups = q.reshape(batch, k.shape[1], -1, length, features)
    return attend(groups, k[:, :, None], v[:, :, None]).reshape(q.shape)


def grouped_attention(q: Any, k: Any, v: Any) -> Any:
    return _by_groups(causal_attention, q, k, v)


def decode_attention(q: Any, k: Any, v: Any) -> Any:
    return _by_groups(attention, q, k, v)


def window_attention(q: Any, k: Any, v: Any) -> Any:
    distances = _distances(q)
    return softmax(np.where((distances >= 0) & (distances < WINDOW), _scores(q, k), -np.inf)) @ v


def alibi_attention(q: Any, k: Any, v: Any) -> Any:
    """Causal attention whose scores fall with distance, at a slope of 2 ** -((h + 1) / 2) for head h."""
    slopes = np.exp2(-0.5 * (np.arange(q.shape[1], like=q) + 1).astype(np.float32))
    distances = _distances(q)
    scores = _scores(q, k) - slopes[:, None, None] * distances.astype(np.float32)
    return softmax(np.where(distances >= 0, scores, -np.inf)).astype(v.dtype) @ v


def capped_attention(q: Any, k: Any, v: Any) -> Any:
    """Causal attention whose scores are capped by tanh, in float32."""
    scores = SCORE_CAP * np.tanh(_scores(q, k).astype(np.float32) / SCORE_CAP)
    return softmax(np.where(_distances(q) >= 0, scores, -np.inf)).astype(v.dtype) @ v
