"""The applications whose spaces are composed of kernels, each with the decisions that are free in it."""

from __future__ import annotations

from typing import Final

from loopwright.datasets.records.record import Choice

KERNEL_CHOICES: Final[dict[str, dict[str, tuple[Choice, ...]]]] = {
    "default": {"*.vector": (1, 2, 4), "*.rows": (1, 2, 8), "*.warps": (2, 8), "*.row_warps": (4, 16)},
    "anderson2021": {"*.serial_*": (1, 2), "*.threads_j": (32, 64)},
    "li2018": {},
}
"""Under each set of rules, the choices that a kernel's decisions keep beside their defaults. The rest take defaults."""

GROUPED_STAGES: Final = {
    "harris_corners": ("add", "add_2", "add_3", "multiply_3", "multiply_4", "multiply_5"),
    "stencil_chain": ("add_25", "add_26", "add_27", "add_28", "add_29", "add_30", "add_31"),
    "camera_pipe": ("astype", "maximum", "where", "where_2", "minimum", "astype_2"),
    "bilateral_grid": ("sum", "add_2", "add_3", "add_4", "multiply", "minimum_2", "add_5", "subtract"),
    "lens_blur": ("concatenate", "divide", "add_12", "add_13", "add_14", "pad_16", "max"),
    "local_laplacian": ("add", "add_2", "divide_2", "divide_3", "pad_2", "pad_27", "add_22", "add_24"),
    "interpolate": ("concatenate", "divide", "pad_2", "divide_3", "pad_17", "add_8", "pad_18"),
    "bilateral_slice_gradient": (
        "concatenate",
        "concatenate_2",
        "multiply",
        "multiply_2",
        "sum",
        "grad_sum",
        "grad_multiply",
    ),
}
"""The stages of each application whose homes are free. They are its largest, or the last of a chain of equals."""


def grouping_choices(application: str) -> dict[str, tuple[Choice, ...]]:
    """Return the free decisions that say whether a stage is inlined, computed in its readers' kernel, or stored."""
    choices: dict[str, tuple[Choice, ...]] = {"inline": (True, False), "in_reader": (True, False)}
    choices["place"] = ("root", "block")
    return {f"{stage}.{name}": kept for stage in GROUPED_STAGES[application] for name, kept in choices.items()}
