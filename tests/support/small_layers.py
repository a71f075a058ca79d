"""The catalogue's second and third sets of cases at sizes that a CPU runs quickly."""

from dataclasses import replace

from loopwright.datasets.workloads.catalogue import LAYERS, PROGRAMS

_HEADS = [(1, 2, 24, 16)] * 3
_SHAPES = {
    "causal_attention": _HEADS,
    "grouped_attention": [(2, 4, 16, 16), (2, 2, 16, 16), (2, 2, 16, 16)],
    "encoder_attention": _HEADS,
    "decode_attention": [(2, 4, 1, 16), (2, 2, 40, 16), (2, 2, 40, 16)],
    "window_attention": _HEADS,
    "alibi_attention": _HEADS,
    "capped_attention": _HEADS,
    "matmul_softmax": [(40, 32), (32, 16)],
    "matmul_rmsnorm": [(40, 32), (32, 16), (16,)],
    "linear_cross_entropy": [(24, 32), (50, 32), (24,)],
    "small_mlp": [(40, 16), (32, 16), (16, 32)],
    "gaussian_kernel_sum": [(40, 3), (50, 3), (50,)],
    "conv_56": [(2, 6, 7, 8), (16, 3, 3, 8), (16,)],
    "conv_14": [(3, 4, 4, 16), (8, 3, 3, 16), (8,)],
    "conv_strided": [(2, 8, 9, 8), (16, 3, 3, 8), (16,)],
    "conv_stem": [(2, 12, 12, 3), (8, 7, 7, 3), (8,)],
    "conv_depthwise": [(2, 8, 9, 6), (6, 7, 7, 1), (6,)],
    "conv_nchw": [(2, 4, 8, 9), (8, 4, 3, 3)],
    "max_pool": [(2, 10, 12, 8)],
    "harris": [(20, 24)],
    "blur_chain": [(28, 36)],
    "unsharp_mask": [(3, 14, 20)],
    "layernorm_backward": [(24, 64), (24, 64), (64,)],
    "batchnorm_relu": [(4, 6, 5, 8)],
    "int8_decode": [(4, 64), (24, 64), (24,)],
    "int4_decode": [(4, 64), (24, 32), (24, 2)],
    "fp8_blocks": [(8, 32), (32, 32), (8, 2), (2, 2)],
    "expert_product": [(6, 8, 16), (3, 24, 16), (6,)],
    "histogram": [(5000,)],
    "embedding_backward": [(40, 1), (40,)],
    "top_k": [(12, 300)],
    "rope": [(2, 3, 20, 16), (20, 16), (20, 16)],
    "rope_transposed": [(2, 3, 20, 16), (20, 16), (20, 16)],
    "adamw": [(1000,)] * 4 + [()],
    "cache_append": [(30, 64), (64,), ()],
    "layernorm_training": [(24, 64), (64,), (64,)],
    "cross_entropy_training": [(24, 50), (24,)],
}
SMALL_INPUTS = {
    name: [replace(spec, shape=shape) for spec, shape in zip(case.inputs, _SHAPES[name], strict=True)]
    for name, case in (LAYERS | PROGRAMS).items()
}
SMALL_INPUTS["rope_transposed"][0] = replace(SMALL_INPUTS["rope"][0], strides=(20 * 3 * 16, 16, 3 * 16, 1))
