"""The cases as a PyTorch user would write them, and the variants of PyTorch that we are timed against.

Run as a script, it compiles the named cases, which leaves them in Inductor's cache.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

import layer_peers
import program_peers
import torch
from cases import CASES, SWEEPS, pipeline_of
from numpy_on_torch import as_torch
from torch.nn import functional


def _add_rmsnorm(x, residual, weight):
    total = x + residual
    return total, functional.rms_norm(total, weight.shape, weight, 1e-6)


def _capped_causal_attention(q, k, v):
    position = torch.arange(q.shape[-2], device=q.device)
    scores = torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / 30) * 30
    return scores.masked_fill(position > position[:, None], -torch.inf).softmax(-1) @ v


def _distillation_loss(teacher, student):
    return functional.kl_div(student.log_softmax(1), teacher.log_softmax(1), reduction="none", log_target=True).sum(1)


def _block_quantise(x):
    blocks = x.view(x.shape[0], -1, 128).float()
    scale = blocks.abs().amax(2).clamp(min=1e-6) / 448
    return (blocks / scale[..., None]).to(torch.float8_e4m3fn).view(x.shape), scale


def _volume_rendering(density, step, colour):
    thickness = (density * step).abs() * 0.05
    weights = (thickness - thickness.cumsum(1)).exp() * (1 - (-thickness).exp())
    return (weights[..., None] * colour).sum(1)


_unit_scale = functools.cache(lambda: torch.ones((), device="cuda"))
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
    "fp8_8192": lambda a, w: torch._scaled_mm(a, w.T, _unit_scale(), _unit_scale(), out_dtype=torch.bfloat16),
    "attention": functional.scaled_dot_product_attention,
    **program_peers.BY_LIBRARY,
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
    "group_norm_silu": lambda x, weight, bias: functional.silu(functional.group_norm(x, 32, weight, bias)),
    "distillation_loss": _distillation_loss,
    "block_quantise": _block_quantise,
    "volume_rendering": _volume_rendering,
    "relu_max_pool": lambda x: functional.max_pool2d(x.relu(), 3, 2),
    "embedding_bag": lambda table, indices, weights: (table[indices] * weights[..., None]).sum(1),
}
_EAGER = {"embedding_bag": lambda table, at, w: functional.embedding_bag(at, table, mode="sum", per_sample_weights=w)}
"""The cases in which one eager operator is faster than the expression that compiles best."""
_INDEXING_WEIGHTS = ("linear_cross_entropy", "expert_product")
"""The cases whose integer input indexes the first axis of their second input."""


def draw(name: str, specs=None, device: str = "cuda") -> list[torch.Tensor]:
    """Return standard normal inputs for a case's pipeline, at its own sizes or at those of `specs`, with their strides.

    Quantised weights hold any bits. Another integer input holds valid indices: of the weights, or else of the first
    input's longest axis.
    """
    specs = specs or list(pipeline_of(name).inputs.values())
    index_bound = specs[1].shape[0] if name in _INDEXING_WEIGHTS else max(specs[0].shape, default=1)
    if name in program_peers.INDEX_BOUNDS:
        index_bound = program_peers.INDEX_BOUNDS[name](specs)

    def drawn(spec) -> torch.Tensor:
        dtype, shape = getattr(torch, spec.dtype.name), spec.storage.shape
        if spec.dtype.is_float:
            storage = torch.randn(shape, device=device).to(dtype)
        elif CASES[name].group == "quantised":
            storage = torch.randint(256, shape, device=device, dtype=torch.uint8).view(dtype)
        else:
            storage = torch.randint(index_bound, shape, device=device, dtype=dtype)
        return storage.as_strided(spec.shape, spec.strides) if spec.strides else storage

    inputs = list(map(drawn, specs))
    program_peers.put_in_domain(name, inputs)
    return inputs


def variants(name: str, inputs: list[torch.Tensor]) -> dict[str, Callable[..., object]]:
    """Return the PyTorch functions that a case is timed against, by label, and set PyTorch's options for them."""
    case = CASES[name]
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = "tf32" in case.allow
    torch.backends.cudnn.benchmark = True
    if case.group in ("shapes", "pinned"):
        return {"eager": functional.linear if name.endswith("linear") else torch.matmul}
    if case.group == "convolutions":
        return {"eager": layer_peers.PEERS[name]}
    if name in _BY_LIBRARY:
        return {"eager": _BY_LIBRARY[name]}
    torch._dynamo.reset()
    if function := program_peers.PEERS.get(name):
        found = {"eager": function, "compile": torch.compile(function, dynamic=False)}
        return {label: program_peers.with_gradients(x) for label, x in found.items()} if case.with_gradients else found
    if case.group in SWEEPS or name in layer_peers.PEERS:
        function = layer_peers.PEERS.get(name) or _COMPILED[SWEEPS[case.group]]
        return {"eager": function, "compile": torch.compile(function, dynamic=False)}
    function = as_torch(case.function, inputs) if case.group == "random" else _COMPILED[name]
    tuning = {"max_autotune": True, "coordinate_descent_tuning": True}
    return {
        "eager": _EAGER.get(name, function),
        "compile": torch.compile(function, dynamic=False),
        "tuned": torch.compile(lambda *inputs: function(*inputs), dynamic=False, options=tuning),
    }


def is_compiled(name: str) -> bool:
    return name not in _BY_LIBRARY and CASES[name].group not in ("shapes", "pinned", "convolutions")


if __name__ == "__main__":
    for case in sys.argv[1:]:
        inputs = draw(case)
        for label, variant in variants(case, inputs).items():
            if label != "eager":
                variant(*inputs)
        for prepare in layer_peers.RIVALS.get(case, {}).values():
            prepare(*inputs).call()
    torch.cuda.synchronize()
