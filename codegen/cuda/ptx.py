"""Wrapping one PTX instruction in a CUDA function."""

from __future__ import annotations

from typing import Final

HEAD: Final = "__device__ __forceinline__"


def pure(signature: str, result: str, ptx: str, operands: str) -> str:
    return f'{HEAD} {signature} {{ {result} r; asm("{ptx};" : {operands}); return r; }}'


def load(signature: str, result: str, ptx: str, operands: str) -> str:
    """The compiler takes plain `asm` for arithmetic, and may run it where its guard fails."""
    return pure(signature, result, ptx, operands).replace("asm(", "asm volatile(")


def effect(signature: str, ptx: str, operands: str = "", template: str = "") -> str:
    head = f"template <{template}> {HEAD}" if template else HEAD
    ptx += "" if ptx.endswith("}") else ";"
    return f'{head} void {signature} {{ asm volatile("{ptx}" :: {operands} : "memory"); }}'


def numbered(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(first, first + count)) + "}"
