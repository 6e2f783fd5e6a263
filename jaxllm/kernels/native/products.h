// x @ weight.T for several weights at once, each read where it lies, as float32, BF16, int8 or quantized in blocks.
#pragma once

#include "quantized.h"
#include "threads.h"
#include "vectors.h"

constexpr int64_t kBlock = 48;    // rows of a weight that one task takes
constexpr int64_t kDepth = 1024;  // words of each row at a time, so that a block and two panels fit the second cache
template <bool kPaired>
constexpr int kFewRows = kPaired ? 8 : 4;  // of x; up to here, spreading them over the lanes would waste most lanes

template <class W>
struct Matrix {
  const W* weight;  // [outputs, inputs]
  Results result;   // [rows, outputs]
  int64_t outputs;
};

struct QuantizedMatrix {
  Quantized weight;
  DequantizeRow dequantize_row;
  Results result;
  int64_t outputs;
};

// activation(x @ gate.T) * (x @ up.T).
template <class W>
struct GatedMatrices {
  const W *gate, *up;
  Results result;
  int64_t outputs;
  bool is_gelu;  // or else SiLU
};

// A task multiplies x by so many rows of a weight, and leaves its sums in a block of shape [rows, kBlock].
inline float* blocks_of_sums(int64_t count, int64_t rows) {
  static thread_local Scratch spare;
  return spare(count * rows * kBlock);
}

// `value` gives the vector of results at an index of such a block.
template <class Value>
void store_block(Results to, int64_t stride, int64_t rows, int64_t outputs, Value value) {
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t at = 0; at < outputs; at += kLanes)
      (to + (row * stride + at)).store(value(row * kBlock + at), outputs - at);
}

// Calls `task` with the weight, the sums and the outputs of each block.
// The unnamed count is for the overload below, since these weights need no widening.
template <class W, class Task>
void over_blocks(Threads& threads, const std::vector<Matrix<W>>& matrices, int64_t rows, int64_t inputs, int64_t,
                 Task task) {
  int64_t blocks = 0;
  for (const auto& matrix : matrices) blocks += parts(matrix.outputs, kBlock);
  threads.run(blocks, [&](int64_t block) {
    const Matrix<W>* matrix = matrices.data();
    for (; block * kBlock >= matrix->outputs; ++matrix) block -= parts(matrix->outputs, kBlock);
    const int64_t first = block * kBlock, count = std::min(kBlock, matrix->outputs - first);
    float* const sums = blocks_of_sums(1, rows);
    task(matrix->weight + first * inputs, sums, count);
    store_block(matrix->result + first, matrix->outputs, rows, count, [&](int64_t at) { return load(sums + at); });
  });
}

// The same for a quantized matrix, of which `at_once` rows are widened for each call, so that they stay in the cache.
template <class Task>
void over_blocks(Threads& threads, const QuantizedMatrix& matrix, int64_t rows, int64_t inputs, int64_t at_once,
                 Task task) {
  threads.run(parts(matrix.outputs, kBlock), [&](int64_t block) {
    static thread_local Scratch spare;
    float *const wide = spare(at_once * inputs + kLanes), *const sums = blocks_of_sums(1, rows);
    const int64_t first = block * kBlock, count = std::min(kBlock, matrix.outputs - first);
    for (int64_t done = 0; done < count; done += at_once) {
      const int64_t part = std::min(at_once, count - done);
      for (int64_t i = 0; i < part; ++i) matrix.dequantize_row(matrix.weight, first + done + i, wide + i * inputs);
      task(wide, sums + done, part);
    }
    store_block(matrix.result + first, matrix.outputs, rows, count, [&](int64_t at) { return load(sums + at); });
  });
}

