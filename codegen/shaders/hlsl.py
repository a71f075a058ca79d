"""HLSL's own part, within Shader Model 5.0: raw buffers, group-shared arrays, and its spelling of all the rest."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Final

from loopwright.codegen.shaders.forms import Form
from loopwright.codegen.shaders.printer import Printer
from loopwright.ir.algebra.index import Index
from loopwright.ir.hardware.target import WORD_BYTES

PRELUDE: Final = """#define lw_select(no, yes, test) ((test) ? (yes) : (no))
static uint lw_zero;  // known only at run time, which keeps a compiler from applying algebra to floats"""
_SCALARS: Final = {"f32": "float", "i32": "int", "u32": "uint"}
_WORDS: Final = {
    **_SCALARS,
    **{f"bitcast<{name}>": f"as{own}" for name, own in _SCALARS.items()},
    **{f"vec{n}<{name}>": f"{own}{n}" for name, own in _SCALARS.items() for n in (2, 4)},
    "select": "lw_select", "fma": "mad", "firstLeadingBit": "firstbithigh", "unpack2x16float": "f16tof32",
    "workgroupBarrier": "GroupMemoryBarrierWithGroupSync", "for": "[loop] for",
}  # fmt: skip
_ANY_WORD: Final = "|".join(rf"{word}\b" if word[-1].isalnum() else word for word in _WORDS)
_REWRITES: Final = (
    (r" *//.*\n", ""),
    (rf"\b(?:{_ANY_WORD})", lambda found: _WORDS[found[0]]),
    (r"\bfn (\w+\(.*\)) -> (\w+)", r"\2 \1"),
    (r"(?:\b(?:let|var) |(?<=\()|(?<=, ))(\w+): (\w+)", r"\2 \1"),
)


def respelled(wgsl: str) -> str:
    """Translate the subset of WGSL that `Printer` and the library write. There, the languages differ only in words."""
    for pattern, replacement in _REWRITES:
        wgsl = re.sub(pattern, replacement, wgsl)
    return wgsl


def _is_in_vectors(form: Form) -> bool:
    """Return whether a shared array is declared as vectors. FXC cannot write to a component that a variable picks."""
    return form.unit > 1 and not form.is_split


class HlslPrinter(Printer):
    def declaration(self, form: Form) -> str:
        if form.is_shared:
            kind, unit = (f"vec{form.unit}<{form.scalar}>", form.unit) if _is_in_vectors(form) else (form.scalar, 1)
            return self.array(form.name, kind, form.words // unit)
        kind, letter = ("RWByteAddressBuffer", "u") if form.is_written else ("ByteAddressBuffer", "t")
        return f"{kind} {form.name} : register({letter}{self.shader.slot(form.buffer)});"

    def array(self, name: str, kind: str, length: int, zero: str | None = None) -> str:
        declared = f"{kind} {name}[{length}]"
        return f"groupshared {declared};" if zero is None else f"{declared} = {{{', '.join([zero] * length)}}};"

    def head(self) -> str:
        return (
            f"[numthreads({self.shader.workgroup.threads}, 1, 1)]\n"
            f"void {self.shader.name}(uint thread : SV_GroupIndex, uint3 group : SV_GroupID)"
        )

    def _offset(self, word: Index) -> str:
        """Return a word's byte offset, signed if it fits.

        From an unsigned one, glslang makes a sum of mixed signs that wgpu refuses.
        """
        text = self.code.index(word * WORD_BYTES)
        return f"i32({text})" if (word * WORD_BYTES).high < 2**31 else text

    def load(self, form: Form, word: Index, count: int) -> list[str]:
        index = self.code.index
        if not form.is_shared:
            value = f"bitcast<{form.scalar}>({form.name}.Load{_suffix(count)}({self._offset(word)}))"
        elif _is_in_vectors(form):
            component = f"[{index(word % form.unit)}]" if count == 1 else ""
            value = f"{form.name}[{index(word // form.unit)}]{component}"
        else:
            return [f"{form.name}[{index(word + n)}]" for n in range(count)]
        if count == 1:
            return [value]
        name = self.code.let(f"vec{count}<{form.scalar}>", value)
        return [f"{name}.{component}" for component in "xyzw"[:count]]

    def store(self, form: Form, word: Index, words: Sequence[str]) -> None:
        code, count = self.code, len(words)
        value = words[0] if count == 1 else f"vec{count}<{form.scalar}>({', '.join(words)})"
        if not form.is_shared:
            code.add(f"{form.name}.Store{_suffix(count)}({self._offset(word)}, bitcast<u32>({value}));")
        elif _is_in_vectors(form):
            code.add(f"{form.name}[{code.index(word // form.unit)}] = {value};")
        else:
            code.add(" ".join(f"{form.name}[{code.index(word + n)}] = {text};" for n, text in enumerate(words)))

    def merge(self, form: Form, word: Index, mask: str, bits: str) -> None:
        offset, old = self._offset(word), self.code.let("u32", "0u")
        self.code.add(f"{form.name}.InterlockedAnd({offset}, ~{mask}, {old});")
        self.code.add(f"{form.name}.InterlockedOr({offset}, {bits}, {old});")


def _suffix(count: int) -> str:
    return str(count) if count > 1 else ""
