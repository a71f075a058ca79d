// ldmatrix, mma.sync and wgmma, with the fragments and shared-memory layouts of the PTX manual.
#pragma once

#include "asynchronous.h"

namespace {

constexpr int DEPTH_BYTES = 32;

int size_of(lw_operand type) { return type == lw_tf32 ? 4 : type <= lw_bf16 ? 2 : 1; }
bool is_fp8(lw_operand type) { return type == lw_e4m3 || type == lw_e5m2; }

float small_float(unsigned bits, int exponent_bits, int mantissa_bits, bool has_infinity) {
  const int top = (1 << exponent_bits) - 1, exponent = bits >> mantissa_bits & top, last = (1 << mantissa_bits) - 1;
  const int digits = bits & last, shift = (exponent ? exponent : 1) - top / 2 - mantissa_bits;
  float size = (digits + (exponent ? last + 1 : 0)) * __builtin_bit_cast(float, (shift + 127) << 23);
  if (exponent == top && (has_infinity || digits == last)) size = digits ? __builtin_nanf("") : __builtin_inff();
  return bits >> (exponent_bits + mantissa_bits) ? -size : size;
}

// TF32 is cut short, unless `mma` has first rounded it.
float decoded(const void* at, lw_operand type, bool rounds = false) {
  unsigned bits = 0;
  memcpy(&bits, at, size_of(type));
  if (type >= lw_s8) return type == lw_s8 ? (signed char)bits : int(bits);
  if (type == lw_bf16) return __builtin_bit_cast(float, bits << 16);
  if (type == lw_tf32) return __builtin_bit_cast(float, (bits + (rounds && ~bits & 0x7f800000) * 0x1000) & ~0x1fffu);
  return type == lw_f16 ? small_float(bits, 5, 10, true) : type == lw_e5m2 ? small_float(bits, 5, 2, true)
                                                                           : small_float(bits, 4, 3, false);
}

// What an FP8 value's exponent field stands for. A subnormal has that of the least normal value.
double scale_of(float value, lw_operand type) {
  const float power = __builtin_bit_cast(float, __builtin_bit_cast(unsigned, value) & 0x7f800000);
  return value ? __builtin_fmax(power, type == lw_e5m2 ? 0x1p-14 : 0x1p-6) : 0;
}

// The terms of an FP8 sum keep only the 14 bits from the top of `largest`: the sum so far, or two factors' scales.
void cut_short(double (&terms)[DEPTH_BYTES + 1], double largest) {
  if (!largest || __builtin_isinf(largest)) return;
  const double unit = __builtin_ldexp(1, __builtin_ilogb(largest) - 13);
  for (double& term : terms) term = __builtin_trunc(term / unit) * unit;
}

// Thread `lane` holds, of every 8 columns, two neighbours in row lane / 4 and two in the row 8 below.
template <class Element> void multiply(const lw_product& product, float* d, int lane, bool adds, Element element) {
  const int depth = DEPTH_BYTES / size_of(product.types[0]);
  float rows[2][DEPTH_BYTES];
  for (int k = 0; k < 2 * depth; ++k) rows[k % 2][k / 2] = element(0, lane / 4 + k % 2 * 8, k / 2);
  for (int n = 0; n < product.columns / 4; ++n) {
    float column[DEPTH_BYTES];
    for (int k = 0; k < depth; ++k) column[k] = element(1, n / 2 * 8 + lane % 4 * 2 + n % 2, k);
    for (int half = 0; half < 2; ++half) {
      float& result = d[n / 2 * 4 + 2 * half + n % 2];
      if (product.types[0] >= lw_s8) {
        unsigned sum = adds ? __builtin_bit_cast(unsigned, result) : 0;
        for (int k = 0; k < depth; ++k) sum += int(rows[half][k]) * int(column[k]);
        memcpy(&result, &sum, sizeof sum);
        continue;
      }
      double terms[DEPTH_BYTES + 1] = {adds ? result : 0.};
      for (int k = 0; k < depth; ++k) terms[k + 1] = double(rows[half][k]) * column[k];
      if (is_fp8(product.types[0])) {
        double largest = __builtin_fabs(terms[0]);
        for (int k = 0; k < depth; ++k) {
          const double scale = scale_of(rows[half][k], product.types[0]) * scale_of(column[k], product.types[1]);
          largest = __builtin_fmax(largest, scale);
        }
        cut_short(terms, largest);
      }
      for (int k = 1; k <= depth; ++k) terms[0] += terms[k];
      result = terms[0];
    }
  }
}

// Each register of a fragment holds 4 bytes of a row. Four lanes cover 16 of them, and the next registers the rest.
template <class Words> float in_fragment(lw_operand type, int side, int row, int k, bool rounds, Words of_lane) {
  const int byte = k * size_of(type), half = byte / 16;
  const char* words = (const char*)of_lane(row % 8 * 4 + byte % 16 / 4);
  return decoded(words + 4 * (side ? row / 8 * 2 + half : half * 2 + row / 8) + byte % 4, type, rounds);
}

void multiply_described(const Work& work) {
  if (work.from && __builtin_memcmp(work.from, work.quad[work.thread % 4], sizeof work.quad[0]))
    fail("race: a fragment is changed while wgmma reads it");
  const lw_product& product = work.product;
  const int size = size_of(product.types[0]), warp = work.thread / WARP % 4;
  multiply(product, (float*)work.at, work.thread % WARP, work.corner[0], [&](int side, int row, int k) {
    if (work.from && !side)
      return in_fragment(product.types[0], 0, row, k, false, [&](int lane) { return work.quad[lane % 4]; });
    const unsigned long long bits = work.numbers[side];
    const int start = (bits & 0x3fff) << 4, leading = (bits >> 16 & 0x3fff) << 4, stride = (bits >> 32 & 0x3fff) << 4;
    const int row_bytes = 256 >> (bits >> 62), across = (row += side ? 0 : 16 * warp) * size;
    const int offset = product.transposed[side]
                           ? across / row_bytes * leading + k / 8 * stride + k % 8 * row_bytes + across % row_bytes
                           : row / 8 * stride + row % 8 * row_bytes + k * size;
    const int address = swizzled(start + offset, row_bytes);
    if (address >= call->shared_bytes) fail("stray read by wgmma at byte %d of shared memory", address);
    return decoded(shared_of(rank_of(work.thread)) + address, product.types[side]);
  });
}

}  // namespace

