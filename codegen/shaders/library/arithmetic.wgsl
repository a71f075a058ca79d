// Float32 arithmetic. A compiler may assume that there is no NaN or infinity, so these are found by their bits.
// `lw_zero` is 0, which is known only at run time.

fn lw_float(bits: u32) -> f32 { return bitcast<f32>(bits + lw_zero); }

fn lw_opaque(a: f32) -> f32 {
  // No compiler folds, fuses or reassociates through this. Unlike two XORs, two sums cannot cancel.
  return lw_float(bitcast<u32>(a));
}

fn lw_distinct(a: f32) -> f32 { return bitcast<f32>(bitcast<u32>(a) ^ lw_zero); }

fn lw_nan() -> f32 { return lw_float(0x7fc00000u); }

fn lw_infinity() -> f32 { return lw_float(0x7f800000u); }

fn lw_size_bits(a: f32) -> u32 { return bitcast<u32>(a) & 0x7fffffffu; }

fn lw_isnan(a: f32) -> bool { return lw_size_bits(a) > 0x7f800000u; }

fn lw_isinf(a: f32) -> bool { return lw_size_bits(a) == 0x7f800000u; }

fn lw_is_ordered(a: f32, b: f32) -> bool { return max(lw_size_bits(a), lw_size_bits(b)) <= 0x7f800000u; }

fn lw_is_ordinary(a: f32) -> bool {
  // Neither 0, infinite nor NaN.
  return lw_size_bits(a) - 1u < 0x7f7fffffu;
}

fn lw_signbit(a: f32) -> bool { return bitcast<u32>(a) >= 0x80000000u; }

fn lw_copysign(a: f32, b: f32) -> f32 { return bitcast<f32>(lw_size_bits(a) | (bitcast<u32>(b) & 0x80000000u)); }

fn lw_unless_nan(a: f32, result: f32) -> f32 { return select(result, a, lw_isnan(a)); }

fn lw_sign(a: f32) -> f32 { return lw_unless_nan(a, select(lw_copysign(1.0f, a), 0.0f, lw_size_bits(a) == 0u)); }

fn lw_maximum(a: f32, b: f32) -> f32 { return lw_unless_nan(a, lw_unless_nan(b, max(a, b))); }

fn lw_minimum(a: f32, b: f32) -> f32 { return lw_unless_nan(a, lw_unless_nan(b, min(a, b))); }

fn lw_fmax(a: f32, b: f32) -> f32 { return select(select(max(a, b), a, lw_isnan(b)), b, lw_isnan(a)); }

fn lw_fmin(a: f32, b: f32) -> f32 { return select(select(min(a, b), a, lw_isnan(b)), b, lw_isnan(a)); }

fn lw_divisor(b: f32) -> vec2<f32> {
  // A scale for the dividend, and a divisor whose reciprocal is a normal number. Some compilers make nothing of x / 0.
  let scale: f32 = select(select(1.0f, 0.00390625f, abs(b) > 1e30f), 16777216.0f, abs(b) < 1e-30f);
  return select(vec2<f32>(scale, b * scale), vec2<f32>(lw_infinity(), lw_copysign(1.0f, b)), lw_size_bits(b) == 0u);
}

fn lw_quick_divide(a: f32, b: f32) -> f32 { return (a * lw_divisor(b).x) / lw_divisor(b).y; }

fn lw_divide(a: f32, b: f32) -> f32 {
  // One correction, so that 6 / 3 is 2 where division goes through a reciprocal.
  let top: f32 = a * lw_divisor(b).x;
  let bottom: f32 = lw_divisor(b).y;
  let rough: f32 = top / bottom;
  let exact: f32 = fma(fma(-bottom, rough, top), 1.0f / bottom, rough);
  return select(rough, exact, lw_is_ordinary(exact));
}

fn lw_sqrt(a: f32) -> f32 {
  let rough: f32 = select(sqrt(a), lw_nan(), a < 0.0f);
  let exact: f32 = fma(fma(-rough, rough, a), 0.5f / max(rough, 1e-30f), rough);
  return select(rough, exact, lw_is_ordinary(exact));
}

fn lw_hypot(a: f32, b: f32) -> f32 {
  let large: f32 = lw_maximum(abs(a), abs(b));
  let ratio: f32 = lw_divide(min(abs(a), abs(b)), large);
  let size: f32 = select(large, large * lw_sqrt(fma(ratio, ratio, 1.0f)), lw_is_ordinary(large));
  return select(size, lw_infinity(), lw_isinf(a) || lw_isinf(b));
}

fn lw_scaled(a: f32, exponent: i32) -> f32 {
  // In two steps, as the power of two need not be a float itself.
  let first: i32 = exponent >> 1u;
  return lw_opaque(a * bitcast<f32>(u32(first + 127) << 23u)) * bitcast<f32>(u32(exponent - first + 127) << 23u);
}

fn lw_unpacked(a: f32) -> vec2<u32> {
  // A whole number and an exponent, 150 too high, that make up the absolute value.
  let exponent: u32 = max(lw_size_bits(a) >> 23u, 1u);
  return vec2<u32>(lw_size_bits(a) - ((exponent - 1u) << 23u), exponent);
}

fn lw_fmod(a: f32, b: f32) -> f32 {
  let top: vec2<u32> = lw_unpacked(a);
  let bottom: vec2<u32> = lw_unpacked(b);
  var rest: u32 = top.x % max(bottom.x, 1u);
  for (var done: u32 = bottom.y; done < top.y; done += 8u) {
    rest = (rest << min(top.y - done, 8u)) % max(bottom.x, 1u);
  }
  let result: f32 = select(lw_copysign(lw_scaled(f32(rest), i32(bottom.y) - 150), a), a, top.y < bottom.y);
  return select(result, lw_nan(), top.y == 255u || bottom.x == 0u || lw_isnan(b));
}

fn lw_remainder(a: f32, b: f32) -> f32 {
  let rest: f32 = lw_fmod(a, b);
  return select(select(rest, rest + b, lw_signbit(a) != lw_signbit(b)), lw_copysign(0.0f, b), lw_size_bits(rest) == 0u);
}

fn lw_floor_divide(a: f32, b: f32) -> f32 {
  // Each step rounds as NumPy's does, which matters where the quotient has more than 22 bits.
  let rest: f32 = lw_fmod(a, b);
  let is_over: bool = lw_size_bits(rest) != 0u && lw_signbit(a) != lw_signbit(b);
  let near: f32 = lw_opaque(lw_nearest_quotient(lw_opaque(a - lw_distinct(rest)), b) - select(0.0f, 1.0f, is_over));
  let whole: f32 = lw_unless_nan(near, floor(near) + select(0.0f, 1.0f, near - floor(near) > 0.5f));
  let sign_bit: u32 = (bitcast<u32>(a) ^ bitcast<u32>(b)) & 0x80000000u;
  return select(bitcast<f32>(lw_size_bits(whole) | sign_bit), lw_quick_divide(a, b), lw_size_bits(b) == 0u);
}
