// Reading a matrix whose scales change along its rows. spec/forms.py defines the forms.
#pragma once

#include <cmath>

#include "vectors.h"

enum class Code { kInt4, kFp4, kFp8 };
enum class Scale { kFloat, kBf16, kPowerOfTwo, kFp8 };

// One matrix. Every block is whole.
struct Quantized {
  Code code;
  Scale scale;
  const uint8_t* codes;
  const void* scales;
  int64_t outputs, inputs, block_rows, block_columns;
  const int8_t* zero_points = nullptr;
  float global_scale = 1;

  int64_t blocks_in_row() const { return inputs / block_columns; }
  int64_t first_block(int64_t row) const { return row / block_rows * blocks_in_row(); }

  const char* scale_of(int64_t block) const {
    return static_cast<const char*>(scales) + block * (scale == Scale::kFloat ? 4 : scale == Scale::kBf16 ? 2 : 1);
  }

  // Of the blocks from `first` on, as far as `count`.
  Floats factors(int64_t first, int64_t count) const {
    if (scale == Scale::kFloat) return load(static_cast<const float*>(scales) + first, count);
    if (scale == Scale::kBf16) return load(static_cast<const Bf16*>(scales) + first, count);
    if (scale == Scale::kFp8) return load(static_cast<const Fp8*>(scales) + first, count) * kFp8Unit / global_scale;
    const Ints exponents = __builtin_convertvector(load(static_cast<const int8_t*>(scales) + first, count), Ints) & 255;
    return exponents == 255 ? splat(NAN) : (Floats)(exponents << 23);
  }
};

// The factors and zero points of some rows' blocks. A whole vector may be read from any of them.
// Its memory is the calling thread's, and lasts until that thread makes another.
class Blocks {
 public:
  Blocks(const Quantized& m, int64_t first_row, int64_t rows) : m_(m), first_(m.first_block(first_row)) {
    static thread_local Scratch spare;
    const int64_t count = m.first_block(first_row + rows - 1) + m.blocks_in_row() - first_;
    const int64_t padded = (parts(count, kLanes) + 1) * kLanes;
    factors_ = spare(2 * padded), zero_points_ = factors_ + padded;
    const Quantized own = m;  // which the stores then cannot change
    float* const to = factors_;
    for (int64_t at = 0, first = first_; at < count; at += kLanes) {
      __builtin_prefetch(own.scale_of(first + count + at), 0, 2);  // for the rows that this thread takes next
      store(to + at, own.factors(first + at, count - at));
    }
    if (m.zero_points) widen(m.zero_points + first_, 1, count, zero_points_, 0);
  }

  const float* factors(int64_t row) const { return factors_ + (m_.first_block(row) - first_); }
  const float* zero_points(int64_t row) const {
    return m_.zero_points ? zero_points_ + (m_.first_block(row) - first_) : nullptr;
  }

 private:
  const Quantized& m_;
  const int64_t first_;
  float *factors_, *zero_points_;
};

// The values of codes that lie in the lowest four bits of each lane.
template <Code kCode>
Floats four_bit_values(Ints codes) {
  return kCode == Code::kFp4 ? short_floats<3, 1>(codes) : __builtin_convertvector((codes & 15) - 8, Floats);
}

// Where a vector holds all sixteen weights that a code may stand for, one instruction looks the codes up.
template <class Weights>
auto four_bit_decoder(Weights weights_of) {
#ifdef __AVX512F__
  return [table = weights_of(lane_numbers())](Ints codes) { return permute(table, codes); };
#else
  return weights_of;
#endif
}

inline void store_two(float* to, Floats low, Floats high) { store(to, low), store(to + kLanes, high); }
#ifdef JAXLLM_HAS_PAIRS
inline void store_two(Bf16* to, Floats low, Floats high) { store(reinterpret_cast<float*>(to), narrow(low, high)); }
#endif

template <Code kCode, class Wide>
void four_bit_row(const Quantized& m, const Blocks& blocks, int64_t row, Wide* to) {
  const int64_t columns = m.block_columns, bytes = m.inputs / 2;
  const uint8_t* from = m.codes + row * bytes;
  if ((m.outputs - 1 - row) * bytes < kLanes) {  // a load might pass the end of the matrix
    static thread_local std::vector<uint8_t> padded;
    padded.resize(bytes + kLanes);
    from = static_cast<uint8_t*>(std::memcpy(padded.data(), from, bytes));
  }
  const float *factor = blocks.factors(row), *zero_points = blocks.zero_points(row);
  for (const Wide* const end = to + m.inputs; to < end; ++factor, from += columns / 2, to += columns) {
    __builtin_prefetch(from + 2048);
    const float zero_point = zero_points ? *zero_points++ : 0, own = *factor;
    const auto decode = four_bit_decoder([=](Ints codes) { return (four_bit_values<kCode>(codes) - zero_point) * own; });
    for (int64_t at = 0; at < columns; at += 2 * kLanes) {
      const Ints pairs = load_integers(from + at / 2);
      const Floats low = decode(pairs), high = decode(pairs >> 4);
      store_two(to + at, interleave<0>(low, high), interleave<kLanes / 2>(low, high));
    }
  }
}

template <class Wide>
void fp8_row(const Quantized& m, const Blocks& blocks, int64_t row, Wide* to) {
  const int64_t columns = m.block_columns;
  const Fp8* from = reinterpret_cast<const Fp8*>(m.codes) + row * m.inputs;
  const float* factor = blocks.factors(row);
  for (const Wide* const end = to + m.inputs; to < end; ++factor, from += columns, to += columns) {
    prefetch(from + 2048, columns);
    const float own = *factor * kFp8Unit;
    for (int64_t at = 0; at < columns; at += 2 * kLanes)
      store_two(to + at, load(from + at, columns - at) * own, load(from + at + kLanes, columns - at - kLanes) * own);
  }
}

// The weights are exact in float32. It writes whole vectors, and so up to two past the last row's end.
template <class Wide>
void dequantize_rows(const Quantized& m, const Blocks& blocks, int64_t first, int64_t count, Wide* to) {
  const auto of_row = m.code == Code::kFp8   ? fp8_row<Wide>
                      : m.code == Code::kFp4 ? four_bit_row<Code::kFp4, Wide>
                                             : four_bit_row<Code::kInt4, Wide>;
  for (int64_t i = 0; i < count; ++i) of_row(m, blocks, first + i, to + i * m.inputs);
}
