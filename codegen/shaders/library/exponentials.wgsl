// Exponentials and logarithms, by Taylor's series near 0, and the functions that are made of them.

fn lw_small_expm1(r: f32) -> f32 {
  let tail: f32 = fma(fma(fma(1.984127e-4f, r, 1.3888889e-3f), r, 8.333334e-3f), r, 0.041666668f);
  return fma(fma(fma(tail, r, 0.16666667f), r, 0.5f), r * r, r);
}

fn lw_exp(a: f32) -> f32 {
  // A polynomial through Chebyshev's points from 0 to log(2), times a power of two that is 0 or infinite at the ends.
  let x: f32 = clamp(a, -88.0f, 89.0f);
  let n: f32 = floor(x * 1.442695f);
  // The maximum changes nothing, but keeps a compiler from adding up the two parts of log(2).
  let r: f32 = fma(n, -1.4286068e-6f, max(fma(n, -0.69314575f, x), -1.0f));
  let tail: f32 = fma(fma(fma(fma(0.0017865943f, r, 0.008081185f), r, 0.041730333f), r, 0.1666611f), r, 0.50000006f);
  return lw_unless_nan(a, fma(fma(tail, r, 1.0f), r, 1.0f) * bitcast<f32>(bitcast<u32>(n + 8388735.0f) << 23u));
}

fn lw_quick_exp(a: f32) -> f32 { return lw_unless_nan(a, exp(a)); }

fn lw_exp2(a: f32) -> f32 {
  let x: f32 = clamp(a, -160.0f, 130.0f);
  return lw_unless_nan(a, lw_scaled(1.0f + lw_small_expm1((x - round(x)) * 0.6931472f), i32(round(x))));
}

fn lw_expm1(a: f32) -> f32 { return select(lw_exp(a) - 1.0f, lw_small_expm1(a), lw_size_bits(a) < 0x3ec00000u); }

fn lw_tanh(a: f32) -> f32 {
  let grown: f32 = lw_expm1(2.0f * min(abs(a), 10.0f));
  return lw_unless_nan(a, lw_copysign(lw_divide(grown, grown + 2.0f), a));
}

fn lw_quick_tanh(a: f32) -> f32 {
  let far: f32 = 1.0f - 2.0f / (exp(2.0f * min(abs(a), 10.0f)) + 1.0f);
  return lw_unless_nan(a, select(lw_copysign(far, a), a * fma(a * a, -0.33333334f, 1.0f), abs(a) < 0.0625f));
}

fn lw_cosh(a: f32) -> f32 {
  let root: f32 = lw_exp(0.5f * abs(a));
  return lw_opaque(0.5f * root) * root + 0.5f / (root * root);
}

fn lw_sinh(a: f32) -> f32 {
  let grown: f32 = lw_expm1(abs(a));
  return lw_copysign(select(0.5f * (grown + grown / (grown + 1.0f)), lw_cosh(a), abs(a) > 20.0f), a);
}

fn lw_erf(a: f32) -> f32 {
  // Polynomials through Chebyshev's points: of erf(a) / a below 1, and of exp(a * a) * erfc(a) from 1 to 4.
  let u: f32 = a * a;
  let near_tail: f32 = fma(fma(fma(7.875875e-5f, u, -8.0168643e-4f), u, 5.1890874e-3f), u, -0.026854212f);
  let near: f32 = a * fma(fma(fma(near_tail, u, 0.11283595f), u, -0.37612627f), u, 1.1283792f);
  let t: f32 = 1.0f / clamp(abs(a), 1.0f, 4.0f);
  let far_tail: f32 = fma(fma(fma(0.042916065f, t, -0.21337798f), t, 0.43872732f), t, -0.42873179f);
  let far: f32 = 1.0f - lw_exp(-u) * fma(fma(fma(far_tail, t, 0.025924354f), t, 0.56208522f), t, 4.0712515e-5f);
  return select(lw_copysign(far, a), near, lw_size_bits(a) < 0x3f800000u);
}

fn lw_centred(a: f32) -> vec2<f32> {
  // The absolute value as a number from sqrt(0.5) to sqrt(2), and a power of two.
  let parts: vec2<u32> = lw_unpacked(a);
  let bits: u32 = bitcast<u32>(f32(parts.x)) + 0x4afb0du;
  return vec2<f32>(bitcast<f32>((bits & 0x7fffffu) + 0x3f3504f3u), f32(i32((bits >> 23u) + parts.y) - 277));
}

fn lw_arctanh_tail(s: f32) -> f32 {
  let u: f32 = s * s;
  return s * u * fma(fma(fma(fma(0.09090909f, u, 0.11111111f), u, 0.14285715f), u, 0.2f), u, 0.33333334f);
}

fn lw_small_log1p(a: f32) -> f32 {
  let s: f32 = a / (2.0f + a);
  return fma(2.0f, lw_arctanh_tail(s), fma(-s, a, a));
}

