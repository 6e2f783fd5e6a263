// Dequantizing a row of a matrix to float32, exactly. spec/forms.py defines the forms.
#pragma once

#include <cmath>
#include <string_view>

#include "vectors.h"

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

// Fills a table of 256, which spares each block a division.
inline void fill_fp8_factors(float global_scale, float* table) {
  Fp8 codes[256];
  for (int code = 0; code < 256; ++code) codes[code] = Fp8(code);
  for (int at = 0; at < 256; at += kLanes) store(table + at, load(codes + at) * kFp8Unit / global_scale);
}

inline void fp8_row(const Quantized& matrix, int64_t row, float* to) {
  const Quantized m = matrix;
  const Fp8* from = reinterpret_cast<const Fp8*>(m.codes) + row * m.inputs;
  for (int64_t first = 0, block = m.first_block(row); first < m.inputs; first += m.block_columns, ++block) {
    prefetch(from + first + 2048, m.block_columns);
    const Floats factor = float_factor(m, block) * kFp8Unit;
    const int64_t end = first + m.block_columns;
    int64_t at = first;
    for (; at + kLanes <= end; at += kLanes) store(to + at, load(from + at) * factor);
    if (at < end) store(to + at, load(from + at, end - at) * factor);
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
