"""The functions of `library/` that a shader calls.

WGSL promises little of its own functions: `sin` may be off by 2⁻¹¹, and NaN need not survive `max`. Ours give NumPy's
results to a few units in the last place. They keep to the part of WGSL that `hlsl.respelled` knows.
"""

from __future__ import annotations

import functools
import re
from importlib import resources


@functools.cache
def _definitions() -> dict[str, str]:
    files = (resources.files(__package__) / "library").iterdir()
    texts = (file.read_text(encoding="ascii") for file in files if file.name.endswith(".wgsl"))
    found = (re.finditer(r"^fn (lw_\w+)(?:.*\}$|(?s:.*?)^\}$)", text, re.MULTILINE) for text in texts)
    return {match[1]: match[0] for matches in found for match in matches}


def support_for(code: str) -> list[str]:
    """Return the library functions that `code` needs, each after those that it calls, as HLSL requires."""
    definitions, needed = _definitions(), dict[str, str]()

    def visit(text: str) -> None:
        for name in dict.fromkeys(re.findall(r"\blw_\w+", text)):
            if name in definitions and name not in needed and definitions[name] is not text:
                visit(definitions[name])
                needed[name] = definitions[name]

    visit(code)
    return list(needed.values())