extern "C" {
void lw_matrices(int* to, const void* at, int count, bool transposed) {
  if (size_t(at) % 16) fail("a row of ldmatrix is misaligned");
  check(at, 16, false);
  const WarpExchange lanes({0, {at}});
  for (int n = 0; n < 2 * count; ++n) {
    const int major = lanes.lane / 4, minor = lanes.lane % 4 * 2 + n % 2;
    const short* row = (const short*)lanes[n / 2 * 8 + (transposed ? minor : major)].at[0];
    ((short*)to)[n] = row[transposed ? major : minor];
  }
  lw_sync_warp();
}

void lw_warp_product(lw_product product, float* d, const int* a, const int* b) {
  const WarpExchange lanes({0, {a, b}});
  multiply(product, d, lanes.lane, true, [&](int side, int row, int k) {
    return in_fragment(product.types[side], side, row, k, true, [&](int lane) { return lanes[lane].at[side]; });
  });
  lw_sync_warp();
}

void lw_begin_wgmma() { threads[self].may_multiply = true; }

void lw_warpgroup_product(lw_product product, float* d, unsigned long long a, unsigned long long b, bool adds) {
  if (!threads[self].may_multiply) fail("race: wgmma with no fence before it");
  Work work = {multiply_described, (unsigned char*)d, nullptr, {a, b}, product};
  work.corner[0] = adds;
  queues[self][lw_products].add(work);
}

void lw_warpgroup_product_of_fragment(lw_product product, float* d, const int* a, unsigned long long b, bool adds) {
  if (!threads[self].may_multiply) fail("race: wgmma with no fence before it");
  Work work = {multiply_described, (unsigned char*)d, a, {0, b}, product};
  work.corner[0] = adds;
  const WarpExchange lanes({0, {a}});
  for (int n = 0; n < 4; ++n) memcpy(work.quad[n], lanes[lanes.lane / 4 * 4 + n].at[0], sizeof work.quad[n]);
  lw_sync_warp();
  queues[self][lw_products].add(work);
}
}
