"""The fixed text of emitted CUDA: single instructions, and the few scalar functions that C++ lacks.

A kernel carries only those that it calls. The emulator has its own version of each instruction.
"""

from __future__ import annotations

import re
from typing import Final

_HEAD: Final = "__device__ __forceinline__"


def _instruction(signature: str, result: str, ptx: str, operands: str) -> str:
    return f'{_HEAD} {signature} {{ {result} r; asm("{ptx};" : {operands}); return r; }}'


INSTRUCTIONS: Final = {
    "lw_max_nan": _instruction(
        "float lw_max_nan(float a, float b)", "float", "max.NaN.f32 %0, %1, %2", '"=f"(r) : "f"(a), "f"(b)'
    ),
    "lw_min_nan": _instruction(
        "float lw_min_nan(float a, float b)", "float", "min.NaN.f32 %0, %1, %2", '"=f"(r) : "f"(a), "f"(b)'
    ),
    "lw_ex2": _instruction("float lw_ex2(float a)", "float", "ex2.approx.ftz.f32 %0, %1", '"=f"(r) : "f"(a)'),
    "lw_tanh": _instruction("float lw_tanh(float a)", "float", "tanh.approx.f32 %0, %1", '"=f"(r) : "f"(a)'),
    "lw_from_float16": _instruction(
        "float lw_from_float16(unsigned short a)", "float", "cvt.f32.f16 %0, %1", '"=f"(r) : "h"(a)'
    ),
    "lw_to_float16": _instruction(
        "unsigned short lw_to_float16(float a)", "unsigned short", "cvt.rn.f16.f32 %0, %1", '"=h"(r) : "f"(a)'
    ),
    "lw_to_bfloat16": _instruction(
        "unsigned short lw_to_bfloat16(float a)", "unsigned short", "cvt.rn.bf16.f32 %0, %1", '"=h"(r) : "f"(a)'
    ),
}

FUNCTIONS: Final = {
    "lw_words": "template <int N> struct alignas(N) lw_words { unsigned word[N / 4]; };\n"
    "template <> struct alignas(2) lw_words<2> { unsigned short half; };",
    "lw_load": f"""template <int N, class T> {_HEAD} void lw_load(T* to, const T* from) {{
  const lw_words<N * sizeof(T)> words = *(const lw_words<N * sizeof(T)>*)from;
  memcpy(to, &words, sizeof words);
}}""",
    "lw_store": f"""template <int N, class T> {_HEAD} void lw_store(T* to, const T* from) {{
  lw_words<N * sizeof(T)> words;
  memcpy(&words, from, sizeof words);
  *(lw_words<N * sizeof(T)>*)to = words;
}}""",
    "lw_from_bfloat16": f"""{_HEAD} float lw_from_bfloat16(unsigned short a) {{
  return __uint_as_float((unsigned)a << 16);
}}""",
    "lw_from_float8_e5m2": f"{_HEAD} float lw_from_float8_e5m2(unsigned char a) {{ return lw_from_float16(a << 8); }}",
    "lw_from_float8_e4m3fn": f"""{_HEAD} float lw_from_float8_e4m3fn(unsigned char a) {{
  return (a & 127) == 127 ? __uint_as_float(0x7fc00000) : lw_from_float16((a & 128) << 8 | (a & 127) << 7) * 256.f;
}}""",
    # The hardware's FP8 conversions saturate, and NumPy's do not.
    "lw_to_float8": f"""template <int MANTISSA, int BIAS, int OVERFLOW> {_HEAD} unsigned char lw_to_float8(float a) {{
  const unsigned sign = __float_as_uint(a) >> 24 & 128, bits = __float_as_uint(a) & 0x7fffffff, cut = 23 - MANTISSA;
  if (bits > 0x7f800000) return sign | 127;
  if (bits < (128 - BIAS) << 23) return sign | (unsigned)rintf(fabsf(a) * (1 << (BIAS + MANTISSA - 1)));
  const unsigned code = ((bits + (1 << (cut - 1)) - 1 + (bits >> cut & 1)) >> cut) - ((127 - BIAS) << MANTISSA);
  return sign | (code < OVERFLOW ? code : OVERFLOW);
}}""",
    "lw_to_float8_e4m3fn": f"""{_HEAD} unsigned char lw_to_float8_e4m3fn(float a) {{
  return lw_to_float8<3, 7, 127>(a);
}}""",
    "lw_to_float8_e5m2": f"{_HEAD} unsigned char lw_to_float8_e5m2(float a) {{ return lw_to_float8<2, 15, 124>(a); }}",
    # Rounding to odd first makes a second rounding, to 16 bits or fewer, as good as a single one.
    "lw_round_to_odd": f"""{_HEAD} float lw_round_to_odd(double a) {{
  const float near = (float)a;
  const unsigned bits = __float_as_uint(near);
  return near == a || a != a || bits & 1 ? near : __uint_as_float(fabs((double)near) < fabs(a) ? bits + 1 : bits - 1);
}}""",
    "lw_gather_index": f"""{_HEAD} long long lw_gather_index(long long at, long long extent) {{
  at += at < 0 ? extent : 0;
  return at < 0 ? 0 : at < extent ? at : extent - 1;
}}""",
    "lw_int_fmod": f"template <class T> {_HEAD} T lw_int_fmod(T a, T b) {{ return b == 0 || b == -1 ? 0 : a % b; }}",
    "lw_int_remainder": f"""template <class T> {_HEAD} T lw_int_remainder(T a, T b) {{
  const T rest = lw_int_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}}""",
    "lw_int_floor_divide": f"""template <class T> {_HEAD} T lw_int_floor_divide(T a, T b) {{
  if (b == 0 || b == -1) return (T)((unsigned long long)a * b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}}""",
    "lw_int_power": f"""template <class T> {_HEAD} T lw_int_power(T a, T b) {{
  if (b < 0) return a == 1 || (a == -1 && b % 2 == 0) ? 1 : a == -1 ? -1 : 0;
  unsigned long long result = 1;
  for (unsigned long long square = a; b; b /= 2, square *= square) result *= b % 2 ? square : 1;
  return (T)result;
}}""",
    "lw_remainder": f"""template <class T> {_HEAD} T lw_remainder(T a, T b) {{
  const T rest = fmod(a, b);
  return rest == 0 ? copysign((T)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}}""",
    "lw_floor_divide": f"""template <class T> {_HEAD} T lw_floor_divide(T a, T b) {{
  if (b == 0) return a / b;
  const T rest = fmod(a, b), quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  return quotient == 0 ? copysign((T)0, a / b) : floor(quotient) + (quotient - floor(quotient) > (T)0.5);
}}""",
}


def support_for(code: str) -> str:
    """The definitions that `code` needs, each after those that it needs in turn."""
    needed, pending = set[str](), [code]
    definitions = {**INSTRUCTIONS, **FUNCTIONS}
    while pending:
        found = definitions.keys() & set(re.findall(r"\blw_\w+", pending.pop())) - needed
        needed |= found
        pending += [definitions[name] for name in found]
    instructions = [text for name, text in INSTRUCTIONS.items() if name in needed]
    functions = [text for name, text in FUNCTIONS.items() if name in needed]
    lines = (["#ifdef __CUDACC__", *instructions, "#endif"] if instructions else []) + functions
    return "".join(f"{line}\n" for line in lines)
