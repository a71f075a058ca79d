"""The formats, and how a search keeps to what each can express."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Final

from loopwright.exports.common.request import Request
from loopwright.ir.hardware.target import TARGETS, ShaderTarget, Target, plain_name
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.search.rule_sets.named import DEFAULT_RULES, RulesLike
from loopwright.support.errors import ArgumentError, ExportError, unknown


@dataclass(frozen=True)
class Format:
    about: str
    folder: str
    rules: str | None = None
    target: str | None = None
    """The default target of a search for this format. None stands for any CUDA card."""
    takes_any_target: bool = False
    takes_ranges: bool = False

    def check_sizes(self, pipeline: Pipeline) -> None:
        if pipeline.is_ranged and not self.takes_ranges:
            others = ", ".join(name for name, each in FORMATS.items() if each.takes_ranges)
            raise ExportError(
                f"the {self.folder.replace('_', '-')} format has fixed shapes, and {pipeline.name} has a range of "
                f"sizes; choose them with schedule.at or pipeline.at, or take one of the formats {others}"
            )

    def files(self, request: Request) -> dict[str, str]:
        """Return each file's text by its name. Nothing is written, and the format's consumer need not be installed."""
        self.check_sizes(request.schedule.pipeline)
        files: dict[str, str] = importlib.import_module(f"loopwright.exports.{self.folder}.files").files(request)
        return files

    def narrowed(self, rules: RulesLike, target: str | Target | None) -> tuple[RulesLike, str | Target | None]:
        """Return the rules and the target of a search for this format, given those that were asked for."""
        if self.rules and rules not in (DEFAULT_RULES, self.rules):
            raise ArgumentError(f"a search for {self.rules} has rules of its own, and cannot take {rules!r} as well")
        if target is not None and not self.takes_any_target and _language(target) != _language(self.target):
            wanted = f"the target {self.target}" if self.target else "a CUDA card as its target"
            raise ArgumentError(f"a search for this format needs {wanted}, not {getattr(target, 'name', target)!r}")
        return self.rules or rules, self.target if target is None else target


def _language(target: str | Target | None) -> str:
    known = target if isinstance(target, Target) else TARGETS.get(plain_name(target))
    return known.language if isinstance(known, ShaderTarget) else "cuda"


FORMATS: Final = {
    "cuda": Format("CUDA with a C header, a CMake file and a self-check", "cuda", takes_ranges=True),
    "torch": Format("a module that needs only PyTorch and NVRTC", "torch", takes_ranges=True),
    "halide": Format("the algorithm and its schedule, in Python and as a C++ generator", "halide", rules="halide"),
    "triton": Format("a Triton kernel", "triton", rules="triton", takes_ranges=True),
    "kernel-tuner": Format(
        "a Kernel Tuner script, and the records as its cache and as T4", "kernel_tuner", takes_any_target=True
    ),
    "wgsl": Format("a WebGPU shader, a JavaScript module and a page", "wgsl", target="browser"),
    "hlsl": Format("compute shaders for Shader Model 5.0", "hlsl", target="d3d11"),
}


def as_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ArgumentError(unknown("format", name, FORMATS))
    return FORMATS[name]
