// Dot products of a few rows of x with 4-bit codes, which are decoded in registers.
// A lane takes a word of eight codes, and their sum is scaled once.
#pragma once

#include "quantized.h"
#include "vectors.h"

constexpr int kCodesInWord = 8;

// Whether each word lies in one block, which a shift then finds.
inline bool has_blocks_of_words(const Quantized& m) {
  const bool is_power_of_two = (m.block_columns & (m.block_columns - 1)) == 0;
  return m.code != Code::kFp8 && m.block_columns % kCodesInWord == 0 && (is_power_of_two || m.blocks_in_row() == 1);
}

// What codes and inputs of type X are multiplied as. AVX2 cannot make floats of the codes as fast as they arrive.
#if defined(__AVX2__) && !defined(__AVX512F__)
template <class X>
using FourBitOperand = std::conditional_t<sizeof(X) == 2, int16_t, float>;
inline Floats add_shorts(Floats total, Floats a, Floats b) {
  return (Floats)((Ints)total + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b));
}
#else
template <class X>
using FourBitOperand = std::conditional_t<kCanPair<X, Bf16>, Bf16, float>;
Floats add_shorts(Floats, Floats, Floats);  // never called
#endif

// The rows of x, in the order in which shifting a word brings its codes to the bottom of the word, or of each half.
// For each vector of words there is a vector for each shift, and then one with the sums that zero points multiply.
// As int16, a word's eight inputs share a power of two, in a last vector. The largest of them keeps 15 bits.
template <class Operand>
class InputsByShift {
 public:
  static constexpr bool kIsInt = std::is_same_v<Operand, int16_t>;
  static constexpr int kInWord = 4 / sizeof(Operand), kShifts = kCodesInWord / kInWord;
  static constexpr int kVectors = kShifts + 1 + kIsInt;

  // Its memory is the calling thread's, and lasts until that thread makes another.
  template <class X>
  InputsByShift(const X* x, int64_t rows, int64_t inputs)
      : stride(parts(inputs / kCodesInWord, kLanes) * kVectors * kLanes) {
    static thread_local Scratch spare;
    float* to = first_ = spare(rows * stride);
    for (int64_t row = 0; row < rows; ++row, x += inputs)
      for (int64_t at = 0; at < inputs; at += kCodesInWord * kLanes, to += kVectors * kLanes) {
        Floats places[kCodesInWord], total = {};
        for (int i = 0; i < kCodesInWord; ++i) places[i] = load(x + at + i * kLanes, inputs - at - i * kLanes);
        for (int width = 1; width < kLanes; width *= 2) shuffle_perfectly<kCodesInWord>(places);
        const Floats unit = kIsInt ? unit_for(places) : Floats{};
        for (Floats& place : places) {
          if constexpr (kIsInt) {
            const Floats shifted = place / unit + kRounder;
            total += (shifted - kRounder) * unit;
            place = (Floats)((Unsigned)shifted << 16);
          } else {
            total += place;
          }
        }
        for (int i = 0; i < kShifts; ++i)
          store(to + i * kLanes, kInWord == 1 ? places[i] : paired(places[i], places[kCodesInWord - kShifts + i]));
        store(to + kShifts * kLanes, total);
        if constexpr (kIsInt) store(to + (kShifts + 1) * kLanes, unit);
      }
  }

  const float* of(int64_t row) const { return first_ + row * stride; }
  static Floats totals(const float* of_words) { return load(of_words + kShifts * kLanes); }
  static Floats units(const float* of_words) { return load(of_words + (kShifts + 1) * kLanes); }

  const int64_t stride;

 private:
  // Infinity for inputs that are not finite, so that their results are not either.
  static Floats unit_for(const Floats* places) {
    Floats power = splat(0x1p-100f);  // so that the unit is no subnormal
    for (int i = 0; i < kCodesInWord; ++i) power = larger(power, (Floats)((Ints)places[i] & 0x7f800000));
    return power * 0x1p-14f;
  }

  float* first_;
};

// As an int16, a code is unsigned: its value over kIntStep, plus kIntZero.
template <Code kCode>
constexpr float kIntStep = kCode == Code::kFp4 ? 0.5f : 1;
template <Code kCode>
constexpr float kIntZero = kCode == Code::kFp4 ? 12 : 8;

// The values of the code at the bottom of each word, or of each of its halves.
template <class Operand, Code kCode>
auto word_decoder() {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Operand) == 2) {
    return [](Ints words) {
      const Ints codes = words & 0x000f000f;
      if (kCode == Code::kInt4) return (Floats)codes;
      const __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
      const Ints upper_bytes = Ints{} + int32_t(0x80008000);  // with their top bit set, they are looked up as zeros
      return (Floats)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)(codes | upper_bytes));
    };
  } else
#elif defined(JAXLLM_HAS_PAIRS)
  if constexpr (sizeof(Operand) == 2) {
    const Floats values = four_bit_values<kCode>(lane_numbers());
    const __m512i table = (__m512i)narrow(values, values);  // twice, since a lookup heeds five bits
    return [table](Ints words) { return (Floats)_mm512_permutexvar_epi16((__m512i)words, table); };
  } else
#endif
    return four_bit_decoder([](Ints words) { return four_bit_values<kCode>(words); });
}

// Some rows of a matrix whose blocks are of whole words.
struct FourBitRows {
  const float *words, *factors, *zero_points;  // the last may be null
  int64_t depth, blocks_in_row;                // the first is the words in a row

