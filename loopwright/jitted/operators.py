"""Pipelines as `torch.library` operators.

An operator is one pipeline, so its shapes are fixed. Its name ends in a digest of that pipeline and of its backward.
So names never collide, and what `torch.compile` keeps on disk, by name, is never taken for another function's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch.autograd import forward_ad

from loopwright.codegen.common.identifiers import identifier
from loopwright.ir.pipeline.pipeline import Pipeline
from loopwright.ir.pipeline.serialization import fingerprint
from loopwright.jitted.keys import is_plain_tensor
from loopwright.jitted.options import Options
from loopwright.jitted.runner import Runner
from loopwright.jitted.signature import FIRST_CALL, Gradients
from loopwright.support.errors import ArgumentError
from loopwright.support.file_cache import digest

_DIGEST_DIGITS: Final = 16
_LIBRARY: Final = torch.library.Library("loopwright", "FRAGMENT")
_operators: Final[dict[str, Operator]] = {}

_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled
_transforms, _jit_tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing


def is_watched(tensors: Sequence[Any]) -> bool:
    """Whether autograd, a mode or a transform must see a call on these plain tensors."""
    for tensor in tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            return True
    watchers: bool = _dispatch_modes() or _function_modes() or _transforms() or _jit_tracing()
    return watchers or bool(forward_ad._current_level >= 0)


def _needs_dispatcher(tensors: Sequence[Any]) -> bool:
    """Return whether a call must go through PyTorch's dispatcher. Autograd alone works without it, in half the time."""
    if torch.compiler.is_compiling() or _dispatch_modes() or _function_modes() or _transforms() or _jit_tracing():
        return True
    return not all(is_plain_tensor(type(x)) and torch._C._has_storage(x) and not x.is_meta for x in tensors)


def operator_for(pipeline: Pipeline, options: Options, gradients: Gradients | None) -> Operator:
    # The backward is registered now, because a graph from the disk may name it with no tracing.
    backward = operator_for(gradients.pipeline, gradients.options, None) if gradients else None
    wiring = gradients and backward and (backward.name, gradients.reads, gradients.of_inputs)
    name = f"{identifier(pipeline.name)}_{digest(fingerprint(pipeline), options.key, repr(wiring))[:_DIGEST_DIGITS]}"
    with FIRST_CALL:
        if name not in _operators:
            _operators[name] = Operator(name, pipeline, options, gradients, backward)
        return _operators[name]


class Operator:
    def __init__(
        self, name: str, pipeline: Pipeline, options: Options, gradients: Gradients | None, backward: Operator | None
    ) -> None:
        self.name, self._pipeline, self._options = name, pipeline, options
        self._gradients, self._backward = gradients, backward
        self._count = len(pipeline.outputs)
        self._expected = [(spec.shape, getattr(torch, spec.dtype.name)) for spec in pipeline.inputs.values()]
        self._runners: dict[object, Runner] = {}
        parameters = ", ".join(f"Tensor input{number}" for number in range(len(pipeline.inputs)))
        results = "Tensor" if self._count == 1 else f"({', '.join(['Tensor'] * self._count)})"
        _LIBRARY.define(f"{name}({parameters}) -> {results}", tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        self.overload = getattr(torch.ops.loopwright, name).default
        torch.library.register_fake(self.overload, self._fake, lib=_LIBRARY)
        torch.library.register_autograd(self.overload, self._differentiate, setup_context=self._save, lib=_LIBRARY)
        methods = {"forward": staticmethod(self._run_and_save), "backward": staticmethod(self._differentiate)}
        self._recorded: Any = type(name, (torch.autograd.Function,), methods)

    def __call__(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise ArgumentError("a jitted function has no forward-mode derivative, and was given a dual tensor")
        if _needs_dispatcher(tensors):
            results = self.overload(*tensors)
        else:
            results = self._recorded.apply(*tensors) if torch.is_grad_enabled() else self._run(*tensors)
        return (results,) if self._count == 1 else tuple(results)

    def _check(self, tensors: Sequence[Any]) -> None:
        for (name, spec), (shape, dtype), x in zip(self._pipeline.inputs.items(), self._expected, tensors, strict=True):
            if tuple(x.shape) != shape or x.dtype != dtype:
                raise ArgumentError(
                    f"argument {name!r} of the operator {self.name} must be {spec}, but is {x.dtype}{list(x.shape)}"
                )

    def _run(self, *tensors: Any) -> Any:
        key = tuple([(x.shape, x.dtype, x.device) for x in tensors])
        if (runner := self._runners.get(key)) is None:
            self._check(tensors)
            runner = self._runners[key] = Runner(self._pipeline, self._options, tensors)
        outputs = runner.run(tensors)
        return outputs[0] if self._count == 1 else outputs

    def _fake(self, *tensors: Any) -> Any:
        self._check(tensors)
        specs = self._pipeline.output_specs
        outputs = [tensors[0].new_empty(spec.shape, dtype=getattr(torch, spec.dtype.name)) for spec in specs]
        return outputs[0] if self._count == 1 else tuple(outputs)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        if self._gradients:
            known = [*([output] if self._count == 1 else output), *inputs]
            ctx.save_for_backward(*(known[n - self._count] for n in self._gradients.reads if n >= self._count))

    def _run_and_save(self, ctx: Any, *tensors: Any) -> Any:
        output = self._run(*tensors)
        self._save(ctx, tensors, output)
        return output

    def _differentiate(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        name, gradients = self._pipeline.name, self._gradients
        if gradients is None or self._backward is None:
            raise ArgumentError(
                f"a gradient must pass through {name}, which has no backward; attach one with @{name}.backward, or "
                "call it under torch.no_grad() or on detached tensors (a backward cannot itself have one)"
            )
        for position, argument in enumerate(self._pipeline.inputs):
            if ctx.needs_input_grad[position] and position not in gradients.of_inputs:
                raise ArgumentError(
                    f"argument {argument!r} of {name} requires a gradient, but {gradients.pipeline.name} returns None "
                    "for it; return one, or detach the argument"
                )
        results = self._backward([*(incoming[n] for n in gradients.reads if n < self._count), *ctx.saved_tensors])
        by_input = dict(zip(gradients.of_inputs, results, strict=True))
        return tuple(by_input.get(position) for position in range(len(self._expected)))
