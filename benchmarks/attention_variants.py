"""Variants of attention that no rule was designed for.

Each is a change to the scores and a condition on the positions, which both NumPy and PyTorch can evaluate.
"""

from __future__ import annotations

import numpy as np

from loopwright.datasets.workloads.layers import softmax

IMAGE_SIDE, NEIGHBOURS = 64, 6
CHUNK = 1024
DILATION, DILATED_SPAN = 4, 2048


def _unchanged(xp, score, query, key):
    return score


def _causal(query, key):
    return key <= query


def _in_neighbourhood(query, key):
    down, across = query // IMAGE_SIDE - key // IMAGE_SIDE, query % IMAGE_SIDE - key % IMAGE_SIDE
    return (abs(down) <= NEIGHBOURS) & (abs(across) <= NEIGHBOURS)


def _as_float(xp, x):
    return x.astype(np.float32) if xp is np else x.float()


VARIANTS = {
    "neighbourhood_attention": (_unchanged, _in_neighbourhood),
    "chunked_attention": (_unchanged, lambda query, key: (key <= query) & (key // CHUNK == query // CHUNK)),
    "dilated_attention": (
        _unchanged,
        lambda query, key: (key <= query) & (query - key < DILATED_SPAN) & ((query - key) % DILATION == 0),
    ),
    "length_scaled_attention": (lambda xp, score, query, key: score * xp.log(_as_float(xp, query) + 2) / 4, _causal),
    "log_decay_attention": (lambda xp, score, query, key: score - xp.log1p(_as_float(xp, abs(query - key))), _causal),
}


def in_numpy(modify, is_visible):
    def attend(q, k, v):
        key = np.arange(q.shape[2], like=q)
        scores = modify(np, (q @ k.mT).astype(np.float32) * q.shape[-1] ** -0.5, key[:, None], key)
        return softmax(np.where(is_visible(key[:, None], key), scores, -np.inf)).astype(v.dtype) @ v

    return attend