fn lw_logarithm(a: f32, of_two: f32, of_e: f32) -> f32 {
  let parts: vec2<f32> = lw_centred(a);
  let result: f32 = fma(parts.y, of_two, of_e * lw_small_log1p(lw_opaque(parts.x - 1.0f)));
  let signed_result: f32 = select(select(a, result, lw_is_ordinary(a)), lw_nan(), lw_signbit(a));
  return select(signed_result, lw_float(0xff800000u), lw_size_bits(a) == 0u);
}

fn lw_log(a: f32) -> f32 { return lw_logarithm(a, 0.6931472f, 1.0f); }

fn lw_log2(a: f32) -> f32 { return lw_logarithm(a, 1.0f, 1.442695f); }

fn lw_log10(a: f32) -> f32 { return lw_logarithm(a, 0.30103f, 0.4342945f); }

fn lw_log1p(a: f32) -> f32 { return select(lw_log(1.0f + a), lw_small_log1p(a), lw_size_bits(a) < 0x3e99999au); }

fn lw_arcsinh(a: f32) -> f32 {
  let near: f32 = lw_log1p(abs(a) + a * a / (1.0f + sqrt(fma(a, a, 1.0f))));
  return lw_copysign(select(lw_log(abs(a)) + 0.6931472f, near, lw_size_bits(a) < 0x47000000u), a);
}

fn lw_arccosh(a: f32) -> f32 {
  let over: f32 = lw_opaque(a - 1.0f);
  let near: f32 = select(lw_log1p(over + sqrt(over * (a + 1.0f))), lw_nan(), a < 1.0f);
  return select(lw_log(a) + 0.6931472f, near, lw_size_bits(a) < 0x47000000u);
}

fn lw_arctanh(a: f32) -> f32 {
  let size: f32 = 0.5f * lw_log1p(lw_divide(2.0f * abs(a), 1.0f - abs(a)));
  return select(lw_copysign(size, a), lw_nan(), abs(a) > 1.0f);
}

fn lw_cbrt(a: f32) -> f32 {
  let rough: f32 = lw_exp(lw_log(abs(a)) * 0.33333334f);
  return select(a, lw_copysign(fma(abs(a) / (rough * rough) - rough, 0.33333334f, rough), a), lw_is_ordinary(a));
}

fn lw_first_bits(a: f32) -> f32 {
  // Twelve, so that the product of two such numbers is exact.
  return bitcast<f32>(bitcast<u32>(a) & 0xfffff000u);
}

fn lw_precise_log2(a: f32) -> vec2<f32> {
  // As a sum of two floats, since a power multiplies its error.
  let parts: vec2<f32> = lw_centred(a);
  let top: f32 = lw_opaque(parts.x - 1.0f);
  let bottom: f32 = lw_first_bits(parts.x + 1.0f);
  let s: f32 = lw_first_bits(top / (parts.x + 1.0f));
  let s_rest: f32 = (lw_opaque(top - s * bottom) - s * (top - lw_opaque(bottom - 2.0f))) / (parts.x + 1.0f);
  let large: f32 = 2.884765625f * s;
  let small: f32 = fma(6.2445678e-4f, s, 2.88539f * (s_rest + lw_arctanh_tail(s + s_rest)));
  let total: f32 = lw_first_bits(parts.y + (large + small));
  return vec2<f32>(total, small - lw_opaque(lw_opaque(total - parts.y) - large));
}

fn lw_power(a: f32, b: f32) -> f32 {
  let logarithm: vec2<f32> = lw_precise_log2(a);
  let large: f32 = lw_first_bits(b) * logarithm.x;
  let small: f32 = fma(b - lw_first_bits(b), logarithm.x, b * logarithm.y);
  let n: f32 = round(large + small);
  var size: f32 = lw_scaled(lw_exp2(lw_opaque(large - n) + small), i32(clamp(n, -250.0f, 250.0f)));
  if (!lw_is_ordinary(a) || lw_isinf(b) || abs(large) > 200.0f) {
    size = select(0.0f, lw_infinity(), (abs(a) < 1.0f) == lw_signbit(b));
  }
  size = select(size, 1.0f, lw_size_bits(a) == 0x3f800000u);
  let is_whole: bool = trunc(b) == b || lw_isinf(b);
  let is_odd: bool = is_whole && trunc(0.5f * b) != 0.5f * b && !lw_isinf(b);
  let is_undefined: bool = lw_isnan(a) || lw_isnan(b) || (lw_signbit(a) && lw_is_ordinary(a) && !is_whole);
  let result: f32 = select(select(size, lw_copysign(size, a), is_odd), lw_nan(), is_undefined);
  return select(result, 1.0f, bitcast<u32>(a) == 0x3f800000u || lw_size_bits(b) == 0u);
}
