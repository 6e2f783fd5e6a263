// x @ weight.T for several weights at once, each read where it lies, as float32, BF16, 8-bit codes or in blocks.
#pragma once

#include "four_bit.h"
#include "quantized.h"
#include "quantized_inputs.h"
#include "threads.h"
#include "vectors.h"

constexpr int64_t kBlock = 48;    // rows of a weight that one task takes
constexpr int64_t kDepth = 1024;  // words of each row at a time, so that a block and two panels fit the second cache
template <int kInWord>
constexpr int kFewRows = kInWord > 1 ? 8 : 4;  // of x; up to here, spreading them over the lanes would waste most lanes

template <class W>
struct Matrix {
  const W* weight;  // [outputs, inputs], or one Quantized
  Results result;   // [rows, outputs]
  int64_t outputs;
  const float* scales = nullptr;      // of 8-bit codes
  bool has_row_scales = false;        // or else one for the matrix
  const int32_t* row_sums = nullptr;  // of int8 codes, if x is quantized too
};

enum class Activation { kNone, kSilu, kGelu };

// With an activation they are a gate and an up matrix, whose one result is activation(x @ gate.T) * (x @ up.T).
template <class W>
struct Matrices {
  using Given = W;  // to a task, for each weight
  std::vector<Matrix<W>> each;
  Activation activation;
  const QuantizedInputs* quantized = nullptr;

  void clear_rows(int64_t first, int64_t end) const {
    for (const auto& matrix : each) (matrix.result + first * matrix.outputs).clear((end - first) * matrix.outputs);
  }
};

// Matrices in blocks, whose rows a task gets dequantized.
template <class Wide>
struct Dequantizing {
  using Given = Wide;
  const Matrices<Quantized>& matrices;
};

// A task multiplies x by so many rows of a weight, and leaves its sums in a block of shape [rows, kBlock].
template <class W>
using Task = std::function<void(const W* weight, float* sums, int64_t outputs)>;
// The same, for the rows of a whole matrix from `first` on.
template <class W>
using BlockTask = std::function<void(const W* matrix, int64_t first, float* sums, int64_t outputs)>;

inline float* blocks_of_sums(int64_t count, int64_t rows) {
  static thread_local Scratch spare;
  return spare(count * rows * kBlock);
}

// `value` gives a vector of such a block's results, from a row and an output.
template <class Value>
void store_block(Results to, int64_t stride, int64_t rows, int64_t outputs, Value value) {
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t at = 0; at < outputs; at += kLanes) (to + (row * stride + at)).store(value(row, at), outputs - at);
}

// That function for the sums of `count` outputs of a matrix, from `first` on.
class ScaledSums {
 public:
  template <class W>
  ScaledSums(const float* sums, const Matrix<W>& matrix, const QuantizedInputs* quantized, int64_t first, int64_t count)
      : sums_(sums), quantized_(quantized) {
    for (int64_t at = 0; at < count; at += kLanes) {
      const auto own = [&](const void* words) {
        return load(static_cast<const float*>(words) + first + at, count - at);
      };
      Floats scales = splat(1);
      if (matrix.scales) scales = matrix.has_row_scales ? own(matrix.scales) : splat(*matrix.scales);
      factors_[at / kLanes] = scales * (std::is_same_v<W, Fp8> ? kFp8Unit : 1);
      if (quantized) row_sums_[at / kLanes] = (Unsigned)own(matrix.row_sums);
    }
  }

  Floats operator()(int64_t row, int64_t at) const {
    Floats sums = load(sums_ + row * kBlock + at);
    if (quantized_) sums = quantized_->scaled(row, (Unsigned)sums, row_sums_[at / kLanes]);
    return sums * factors_[at / kLanes];
  }

 private:
  const float* sums_;
  const QuantizedInputs* quantized_;
  Floats factors_[kBlock / kLanes];
  Unsigned row_sums_[kBlock / kLanes];
};

// The blocks of a gate and an up matrix are combined while they are still in the cache.
template <class W>
void over_gated_blocks(Threads& threads, const Matrices<W>& both, int64_t rows, const BlockTask<W>& task) {
  const Results result = both.each[0].result;
  const int64_t outputs = both.each[0].outputs;
  threads.run(parts(outputs, kBlock), [&](int64_t block) {
    float *const of_gate = blocks_of_sums(2, rows), *const of_up = of_gate + rows * kBlock;
    const int64_t first = block * kBlock, count = std::min(kBlock, outputs - first);
    task(both.each[0].weight, first, of_gate, count);
    task(both.each[1].weight, first, of_up, count);
    const ScaledSums gates(of_gate, both.each[0], both.quantized, first, count);
    const ScaledSums ups(of_up, both.each[1], both.quantized, first, count);
    const bool is_gelu = both.activation == Activation::kGelu;
    store_block(result + first, outputs, rows, count, [&](int64_t row, int64_t at) {
      const Floats gate = result.as_stored(gates(row, at)), up = result.as_stored(ups(row, at));
      return gate * sigmoid(is_gelu ? 1.5957691216f * gate * (1 + 0.044715f * gate * gate) : gate) * up;
    });
  });
}

