"""Wrapping one PTX instruction in a CUDA function."""

from __future__ import annotations

from typing import Final

HEAD: Final = "__device__ __forceinline__"


def pure(signature: str, result: str, ptx: str, operands: str) -> str:
    """Return a function that computes its result by one instruction, with no side effect."""
    return f'{HEAD} {signature} {{ {result} r; asm("{ptx};" : {operands}); return r; }}'


def load(signature: str, result: str, ptx: str, operands: str) -> str:
    """Return a function that loads its result by one instruction.

    It is `volatile`, because the compiler takes plain `asm` for arithmetic and may run it where its guard fails.
    """
    return pure(signature, result, ptx, operands).replace("asm(", "asm volatile(")


def effect(signature: str, ptx: str, operands: str = "", template: str = "") -> str:
    """Return a function that runs an instruction for its effect on memory."""
    head = f"template <{template}> {HEAD}" if template else HEAD
    ptx += "" if ptx.endswith("}") else ";"
    return f'{head} void {signature} {{ asm volatile("{ptx}" :: {operands} : "memory"); }}'


def numbered(first: int, count: int) -> str:
    """Return a PTX vector of `count` operands, such as `{%0, %1}`."""
    return "{" + ", ".join(f"%{n}" for n in range(first, first + count)) + "}"