// The same for a gate and an up matrix, whose blocks are combined while they are still in the cache.
template <class W, class Task>
void over_blocks(Threads& threads, const GatedMatrices<W>& both, int64_t rows, int64_t inputs, int64_t, Task task) {
  threads.run(parts(both.outputs, kBlock), [&](int64_t block) {
    float *const gates = blocks_of_sums(2, rows), *const ups = gates + rows * kBlock;
    const int64_t first = block * kBlock, count = std::min(kBlock, both.outputs - first);
    task(both.gate + first * inputs, gates, count);
    task(both.up + first * inputs, ups, count);
    store_block(both.result + first, both.outputs, rows, count, [&](int64_t at) {
      const Floats gate = rounded<W>(load(gates + at)), up = rounded<W>(load(ups + at));
      return gate * sigmoid(both.is_gelu ? 1.5957691216f * gate * (1 + 0.044715f * gate * gate) : gate) * up;
    });
  });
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

template <class M>
void clear_rows(const M& matrix, int64_t first, int64_t end) {
  (matrix.result + first * matrix.outputs).clear((end - first) * matrix.outputs);
}

template <class W>
void clear_rows(const std::vector<Matrix<W>>& matrices, int64_t first, int64_t end) {
  for (const auto& matrix : matrices) clear_rows(matrix, first, end);
}

// What a task gets for each weight.
template <class Matrices>
struct Given {
  using Type = float;
};
template <class W>
struct Given<std::vector<Matrix<W>>> {
  using Type = W;
};
template <class W>
struct Given<GatedMatrices<W>> {
  using Type = W;
};

// Dot products along the lanes. Memory bounds this, so it is read in order and fetched ahead.
template <bool kPaired, int kRows, int kOutputs, class W>
void dot_products(const float* x, int64_t inputs, const W* weight, int64_t outputs, float* result) {
  const int64_t padded = parts(inputs, kLanes) * kLanes;
  for (; outputs >= kOutputs; outputs -= kOutputs, weight += kOutputs * inputs, result += kOutputs) {
    static_assert(kOutputs * kRows <= 16);
    Floats sums[16] = {};
    auto add = [&](int64_t at, auto read) {
#pragma GCC unroll 16
      for (int i = 0; i < kOutputs * kRows; ++i)
        sums[i] = multiply_add<kPaired>(sums[i], read(weight + i / kRows * inputs + at),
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
    for (int i = 0; i < kOutputs * kRows; i += kLanes) store(totals + i, sums_of(sums + i));
#pragma GCC unroll 16
    for (int i = 0; i < kOutputs * kRows; ++i) result[i % kRows * kBlock + i / kRows] = totals[i];
  }
  if constexpr (kOutputs > 1) dot_products<kPaired, kRows, 1>(x, inputs, weight, outputs, result);
}

template <bool kPaired, int kRows = kFewRows<kPaired>, class X, class Matrices>
void few_rows(Threads& threads, const X* x, int64_t rows, int64_t inputs, const Matrices& matrices) {
  if constexpr (kRows > 1)
    if (rows < kRows) return few_rows<kPaired, kRows - 1>(threads, x, rows, inputs, matrices);
  static thread_local Scratch spare;
  const int64_t depth = inputs / (kPaired ? 2 : 1), padded = parts(depth, kLanes) * kLanes;
  float* const wide = spare(rows * padded);
  widen(x, rows, depth, wide, padded);
  constexpr int kOutputs = kRows <= 4 && 4 * kRows < kSums ? 4 : 2;
  over_blocks(threads, matrices, rows, inputs, kOutputs, [&](auto* weight, float* result, int64_t outputs) {
    using Word = std::conditional_t<kPaired, float, typename Given<Matrices>::Type>;
    dot_products<kPaired, kRows, kOutputs>(wide, depth, reinterpret_cast<const Word*>(weight), outputs, result);
  });
}

// The rows of x lie along the lanes, so only x is packed, and each block's result is transposed back.
template <bool kPaired, class X, class Matrices>
void many_rows(Threads& threads, const X* x, int64_t rows, int64_t inputs, const Matrices& matrices) {
  using W = typename Given<Matrices>::Type;
  static thread_local Scratch packed;
  const int64_t in_word = kPaired ? 2 : 1, depth = inputs / in_word;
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
      const Words words = as_words<kPaired>(weight + done * in_word, inputs, outputs, part * in_word, spare);
      for (int64_t first = 0; first < rows; first += width) {
        const int64_t count = std::min(width, rows - first);
        const float* panel = panels + first * depth + done * width;
        float* sums = all_sums + (step < depth ? first * kBlock : 0);
        // Meanwhile the next panel is fetched or, after the last, a share of the next block.
        const Ahead ahead = first + count < rows
                                ? Ahead{panel + width * depth, parts(sizeof(float) * width, kBlock)}
                                : Ahead{weight + kBlock * (inputs + done * in_word), int64_t(sizeof(W)) * in_word};
        multiply<kPaired>({words.first, words.stride, panel, width, sums, width, part, done > 0, ahead}, outputs,
                          count);
        if (done + part == depth) transpose(sums, width, outputs, count, result + first * kBlock, kBlock);
      }
    }
  });
}

template <class X, class Matrices>
void products(Threads& threads, const X* x, int64_t rows, int64_t inputs, const Matrices& matrices) {
  using W = typename Given<Matrices>::Type;
  const float* const pairs = reinterpret_cast<const float*>(x);
  if constexpr (kCanPair<X, W> && sizeof(W) == 2)
    if (inputs % 2 == 0 && rows <= kFewRows<true>) return few_rows<true>(threads, pairs, rows, inputs, matrices);
  if (rows <= kFewRows<false>) return few_rows<false>(threads, x, rows, inputs, matrices);
  if constexpr (kCanPair<X, W>)
    if (inputs % 2 == 0) return many_rows<true>(threads, pairs, rows, inputs, matrices);
  many_rows<false>(threads, x, rows, inputs, matrices);
}