  FourBitRows operator+(int64_t rows) const {
    const int64_t blocks = rows * blocks_in_row;
    return {words + rows * depth, factors + blocks, zero_points ? zero_points + blocks : nullptr, depth, blocks_in_row};
  }
};

// For each lane, the dot product of a word's `values` with its inputs.
template <class Operand, Code kCode>
__attribute__((always_inline)) inline Floats word_dots(const Floats* values, const float* x) {
  using Inputs = InputsByShift<Operand>;
  Floats sum = {};
#pragma GCC unroll 8
  for (int shift = 0; shift < Inputs::kShifts; ++shift)
    if constexpr (Inputs::kIsInt)
      sum = add_shorts(sum, values[shift], load(x + shift * kLanes));
    else
      sum = multiply_add<Inputs::kInWord>(sum, values[shift], load(x + shift * kLanes));
  if constexpr (!Inputs::kIsInt) return sum;
  const Floats in_steps = __builtin_convertvector((Ints)sum, Floats) * Inputs::units(x);
  return (in_steps - kIntZero<kCode> * Inputs::totals(x)) * kIntStep<kCode>;
}

// Memory bounds this, so it is read in order and fetched ahead. A row of `result` has `stride` entries.
template <class Operand, Code kCode, int kRows, int kOutputs = 4>
void four_bit_dots(const float* x, int64_t x_stride, FourBitRows m, int64_t outputs, float* result, int64_t stride) {
  using Inputs = InputsByShift<Operand>;
  const int block_shift = m.blocks_in_row == 1 ? 31 : __builtin_ctzll(m.depth / m.blocks_in_row);
  const Ints block_of_lane = lane_numbers() >> block_shift;
  const Ints is_in_last_vector = lane_numbers() < int32_t(m.depth % kLanes);
  const auto decode = word_decoder<Operand, kCode>();
  for (; outputs >= kOutputs; outputs -= kOutputs, m = m + kOutputs, result += kOutputs) {
    static_assert(kOutputs * kRows <= 16);
    Floats sums[16] = {};
    const auto add = [&](int64_t at, auto is_last) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int output = 0; output < kOutputs; ++output) {
        const auto by_lane = [&](const float* of_blocks) {
          const Floats own = permute(load(of_blocks + output * m.blocks_in_row + (at >> block_shift)), block_of_lane);
          return is_last ? (is_in_last_vector ? own : 0) : own;
        };
        const Floats words = load(m.words + output * m.depth + at, is_last ? m.depth - at : kLanes);
        const Ints codes = (Ints)in_register(words);
        const Floats factor = by_lane(m.factors);
        Floats values[Inputs::kShifts];
#pragma GCC unroll 8
        for (int shift = 0; shift < Inputs::kShifts; ++shift) values[shift] = decode(codes >> 4 * shift);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          const float* inputs = x + row * x_stride + at * Inputs::kVectors;
          Floats sum = word_dots<Operand, kCode>(values, inputs);
          if (m.zero_points) sum -= by_lane(m.zero_points) * Inputs::totals(inputs);
          sums[row * kOutputs + output] += sum * factor;
        }
      }
    };
    const float* ahead = m.words + kOutputs * m.depth + 2048;
    int64_t at = 0;
    for (; at + kLanes <= m.depth; at += kLanes, ahead += kOutputs * kLanes) {
      prefetch(ahead, kOutputs * kLanes);
      add(at, std::false_type());
    }
    if (at < m.depth) prefetch(ahead, kOutputs * kLanes), add(at, std::true_type());
    float totals[16];
    for (int i = 0; i < kOutputs * kRows; i += kLanes) store(totals + i, sums_of(sums + i));
#pragma GCC unroll 16
    for (int i = 0; i < kOutputs * kRows; ++i) result[i / kOutputs * stride + i % kOutputs] = totals[i];
  }
  if constexpr (kOutputs > 1) four_bit_dots<Operand, kCode, kRows, 1>(x, x_stride, m, outputs, result, stride);
}

// The same for any number of rows of x, in groups whose sums fit the registers.
template <class Operand, Code kCode, int kRows = 4>
void four_bit_groups(const InputsByShift<Operand>& x, int64_t row, int64_t rows, FourBitRows m, int64_t outputs,
                     float* result, int64_t stride) {
  constexpr int kOutputs = 6 * kRows < kSums ? 4 : 2;
  for (; row + kRows <= rows; row += kRows)
    four_bit_dots<Operand, kCode, kRows, kOutputs>(x.of(row), x.stride, m, outputs, result + row * stride, stride);
  if constexpr (kRows > 1) four_bit_groups<Operand, kCode, kRows / 2>(x, row, rows, m, outputs, result, stride);
}

// For so many `outputs` of the matrix, from `first` on.
template <class Operand>
void four_bit_block(const InputsByShift<Operand>& x, int64_t rows, const Quantized& m, int64_t first, int64_t outputs,
                    float* result, int64_t stride) {
  const Blocks blocks(m, first, outputs);
  const int64_t depth = m.inputs / kCodesInWord;
  const FourBitRows own{reinterpret_cast<const float*>(m.codes) + first * depth, blocks.factors(first),
                        blocks.zero_points(first), depth, m.blocks_in_row()};
  if (m.code == Code::kFp4) return four_bit_groups<Operand, Code::kFp4>(x, 0, rows, own, outputs, result, stride);
  four_bit_groups<Operand, Code::kInt4>(x, 0, rows, own, outputs, result, stride);
}