template <class W>
void for_each_block(Threads& threads, const Matrices<W>& matrices, int64_t rows, const BlockTask<W>& task) {
  if (matrices.activation != Activation::kNone) return over_gated_blocks(threads, matrices, rows, task);
  int64_t blocks = 0;
  for (const auto& matrix : matrices.each) blocks += parts(matrix.outputs, kBlock);
  threads.run(blocks, [&](int64_t block) {
    const Matrix<W>* matrix = matrices.each.data();
    for (; block * kBlock >= matrix->outputs; ++matrix) block -= parts(matrix->outputs, kBlock);
    const int64_t first = block * kBlock, count = std::min(kBlock, matrix->outputs - first);
    float* const sums = blocks_of_sums(1, rows);
    task(matrix->weight, first, sums, count);
    const ScaledSums values(sums, *matrix, matrices.quantized, first, count);
    store_block(matrix->result + first, matrix->outputs, rows, count, values);
  });
}

// The unnamed count is for the overload below, since these weights are read where they lie.
template <class W>
void over_blocks(Threads& threads, const Matrices<W>& matrices, int64_t rows, int64_t inputs, int64_t,
                 const Task<typename Matrices<W>::Given>& task) {
  for_each_block<W>(threads, matrices, rows, [&](const W* matrix, int64_t first, float* sums, int64_t outputs) {
    task(matrix + first * inputs, sums, outputs);
  });
}

// Only `at_once` rows are dequantized for each call, so that they stay in the cache.
template <class Wide>
void over_blocks(Threads& threads, Dequantizing<Wide> weights, int64_t rows, int64_t inputs, int64_t at_once,
                 const Task<typename Dequantizing<Wide>::Given>& task) {
  const auto of_block = [&](const Quantized* matrix, int64_t first, float* sums, int64_t outputs) {
    static thread_local Scratch spare;
    Wide* const wide = reinterpret_cast<Wide*>(spare(at_once * inputs + 2 * kLanes));
    const Blocks blocks(*matrix, first, outputs);
    for (int64_t done = 0; done < outputs; done += at_once) {
      const int64_t count = std::min(at_once, outputs - done);
      dequantize_rows(*matrix, blocks, first + done, count, wide);
      task(wide, sums + done, count);
    }
  };
  for_each_block<Quantized>(threads, weights.matrices, rows, of_block);
}

// A step's padding is rows of zeros at the end of x. Their results are zeros too, and take no arithmetic.
template <class Bits>
int64_t rows_before_zeros(const Bits* x, int64_t rows, int64_t inputs) {
  for (; rows; --rows) {
    Bits any = 0;
    for (int64_t i = (rows - 1) * inputs; i < rows * inputs; ++i) any |= x[i];
    if (Bits(any << 1)) break;  // without the sign
  }
  return rows;
}

// Dot products along the lanes. Memory bounds this, so it is read in order and fetched ahead.
template <int kInWord, int kRows, int kOutputs, class W>
void dot_products(const float* x, int64_t inputs, const W* weight, int64_t outputs, float* result) {
  const int64_t padded = parts(inputs, kLanes) * kLanes;
  for (; outputs >= kOutputs; outputs -= kOutputs, weight += kOutputs * inputs, result += kOutputs) {
    static_assert(kOutputs * kRows <= 16);
    Floats sums[16] = {};
    auto add = [&](int64_t at, auto read) {
#pragma GCC unroll 16
      for (int i = 0; i < kOutputs * kRows; ++i)
        sums[i] = multiply_add<kInWord>(sums[i], read(weight + i / kRows * inputs + at),
                                        load(x + i % kRows * padded + at));
    };
    const char* ahead = reinterpret_cast<const char*>(weight + kOutputs * inputs) + 2048;
    int64_t at = 0;
    for (; at + kLanes <= inputs; at += kLanes, ahead += kOutputs * kLanes * sizeof(W)) {
      for (size_t line = 0; line < kOutputs * kLanes * sizeof(W); line += 64) __builtin_prefetch(ahead + line);
      add(at, [](const W* from) { return load(from); });
    }
    if (at < inputs) add(at, [&](const W* from) { return load(from, inputs - at); });
    float totals[16];
    using Sums = std::conditional_t<kInWord == 4, Unsigned, Floats>;
    for (int i = 0; i < kOutputs * kRows; i += kLanes) store(totals + i, sums_of<Sums>(sums + i));
#pragma GCC unroll 16
    for (int i = 0; i < kOutputs * kRows; ++i) result[i % kRows * kBlock + i / kRows] = totals[i];
  }
  if constexpr (kOutputs > 1) dot_products<kInWord, kRows, 1>(x, inputs, weight, outputs, result);
}

