"""The catalogue's cases as a PyTorch user would write them, and the variants of PyTorch that we are timed against.

Run as a script, it compiles the named cases, which leaves them in Inductor's cache.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import torch
from torch.nn import functional

from loopwright.datasets.workloads import CATALOGUE


def _add_rmsnorm(x, residual, weight):
    total = x + residual
    return total, functional.rms_norm(total, weight.shape, weight, 1e-6)


def _capped_causal_attention(q, k, v):
    position = torch.arange(q.shape[-2], device=q.device)
    scores = torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / 30) * 30
    return scores.masked_fill(position > position[:, None], -torch.inf).softmax(-1) @ v


_UNIT_SCALE = torch.ones((), device="cuda")
_BY_LIBRARY = {
    **dict.fromkeys(
        [
            "sgemm_4096",
            "sgemm_4092",
            "sgemm_1024",
            "sgemm_deep",
            "bf16_4096",
            "bf16_8192",
            "f16_ragged",
            "bf16_batched",
        ],
        torch.matmul,
    ),
    **dict.fromkeys(["bf16_decode", "tf32_4096"], functional.linear),
    "fp8_8192": lambda a, w: torch._scaled_mm(a, w.T, _UNIT_SCALE, _UNIT_SCALE, out_dtype=torch.bfloat16),
    "attention": functional.scaled_dot_product_attention,
}
"""Cases that are one call of cuBLAS or of a fused kernel, which compiling does not change."""

_COMPILED = {
    "row_sum": lambda x: x.sum(dim=1),
    "col_sum": lambda x: x.sum(dim=0),
    "full_sum": lambda x: x.sum(),
    "short_rows": lambda x: x.sum(dim=1),
    "long_rows": lambda x: x.sum(dim=1),
    "channel_sum": lambda x: x.sum(dim=(0, 2)),
    "channel_var_mean": lambda x: torch.var_mean(x, dim=(0, 2), correction=0),
    "row_and_col_sum": lambda x: (x.sum(dim=1), x.sum(dim=0)),
    "row_argmax": lambda x: x.argmax(dim=1),
    "softmax_f32": lambda x: x.softmax(dim=1),
    "softmax_long": lambda x: x.softmax(dim=1),
    "layernorm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    "add_rmsnorm": _add_rmsnorm,
    "cross_entropy": lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
    "row_cumsum": lambda x: x.cumsum(dim=1),
    "full_cumsum": lambda x: x.cumsum(dim=0),
    "min_plus": lambda a, b: (a[:, :, None] + b).amin(dim=1),
    "linear_gelu": lambda x, weight, bias: functional.gelu(functional.linear(x, weight, bias), approximate="tanh"),
    "swiglu": lambda x, gate, up: functional.silu(x @ gate.T) * (x @ up.T),
    "nearest_centroid": lambda x, c: (c.float().square().sum(dim=1) - 2 * (x @ c.T).float()).argmin(dim=1),
    "capped_causal_attention": _capped_causal_attention,
}


def draw(name: str) -> list[torch.Tensor]:
    """Standard normal inputs. An integer input holds column numbers of the first."""
    specs = CATALOGUE[name].inputs
    return [
        torch.randn(spec.shape, device="cuda").to(getattr(torch, spec.dtype.name))
        if spec.dtype.is_float
        else torch.randint(specs[0].shape[-1], spec.shape, device="cuda")
        for spec in specs
    ]


def variants(name: str) -> dict[str, Callable[..., object]]:
    torch.backends.cuda.matmul.allow_tf32 = "tf32" in CATALOGUE[name].allow
    if name in _BY_LIBRARY:
        return {"eager": _BY_LIBRARY[name]}
    torch._dynamo.reset()
    function, tuning = _COMPILED[name], {"max_autotune": True, "coordinate_descent_tuning": True}
    return {
        "eager": function,
        "compile": torch.compile(function, dynamic=False),
        "tuned": torch.compile(lambda *inputs: function(*inputs), dynamic=False, options=tuning),
    }


if __name__ == "__main__":
    for case in sys.argv[1:]:
        inputs = draw(case)
        for label, variant in variants(case).items():
            if label != "eager":
                variant(*inputs)
    torch.cuda.synchronize()
