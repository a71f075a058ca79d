"""The function that PyTorch's entry point names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from loopwright.backend import operator  # noqa: F401  (a graph from Inductor's cache calls it, with no pass)
from loopwright.backend.rewriting import rewrite
from loopwright.backend.settings import NAMES, Settings
from loopwright.codegen.cuda.nvrtc import compiler_version
from loopwright.support.errors import ArgumentError, unknown
from loopwright.support.file_cache import digest
from loopwright.support.version import VERSION

_HOOK: Final = "post_grad_custom_pre_pass"


class _Pass(CustomGraphPass):  # type: ignore[misc]
    """Runs the user's own passes, and then ours. Inductor's patterns and fusions come later."""

    def __init__(self, settings: Settings, patches: Mapping[str, Any], earlier: Sequence[Any]) -> None:
        self._settings, self._patches, self._earlier = settings, patches, earlier

    def __call__(self, graph: torch.fx.Graph) -> None:
        for other in self._earlier:
            other(graph)
        # Inductor also passes the bodies of cond, loops and FlexAttention, whose operators and strides it prescribes.
        if "user_visible_output_idxs" in graph.output_node().meta:
            rewrite(graph, self._settings, self._patches)

    def uuid(self) -> str | None:
        """Return the pass's part of the key of Inductor's cache. None makes it run, so that it can explain itself."""
        others = [other.uuid() if isinstance(other, CustomGraphPass) else None for other in self._earlier]
        if self._settings.explain or None in others:
            return None
        precision = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
        return digest(VERSION, compiler_version(), self._settings.key, repr((others, precision)))

    def __deepcopy__(self, memo: object) -> _Pass:
        """Inductor copies its settings, and a copy would explain itself to a copy of the user's function."""
        return self


class _Backend:
    __name__ = "loopwright"

    def __call__(
        self,
        graph: torch.fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """Compile one of Dynamo's graphs. The mode, and every option that is not ours, are Inductor's."""
        settings = Settings.among(options or {})
        others = {name: value for name, value in (options or {}).items() if name not in NAMES}
        known = config.get_config_copy()
        for name in (name for name in others if name.replace("-", "_") not in known):
            raise ArgumentError(f"{unknown('option', name, NAMES)}, or any of Inductor's")
        inductor = torch._TorchCompileInductorWrapper(mode, others, None)
        earlier = inductor.config.pop(_HOOK, getattr(config, _HOOK))
        earlier = earlier if isinstance(earlier, list | tuple) else [earlier] if earlier else []
        inductor.config[_HOOK] = _Pass(settings, dict(inductor.config), earlier)
        compiled: Callable[..., Any] = inductor(graph, inputs)
        return compiled

    def reset(self) -> None:
        """Drop the CUDA graphs. `torch.compiler.reset` calls this."""
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


compile_graph: Final = _Backend()
