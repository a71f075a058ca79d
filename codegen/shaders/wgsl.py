"""WGSL's own part: bindings, typed arrays and atomics."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Final

from loopwright.codegen.shaders.forms import Form, dimensions, subscripts
from loopwright.codegen.shaders.printer import Printer
from loopwright.ir.algebra.index import Index

PRELUDE: Final = (
    "var<private> lw_zero: u32;  // known only at run time, which keeps a compiler from applying algebra to floats"
)


def _unit_type(form: Form) -> str:
    """Return the type of a buffer's units. Those that are written in parts are arrays and not vectors.

    A write to one component of a vector may rewrite all of it, and so race with a neighbour.
    """
    if form.unit == 1:
        return "atomic<u32>" if form.is_atomic else form.scalar
    return f"array<{form.scalar}, {form.unit}>" if form.is_split else f"vec{form.unit}<{form.scalar}>"


class WgslPrinter(Printer):
    @cached_property
    def _pitches(self) -> dict[str, list[int]]:
        return {
            form.name: dimensions(form.words // form.unit, reads)
            for form in self.forms.values()
            if form.is_shared
            and (reads := {form.word(use.address) // form.unit for use in form.uses if not use.writes})
        }

    def declaration(self, form: Form) -> str:
        kind = _unit_type(form)
        if not form.is_shared:
            access, slot = "read_write" if form.is_written else "read", self.shader.slot(form.buffer)
            return f"@group(0) @binding({slot}) var<storage, {access}> {form.name}: array<{kind}>;"
        inner = 1
        for pitch in (*reversed(self._pitches.get(form.name, [])), form.words // form.unit):
            kind, inner = f"array<{kind}, {pitch // inner}>", pitch
        return f"var<workgroup> {form.name}: {kind};"

    def array(self, name: str, kind: str, length: int, zero: str | None = None) -> str:
        keyword = "var<workgroup>" if zero is None else "var"
        return f"{keyword} {name}: array<{kind}, {length}>;"

    def head(self) -> str:
        return (
            f"@compute @workgroup_size({self.shader.workgroup.threads})\nfn {self.shader.name}"
            "(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3<u32>)"
        )

    def _place(self, form: Form, word: Index, count: int) -> str:
        at = list(subscripts(word // form.unit, self._pitches.get(form.name, [])))
        if count < form.unit:
            at.append(word % form.unit)
        return form.name + "".join(f"[{self.code.index(index)}]" for index in at)

    def load(self, form: Form, word: Index, count: int) -> list[str]:
        if count == 1:
            return [self._place(form, word, 1)]
        name = self.code.let(_unit_type(form), self._place(form, word, count))
        return [f"{name}[{n}]" if form.is_split else f"{name}.{'xyzw'[n]}" for n in range(count)]

    def store(self, form: Form, word: Index, words: Sequence[str]) -> None:
        place = self._place(form, word, len(words))
        value = words[0] if len(words) == 1 else f"{_unit_type(form)}({', '.join(words)})"
        self.code.add(f"atomicStore(&{place}, {value});" if form.is_atomic else f"{place} = {value};")

    def merge(self, form: Form, word: Index, mask: str, bits: str) -> None:
        place = self._place(form, word, 1)
        self.code.add(f"atomicAnd(&{place}, ~{mask}); atomicOr(&{place}, {bits});")

    def write_memory(self, form: Form, address: Index, elements: Sequence[str]) -> None:
        if form.scalar != "f16":
            super().write_memory(form, address, elements)
            return
        for n, bits in enumerate(elements):
            self.code.add(f"{form.name}[{self.code.index(address + n)}] = f16(lw_from_float16({bits}));")
