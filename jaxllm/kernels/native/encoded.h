// Widening a row of an MXFP4 or FP8 matrix to float32, exactly. No step makes a subnormal, which XLA's threads flush.
#pragma once

#include <cmath>

#include "vectors.h"

// Floats of a sign bit, then an exponent, and `kMantissa` bits. The sign is bit `kSign`, and any above it are ignored.
template <int kSign, int kMantissa>
Floats short_floats(Ints codes) {
  constexpr int kBias = (1 << (kSign - kMantissa - 1)) - 1;
  constexpr float kSmallest = 2.f / (1 << (kBias + kMantissa));
  const Ints size = codes & ((1 << kSign) - 1);
  const Ints normal = (size << (23 - kMantissa)) + ((127 - kBias) << 23);
  const Ints subnormal = (Ints)(__builtin_convertvector(size, Floats) * kSmallest);
  return (Floats)((size < (1 << kMantissa) ? subnormal : normal) | (((codes & (1 << kSign)) != 0) & INT32_MIN));
}

struct Mxfp4 {
  static constexpr int kValues = 32;  // that share a scale
  const uint8_t* codes;               // two in a byte, the lower half first
  const uint8_t* exponents;

  void widen_row(int64_t row, int64_t inputs, float* to) const {
    const uint8_t* from = codes + row * inputs / 2;
    const uint8_t* exponent = exponents + row * inputs / kValues;
    for (const float* end = to + inputs; to < end; ++exponent) {
      __builtin_prefetch(from + 2048);
      const Floats scale = *exponent == 255 ? splat(NAN) : (Floats)(Ints{} + (*exponent << 23));
#ifdef __AVX512F__
      // One instruction looks up sixteen codes, by the lowest four bits of each lane.
      const Floats table = Floats{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6} * scale;
      const auto decode = [&](Ints codes) -> Floats { return _mm512_permutexvar_ps((__m512i)codes, table); };
#else
      const auto decode = [&](Ints codes) { return short_floats<3, 1>(codes) * scale; };
#endif
      for (int done = 0; done < kValues; done += 2 * kLanes, from += kLanes, to += 2 * kLanes) {
        const Ints bytes = load_integers(from);
        const Floats low = decode(bytes), high = decode(bytes >> 4);
        store(to, interleave<0>(low, high));
        store(to + kLanes, interleave<kLanes / 2>(low, high));
      }
    }
  }
};

struct Fp8 {
  const int8_t* codes;
  const float* scales;
  int64_t block_rows, block_columns;

  // It writes whole vectors, and so up to one past the row's end.
  void widen_row(int64_t row, int64_t inputs, float* to) const {
    const int8_t* from = codes + row * inputs;
    const float* scale = scales + row / block_rows * (inputs / block_columns);
    for (int64_t first = 0; first < inputs; first += block_columns, ++scale)
      for (int64_t at = first; at < first + block_columns; at += kLanes) {
        __builtin_prefetch(from + at + 2048);
        const Ints bytes = at + kLanes <= inputs ? load_integers(from + at)
                                                 : __builtin_convertvector(load(from + at, inputs - at), Ints);
        store(to + at, (bytes & 127) == 127 ? splat(NAN) : short_floats<7, 3>(bytes) * *scale);
      }
  }
};
