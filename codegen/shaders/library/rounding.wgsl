// Correctly rounded division and square root. A shader's own are approximate, and its `fma` need not be fused, so the
// approximation is corrected by a remainder that is found exactly, in integers.

fn lw_normalised(a: f32) -> vec2<u32> {
  // A whole number of exactly 24 bits and an exponent, 182 too high, that make up the absolute value. 0 has none.
  let parts: vec2<u32> = lw_unpacked(a);
  let shift: u32 = 23u - firstLeadingBit(parts.x | 1u);
  return vec2<u32>((parts.x | select(0u, 1u, parts.x == 0u)) << shift, parts.y + 32u - shift);
}

fn lw_nearest_bits(digits: u32, exponent: i32) -> u32 {
  // Rounds 26 bits, of which the last is set if any later one is, to a float with this biased exponent. Ties go to even.
  let cut: u32 = u32(clamp(1 - exponent, 0, 26)) + 2u;
  let kept: u32 = (digits + (1u << (cut - 1u)) - 1u + ((digits >> cut) & 1u)) >> cut;
  return min((u32(clamp(exponent, 1, 255) - 1) << 23u) + kept, 0x7f800000u);
}

fn lw_nearest_quotient(a: f32, b: f32) -> f32 {
  let dividend: vec2<u32> = lw_normalised(a);
  let divisor: vec2<u32> = lw_normalised(b);
  let doubling: u32 = select(0u, 1u, dividend.x < divisor.x);
  let top: u32 = dividend.x << doubling;
  let reciprocal: f32 = 1.0f / f32(divisor.x);
  let rough: u32 = u32(f32(top) * reciprocal * 16777216.0f);
  // The products wrap, but their difference is small.
  let near: u32 = rough + u32(i32(round(f32(i32((top << 24u) - rough * divisor.x)) * reciprocal)));
  let rest: u32 = (top << 24u) - near * divisor.x;
  let digits: u32 = ((near - (rest >> 31u)) << 1u) | min(rest, 1u);
  var size: u32 = lw_nearest_bits(digits, i32(dividend.y) - i32(divisor.y + doubling) + 127);
  let is_zero: bool = lw_size_bits(a) == 0u || lw_isinf(b);
  let is_infinite: bool = lw_size_bits(b) == 0u || lw_isinf(a);
  size = select(select(size, 0u, is_zero), 0x7f800000u, is_infinite);
  size = select(size, 0x7fc00000u, (is_zero && is_infinite) || !lw_is_ordered(a, b));
  return bitcast<f32>(size | ((bitcast<u32>(a) ^ bitcast<u32>(b)) & 0x80000000u));
}

fn lw_nearest_root(a: f32) -> f32 {
  // The root of `square * 2^23` has 24 bits, and the exponent that is left is even. No root lies on a tie.
  let parts: vec2<u32> = lw_normalised(a);
  let square: u32 = parts.x << (1u - (parts.y & 1u));
  let rough: u32 = u32(sqrt(f32(square) * 8388608.0f));
  let near: u32 = rough + u32(i32(round(f32(i32((square << 23u) - rough * rough)) / f32(2u * rough))));
  let rest: i32 = i32((square << 23u) - near * near);
  let digits: u32 = near + select(0u, 1u, rest > i32(near)) - select(0u, 1u, rest + i32(near) <= 0);
  let root: u32 = select(bitcast<u32>(a), ((((parts.y + 95u) >> 1u) - 1u) << 23u) + digits, lw_is_ordinary(a));
  return bitcast<f32>(select(root, 0x7fc00000u, bitcast<u32>(a) > 0x80000000u));
}