template <int kInWord, int kRows = kFewRows<kInWord>, class X, class Weights>
void few_rows(Threads& threads, const X* x, int64_t rows, int64_t inputs, const Weights& matrices) {
  if constexpr (kRows > 1)
    if (rows < kRows) return few_rows<kInWord, kRows - 1>(threads, x, rows, inputs, matrices);
  static thread_local Scratch spare;
  const int64_t depth = inputs / kInWord, padded = parts(depth, kLanes) * kLanes;
  float* const wide = spare(rows * padded);
  widen(x, rows, depth, wide, padded);
  constexpr int kOutputs = kRows <= 4 && 4 * kRows < kSums ? 4 : 2;
  over_blocks(threads, matrices, rows, inputs, kOutputs, [&](auto* weight, float* result, int64_t outputs) {
    using Word = std::conditional_t<(kInWord > 1), float, typename Weights::Given>;
    dot_products<kInWord, kRows, kOutputs>(wide, depth, reinterpret_cast<const Word*>(weight), outputs, result);
  });
}

// The rows of x lie along the lanes, so only x is packed, and each block's result is transposed back.
template <int kInWord, class X, class Weights>
void many_rows(Threads& threads, const X* x, int64_t rows, int64_t inputs, const Weights& matrices) {
  using W = typename Weights::Given;
  static thread_local Scratch packed;
  const int64_t depth = inputs / kInWord;
  const int64_t width = std::min<int64_t>(parts(rows, kLanes) * kLanes, kPanel);
  float* panels = packed(parts(rows, width) * width * depth);
  threads.run(parts(rows, width), [&](int64_t panel) {
    int64_t first = panel * width;
    transpose(x + first * depth, depth, std::min(width, rows - first), depth, panels + first * depth, width);
  });
  const int64_t step = parts(parts(depth, parts(depth, kDepth)), kLanes) * kLanes;
  over_blocks(threads, matrices, rows, inputs, kBlock, [&](const W* weight, float* result, int64_t outputs) {
    static thread_local Scratch spare, totals;
    float* all_sums = totals(parts(rows, width) * width * kBlock);
    for (int64_t done = 0; done < depth; done += step) {
      const int64_t part = std::min(step, depth - done);
      const Words words = as_words<kInWord>(weight + done * kInWord, inputs, outputs, part * kInWord, spare);
      for (int64_t first = 0; first < rows; first += width) {
        const int64_t count = std::min(width, rows - first);
        const float* panel = panels + first * depth + done * width;
        float* sums = all_sums + (step < depth ? first * kBlock : 0);
        // Meanwhile the next panel is fetched or, after the last, a share of the next block.
        const Ahead ahead = first + count < rows
                                ? Ahead{panel + width * depth, parts(sizeof(float) * width, kBlock)}
                                : Ahead{weight + kBlock * (inputs + done * kInWord), int64_t(sizeof(W)) * kInWord};
        multiply<kInWord>({words.first, words.stride, panel, width, sums, width, part, done > 0, ahead}, outputs,
                          count);
        if (done + part == depth) transpose(sums, width, outputs, count, result + first * kBlock, kBlock);
      }
    }
  });
}

template <class X, class Weights>
void products(Threads& threads, const X* x, int64_t rows, int64_t inputs, const Weights& matrices) {
  using W = typename Weights::Given;
  const float* const pairs = reinterpret_cast<const float*>(x);
  if constexpr (kCanPair<X, W> && sizeof(W) == 2)
    if (inputs % 2 == 0 && rows <= kFewRows<2>) return few_rows<2>(threads, pairs, rows, inputs, matrices);
  if (rows <= kFewRows<1>) return few_rows<1>(threads, x, rows, inputs, matrices);
  if constexpr (kCanPair<X, W>)
    if (inputs % 2 == 0) return many_rows<2>(threads, pairs, rows, inputs, matrices);
  many_rows<1>(threads, x, rows, inputs, matrices);
}

// With BF16 inputs, weights that are dequantized are rounded to BF16 too, if the CPU multiplies pairs of those.
template <class X>
void products(Threads& threads, const X* x, int64_t rows, int64_t inputs, const Matrices<Quantized>& matrices) {
  using Inputs = InputsByShift<FourBitOperand<X>>;
  const auto suits = [](const Matrix<Quantized>& matrix) { return has_blocks_of_words(*matrix.weight); };
  constexpr int kMostRows = 6 * Inputs::kInWord;  // with more, decoding the codes for each group of rows takes longer
  if (rows > kMostRows || !std::all_of(matrices.each.begin(), matrices.each.end(), suits))
    return products(threads, x, rows, inputs, Dequantizing<std::conditional_t<kCanPair<X, Bf16>, Bf16, float>>{matrices});
  const Inputs by_shift(x, rows, inputs);
  const auto of_block = [&](const Quantized* matrix, int64_t first, float* sums, int64_t outputs) {
    four_bit_block(by_shift, rows, *matrix, first, outputs, sums, kBlock);
  };
  for_each_block<Quantized>(threads, matrices, rows, of_block);
}

// With each row of x quantized too. `inputs` is a multiple of 4.
template <class W>
void int8_products(Threads& threads, const Bf16* x, int64_t rows, int64_t inputs, Matrices<W> matrices) {
  const QuantizedInputs quantized(threads, x, rows, inputs);
  matrices.quantized = &quantized;
  if (rows <= kFewRows<4>) return few_rows<4>(threads, quantized.words(), rows, inputs, matrices);
  many_rows<4>(threads, quantized.words(), rows, inputs, matrices);
}
