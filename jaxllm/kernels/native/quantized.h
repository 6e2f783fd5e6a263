// Dequantizing a row of a matrix to float32, exactly. spec/forms.py defines the forms.
// No step makes a subnormal float32, which XLA's threads would flush to zero.
#pragma once

#include <cmath>
#include <numeric>
#include <string_view>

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

// One matrix. Every block is whole.
struct Quantized {
  const uint8_t* codes;
  const void* scales;
  const int8_t* zero_points;  // or null
  const float* fp8_factors;   // what each FP8 scale stands for, if the matrix has a global scale
  int64_t outputs, inputs, block_rows, block_columns;

  int64_t first_block(int64_t row) const { return row / block_rows * (inputs / block_columns); }
};

// It writes whole vectors, and so up to one past the row's end.
using DequantizeRow = void (*)(const Quantized&, int64_t row, float* to);

// The factor of a block, for each kind of scale.
inline Floats float_factor(const Quantized& m, int64_t block) {
  return splat(static_cast<const float*>(m.scales)[block]);
}
inline Floats bf16_factor(const Quantized& m, int64_t block) {
  return (Floats)((Ints{} + static_cast<const Bf16*>(m.scales)[block]) << 16);
}
inline Floats power_of_two(const Quantized& m, int64_t block) {
  const int exponent = static_cast<const uint8_t*>(m.scales)[block];
  return exponent == 255 ? splat(NAN) : (Floats)(Ints{} + (exponent << 23));
}
inline Floats fp8_factor(const Quantized& m, int64_t block) {
  return splat(m.fp8_factors[static_cast<const uint8_t*>(m.scales)[block]]);
}

// The values of codes that lie in the lowest four bits of each lane.
inline Floats fp4_values(Ints codes) { return short_floats<3, 1>(codes); }
inline Floats int4_values(Ints codes) { return __builtin_convertvector((codes & 15) - 8, Floats); }

// `kColumns` is the width of a block, in a form that has only one.
template <Floats kValues(Ints), Floats kFactor(const Quantized&, int64_t), int kColumns = 0>
void four_bit_row(const Quantized& matrix, int64_t row, float* to) {
  const Quantized m = matrix;  // which the stores then cannot change
  const int64_t columns = kColumns ? kColumns : m.block_columns, bytes = m.inputs / 2;
  const uint8_t* from = m.codes + row * bytes;
  if ((m.outputs - 1 - row) * bytes < kLanes) {  // a load might pass the end of the matrix
    static thread_local std::vector<uint8_t> padded;
    padded.resize(bytes + kLanes);
    from = static_cast<uint8_t*>(std::memcpy(padded.data(), from, bytes));
  }
  const float* const end = to + m.inputs;
  for (int64_t block = m.first_block(row); to < end; ++block, from += columns / 2, to += columns) {
    __builtin_prefetch(from + 2048);
    const Floats factor = kFactor(m, block);
    const float zero_point = !kColumns && m.zero_points ? m.zero_points[block] : 0;
    const auto weights = [&](Ints codes) { return (kValues(codes) - zero_point) * factor; };
#ifdef __AVX512F__
    // One instruction looks up sixteen codes, by the lowest four bits of each lane.
    const Floats table = weights(Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
    const auto decode = [&](Ints codes) -> Floats { return _mm512_permutexvar_ps((__m512i)codes, table); };
#else
    const auto& decode = weights;
#endif
    for (int64_t at = 0; at < columns; at += 2 * kLanes) {
      const Ints pairs = load_integers(from + at / 2);
      const Floats low = decode(pairs), high = decode(pairs >> 4);
      store(to + at, interleave<0>(low, high));
      if (at + kLanes < columns) store(to + at + kLanes, interleave<kLanes / 2>(low, high));
    }
  }
}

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

// Fills a table of 256, which spares each block a division.
inline void fill_fp8_factors(float global_scale, float* table) {
  int8_t codes[256];
  std::iota(codes, codes + 256, 0);
  for (int at = 0; at < 256; at += kLanes) store(table + at, small_fp8(codes + at) * 256 / global_scale);
}

inline void fp8_row(const Quantized& matrix, int64_t row, float* to) {
  const Quantized m = matrix;
  const int8_t* from = reinterpret_cast<const int8_t*>(m.codes) + row * m.inputs;
  for (int64_t first = 0, block = m.first_block(row); first < m.inputs; first += m.block_columns, ++block) {
    prefetch(from + first + 2048, m.block_columns);
    const Floats factor = float_factor(m, block) * 256;
    const int64_t end = first + m.block_columns;
    int64_t at = first;
    for (; at + kLanes <= end; at += kLanes) store(to + at, small_fp8(from + at) * factor);
    if (at < end) {
      int8_t padded[kLanes] = {};
      std::memcpy(padded, from + at, end - at);
      store(to + at, small_fp8(padded) * factor);
    }
  }
}

// Null for a form that has no kernel.
inline DequantizeRow dequantizer(std::string_view form, bool has_bf16_scales) {
  if (form == "FP8") return fp8_row;
  if (form == "MXFP4") return four_bit_row<fp4_values, power_of_two, 32>;
  if (form == "NVFP4") return four_bit_row<fp4_values, fp8_factor, 16>;
  if (form != "INT4") return nullptr;
  return has_bf16_scales ? four_bit_row<int4_values, bf16_factor> : four_bit_row<int4_values, float_factor>;
}
