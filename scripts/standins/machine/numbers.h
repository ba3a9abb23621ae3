// What the functions that ../ptx/ writes have in common.
#pragma once
#include <fenv.h>

#include "machine.h"
#include "poison.h"

// No lane's registers overlap another lane's.
#define ALL_LANES_AT_ONCE _Pragma("GCC ivdep") EACH_LANE
#define COUNT(counter, each) warp->launch->counts.counter += (each) * __builtin_popcount(warp->mask)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))

INLINE float from_f32(uint32_t bits) { return (union { uint32_t bits; float x; }){bits}.x; }
INLINE double from_f64(uint64_t bits) { return (union { uint64_t bits; double x; }){bits}.x; }
INLINE uint32_t bits_of(float x) { return (union { float x; uint32_t bits; }){x}.bits; }
INLINE uint64_t to_f64(double x) { return (union { double x; uint64_t bits; }){x}.bits; }
// Only float64 keeps the sign and payload of a NaN.
INLINE uint32_t to_f32(float x) { return x != x ? 0x7FFFFFFF : bits_of(x); }

INLINE float from_tf32(uint32_t bits) { return from_f32(bits & 0xFFFFE000); }
INLINE float from_bf16(uint32_t bits) { return from_f32(bits << 16); }
INLINE float from_f16(uint32_t bits) {
  uint32_t sign = (bits & 0x8000) << 16, rest = (bits & 0x7FFF) << 13;
  uint32_t normal = rest + ((127 - 15) << 23), subnormal = bits_of((float)(int32_t)(bits & 0x3FF) * 0x1p-24f);
  return from_f32(sign | (rest >= 0x7C00 << 13 ? rest | 0x7F800000 : rest >= 0x400 << 13 ? normal : subnormal));
}

INLINE double power_of_two(int64_t exponent) { return from_f64((uint64_t)(exponent + 1023) << 52); }

// The bits of a 16-bit float with so many bits of fraction, rounded once in the current mode.
INLINE uint32_t narrowed(double x, int fraction_bits) {
  int64_t bias = (1 << (14 - fraction_bits)) - 1, exponent = (int64_t)(to_f64(x) >> 52 & 0x7FF) - 1023;
  // A sum with this has its last bit where the result has.
  double large = __builtin_copysign(power_of_two(MIN(MAX(exponent, 1 - bias), bias + 1) + 52 - fraction_bits), x);
  double rounded = x + large - large;
  // Scaled up, it overflows a float32 when it overflows its own type. Scaled down, it has its own type's exponent.
  float high = rounded * power_of_two(127 - bias), low = high * power_of_two(2 * (bias - 127));
  uint32_t magnitude = bits_of(low) >> (23 - fraction_bits) & 0x7FFF;
  return x != x ? 0x7FFF : (to_f64(x) >> 48 & 0x8000) | magnitude;
}
INLINE uint32_t to_f16(double x) { return narrowed(x, 10); }
INLINE uint32_t to_bf16(double x) { return narrowed(x, 7); }

INLINE double flushed(double x, double least_normal) { return __builtin_fabs(x) < least_normal ? __builtin_copysign(0, x) : x; }
INLINE double saturated(double x) { return x > 0 ? MIN(x, 1) : 0; }
// These take the number if only one is a NaN, and hold -0 to be less than +0.
INLINE double lesser(double a, double b) { return a == b ? from_f64(to_f64(a) | to_f64(b)) : a < b || b != b ? a : b; }
INLINE double greater(double a, double b) { return a == b ? from_f64(to_f64(a) & to_f64(b)) : a > b || b != b ? a : b; }

INLINE uint64_t low_bits(uint32_t count) { return count < 64 ? ((uint64_t)1 << count) - 1 : UINT64_MAX; }
INLINE int bit_length(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

INLINE uint64_t reversed(uint64_t x, int bits) {
  uint64_t result = 0;
  for (int at = 0; at < bits; at++) result |= (x >> at & 1) << (bits - 1 - at);
  return result;
}

// A field that runs past the top of a signed number is filled with its sign.
INLINE uint64_t bit_field(uint64_t x, uint32_t start, uint32_t length, uint32_t bits, int is_signed) {
  uint64_t kept = low_bits(start < bits ? MIN(length, bits - start) : 0);
  int is_negative = is_signed && length && x >> MIN(start + length - 1, bits - 1) & 1;
  return (x >> MIN(start, 63) & kept) | (is_negative ? ~kept : 0);
}

INLINE uint64_t with_bit_field(uint64_t field, uint64_t x, uint32_t start, uint32_t length) {
  uint64_t replaced = low_bits(start + length) & ~low_bits(start);
  return (x & ~replaced) | (field << MIN(start, 63) & replaced);
}

// Each four bits of `choices` pick a byte, or with their top bit that byte's sign.
INLINE uint32_t permuted(uint32_t low, uint32_t high, uint32_t choices) {
  uint32_t result = 0;
  for (int at = 0; at < 4; at++) {
    uint32_t choice = choices >> 4 * at, byte = (choice & 4 ? high : low) >> 8 * (choice & 3) & 0xFF;
    result |= (choice & 8 ? (byte >> 7) * 0xFF : byte) << 8 * at;
  }
  return result;
}

INLINE uint32_t by_truth_table(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  uint32_t result = 0;
  for (int row = 0; row < 8; row++) result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

// The products are exact. The manual leaves the order and the rounding of the sum open.
INLINE void add_product(int depth, const float a[16][depth], const float b[depth][8], float sums[16][8]) {
  typedef float Row __attribute__((vector_size(8 * sizeof(float)), aligned(sizeof(float))));
  for (int row = 0; row < 16; row++) {
    Row total = a[row][0] * *(const Row *)b[0];
    for (int at = 1; at < depth; at++) total += a[row][at] * *(const Row *)b[at];
    *(Row *)sums[row] += total;
  }
}
