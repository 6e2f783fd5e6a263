// Widening a row of an MXFP4 or FP8 matrix to float32, exactly. No step makes a subnormal float32,
// which XLA's threads would flush to zero.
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

// The values of a vector of FP8 codes, each divided by 256.
inline Floats small_fp8(const int8_t* from) {
#if defined(__AVX2__) && defined(__F16C__)
  // In a float16, the same bits mean that. The one code that is NaN carries into the top bit of its exponent.
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  const auto as_float16 = [](Halves codes) {
    const Halves bits = (codes << 7) & int16_t(0xBF80);
    return bits | ((bits + 0x80) & 0x4000);
  };
#ifdef __AVX512F__
  return _mm512_cvtph_ps((__m256i)as_float16((Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from))));
#else
  return _mm256_cvtph_ps((__m128i)as_float16((Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from))));
#endif
#else
  const Ints codes = load_integers(from);
  return (codes & 127) == 127 ? splat(NAN) : short_floats<7, 3>(codes) / 256;
#endif
}

struct Fp8 {
  const int8_t* codes;
  const float* scales;
  int64_t block_rows, block_columns;

  // It writes whole vectors, and so up to one past the row's end.
  void widen_row(int64_t row, int64_t inputs, float* to) const {
    const int8_t* from = codes + row * inputs;
    const float* scale = scales + row / block_rows * (inputs / block_columns);
    for (int64_t first = 0; first < inputs; first += block_columns, ++scale) {
      prefetch(from + first + 2048, block_columns);
      const float factor = *scale * 256;
      const int64_t end = first + block_columns;
      int64_t at = first;
      for (; at + kLanes <= end; at += kLanes) store(to + at, small_fp8(from + at) * factor);
      if (at < end) {
        int8_t padded[kLanes] = {};
        std::memcpy(padded, from + at, end - at);
        store(to + at, small_fp8(padded) * factor);
      }
    }
  }
};
