// Blockwise attention over a cache that is read where it lies. ring.py explains pages, and blockwise.py lines.
#pragma once

#include "vectors.h"

constexpr int64_t kLines = 192, kKeys = 128;  // of a block
constexpr int64_t kTile = 24;                 // lines whose scores are made at once, and stay in the first cache
constexpr float kMasked = -1e30f;

// Where one KV head of a sequence lies. A ring is a list of one page.
struct Pages {
  const int32_t* list;
  int64_t listed, offset;
  int64_t count, size, stride;  // of the pool's pages; the last two are in slots

  int64_t slot(int64_t position) const {
    const int64_t page = list[std::clamp<int64_t>(offset + position / size, 0, listed - 1)];
    return std::clamp<int64_t>(page, 0, count - 1) * stride + position % size;
  }

  // The keys from `position` that a block can take, if each vector of them must lie within a page.
  int64_t block_from(int64_t position) const {
    const int64_t left = size - position % size;
    return left % kLanes || size % kLanes ? std::min(left, kKeys) : kKeys;
  }
};

template <class T>
struct Head {
  const T *keys, *values;                  // [slots, key_dim] and [slots, value_dim]
  const float *key_scales, *value_scales;  // [slots], or null
  Pages pages;
  const int32_t* ahead;  // [time], or null
  int64_t query_dim, key_dim, value_dim, group, query_heads, window;
  float scale;
  int64_t start, key_end;  // the first query's position, and the end of the keys

  bool is_latent() const { return query_dim > key_dim; }  // then the value is part of the key too
  int64_t place(int64_t line) const { return line / group * query_heads + line % group; }  // in [time, query_heads]
  int64_t first_key(int64_t line) const { return std::max<int64_t>(start + line / group - window + 1, 0); }
  int64_t end_key(int64_t line) const {
    return std::min(start + line / group + 1 + (ahead ? ahead[line / group] : 0), key_end);
  }
};

// A block of the cache, as `multiply` takes it.
struct Block {
  float* keys;    // [words of a query, kKeys]
  float* values;  // [words of kKeys, value_stride]
  int64_t value_stride;
  float key_scales[kKeys], value_scales[kKeys];
};

// One query head at one position, part way through the keys.
struct Line {
  Floats total;
  float peak;
  int64_t first_key, end_key;
};

// Turns a line's scores for `keys` keys from `position` into weights, and brings `weighted` to the new peak.
// The scores that a latent adds lie a tile further on.
template <bool kPaired, class T>
void softmax_step(const Head<T>& head, const Block& block, int64_t position, int keys, Line& line, float* scores,
                  float* weighted) {
  constexpr bool kScaled = sizeof(T) == 1;
  const int from = std::clamp<int64_t>(line.first_key - position, 0, keys);
  const int to = std::clamp<int64_t>(line.end_key - position, 0, keys), vectors = parts(keys, 2 * kLanes) * 2;
  auto scaled = [](Floats x, const float* scales, int v) { return kScaled ? x * load(scales + v * kLanes) : x; };
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  Floats own[kKeys / kLanes], peaks = splat(line.peak), total = line.total;
  for (int v = 0; v < vectors; ++v, lanes += kLanes) {
    own[v] = scaled(load(scores + v * kLanes), block.key_scales, v);
    if (head.is_latent()) own[v] += scaled(load(scores + kTile * kKeys + v * kLanes), block.value_scales, v);
    own[v] *= head.scale;
    if (to - from < kKeys) own[v] = (lanes >= from) & (lanes < to) ? own[v] : splat(kMasked);
    peaks = larger(peaks, own[v]);
  }
  if (float raised = reduce(peaks, larger); raised > line.peak) {
    Floats decay = exponential(splat(line.peak - raised));
    for (int64_t at = 0; at < head.value_dim; at += kLanes) store(weighted + at, load(weighted + at) * decay);
    total *= decay, line.peak = raised;
  }
  const float peak = std::max(line.peak, kMasked / 2);
  auto weight = [&](int v) {
    Floats plain = exponential(own[v] - peak);
    total += plain;
    return scaled(plain, block.value_scales, v);
  };
  for (int v = 0; v < vectors; v += 2) {
    Floats low = weight(v), high = weight(v + 1);
    if constexpr (kPaired)
      store(scores + v / 2 * kLanes, narrow(low, high));
    else
      store(scores + v * kLanes, low), store(scores + (v + 1) * kLanes, high);
  }
  line.total = total;
}

// This and the next take a vector of rows at most, and meanwhile fetch as many from `later`. They do so a little at a
// time, because a burst of fetches stalls the core.
template <bool kPaired, class T>
void pack_keys(const T* from, const T* later, int64_t rows, int64_t dim, float* to) {
  static thread_local Scratch spare;
  constexpr int64_t step = kLanes * (kPaired ? 2 : 1);
  for (int64_t at = 0; at < dim; at += step, to += kLanes * kKeys) {
    const int64_t columns = std::min(step, dim - at);
    prefetch(later + at * kLanes, columns * kLanes);
    if constexpr (kPaired) {
      const Words words = as_words<2>(from + at, dim, rows, columns, spare);
      transpose(words.first, words.stride, rows, columns / 2, to, kKeys);
    } else {
      transpose(from + at, dim, rows, columns, to, kKeys);
    }
  }
}

template <bool kPaired, class T>
void pack_values(const T* from, const T* later, int64_t rows, int64_t dim, float* to, int64_t stride) {
  constexpr int64_t in_word = kPaired ? 2 : 1;
  for (int64_t i = 0; i < rows; i += in_word, to += stride) {
    prefetch(later + i * dim, in_word * dim);
    if constexpr (kPaired) {
      for (int64_t at = 0; at < dim; at += kLanes) {
        Ints low = (Ints)load(from + i * dim + at, dim - at);
        Ints high = i + 1 < rows ? (Ints)load(from + (i + 1) * dim + at, dim - at) : Ints{};
        store(to + at, (Floats)((low >> 16 & 0xffff) | high));
      }
    } else {
      widen(from + i * dim, 1, dim, to, stride);
    }
  }
}

// Fills a block with `count` keys from `position`.
template <bool kPaired, class T>
void pack(const Head<T>& head, int64_t position, int64_t count, Block& block) {
  constexpr int64_t in_word = kPaired ? 2 : 1;
  const int64_t key_dim = head.key_dim, value_dim = head.value_dim;
  for (int64_t row = 0; row < count; row += kLanes) {
    const int64_t rows = std::min<int64_t>(kLanes, count - row);
    const int64_t slot = head.pages.slot(position + row), later = head.pages.slot(position + row + 2 * kLanes);
    const T *values = head.values + slot * value_dim, *later_values = head.values + later * value_dim;
    pack_keys<kPaired>(head.keys + slot * key_dim, head.keys + later * key_dim, rows, key_dim, block.keys + row);
    if (head.is_latent())
      pack_keys<kPaired>(values, later_values, rows, value_dim, block.keys + key_dim / in_word * kKeys + row);
    float* const packed_values = block.values + row / in_word * block.value_stride;
    pack_values<kPaired>(values, later_values, rows, value_dim, packed_values, block.value_stride);
    if constexpr (sizeof(T) == 1) {
      store(block.key_scales + row, load(head.key_scales + slot, rows));
      store(block.value_scales + row, load(head.value_scales + slot, rows));
    }
  }
}

// Packing a block takes longer than multiplying a few lines by it, as decode has. So the next three read BF16 where
// it lies, a vector of rows at a time, and meanwhile fetch as many from `later`.
constexpr int kFewLines = 8, kPair = 2 * kLanes;

inline Floats words_at(const void* from) { return load(static_cast<const float*>(from)); }

template <int kCount>
void score_in_place(const Bf16* keys, const Bf16* later, int64_t rows, int64_t dim, const float* queries,
                    float* scores) {
  Floats sums[kCount][kLanes];
  for (int row = 0; row < kLanes; ++row, keys += row < rows ? dim : 0) {
    Floats own[kCount] = {};
    for (int64_t at = 0; at < dim; at += kPair, later += kPair) {
      __builtin_prefetch(later);
      for (int line = 0; line < kCount; ++line)
        own[line] = add_pairs(own[line], load(queries + line * dim + at / 2), words_at(keys + at));
    }
    for (int line = 0; line < kCount; ++line) sums[line][row] = own[line];
  }
  for (int line = 0; line < kCount; ++line) store(scores + line * kKeys, sums_of(sums[line]));
}

template <int kCount>
void mix_in_place(const Bf16* values, const Bf16* later, int64_t rows, int64_t dim, const float* weights,
                  float* weighted) {
  for (int64_t at = 0; at < dim; at += kPair) {
    Floats even[kCount] = {}, odd[kCount] = {};  // columns
    for (int64_t row = 0; row < rows; row += 2, later += 2 * kPair) {
      prefetch(later, 2 * kPair);
      const Ints first = (Ints)words_at(values + row * dim + at);
      const Ints second = row + 1 < rows ? (Ints)words_at(values + (row + 1) * dim + at) : Ints{};
      for (int line = 0; line < kCount; ++line) {
        const Floats pair = splat(weights[line * kKeys + row / 2]);
        even[line] = add_pairs(even[line], pair, (Floats)((first & 0xffff) | second << 16));
        odd[line] = add_pairs(odd[line], pair, (Floats)((first >> 16 & 0xffff) | (second & ~0xffff)));
      }
    }
    for (int line = 0; line < kCount; ++line) {
      float* const to = weighted + line * dim + at;
      store(to, load(to) + interleave<0>(even[line], odd[line]));
      store(to + kLanes, load(to + kLanes) + interleave<kLanes / 2>(even[line], odd[line]));
    }
  }
}

// One block of `held` keys from `position`.
template <int kCount = kFewLines>
void attend_in_place(const Head<Bf16>& head, const Block& block, int64_t position, int64_t held, int64_t count,
                     Line* lines, const float* queries, float* scores, float* weighted) {
  if constexpr (kCount > 1)
    if (count < kCount)
      return attend_in_place<kCount - 1>(head, block, position, held, count, lines, queries, scores, weighted);
  constexpr int kAhead = 3;
  const int64_t key_dim = head.key_dim, dim = head.value_dim, vectors = parts(held, kLanes);
  // In the order of reading: the keys, the values, and then the next block's keys, or else the next head's.
  const Bf16* order[2 * kKeys / kLanes + kAhead];
  for (int64_t v = 0; v < vectors; ++v) {
    const int64_t slot = head.pages.slot(position + v * kLanes);
    order[v] = head.keys + slot * key_dim, order[vectors + v] = head.values + slot * dim;
  }
  const bool is_last = position + held >= lines[kCount - 1].end_key;
  for (int64_t v = 0, next = is_last ? lines[0].first_key : position + held; v < kAhead; ++v)
    order[2 * vectors + v] = head.keys + (head.pages.slot(next + v * kLanes) + is_last * head.pages.size) * key_dim;
  for (int64_t v = 0; v < vectors; ++v)
    score_in_place<kCount>(order[v], order[v + kAhead], held - v * kLanes, key_dim, queries, scores + v * kLanes);
  for (int i = 0; i < kCount; ++i)
    softmax_step<true>(head, block, position, held, lines[i], scores + i * kKeys, weighted + i * dim);
  for (int64_t v = 0; v < vectors; ++v)
    mix_in_place<kCount>(order[vectors + v], order[vectors + v + kAhead], std::min<int64_t>(kLanes, held - v * kLanes),
                         dim, scores + v * kLanes / 2, weighted);
}

// For `count` lines from line `first`. The three arrays begin at the first query head of this KV head.
template <bool kPaired, class T, class Q>
void attend(const Head<T>& head, int64_t first, int64_t count, const Q* queries, Results output, float* log_total) {
  static thread_local Scratch spare;
  constexpr int64_t in_word = kPaired ? 2 : 1;
  const int64_t dim = head.value_dim, padded = parts(dim, kLanes) * kLanes;
  const int64_t query_stride = parts(head.query_dim, kLanes) * kLanes, key_words = head.key_dim / in_word;
  float* const keys = spare((kKeys + kLines) * (query_stride + padded) + 2 * kTile * kKeys);
  Block block{keys, keys + kKeys * query_stride, padded};
  float *weighted = block.values + kKeys * padded, *own = weighted + kLines * padded;
  float* scores = own + kLines * query_stride;
  std::fill_n(weighted, count * padded, 0.f);
  Line lines[kLines];
  int64_t end = 0;
  for (int64_t i = 0; i < count; ++i) {
    lines[i] = {Floats{}, kMasked, head.first_key(first + i), head.end_key(first + i)};
    end = std::max(end, lines[i].end_key);
    const Q* query = queries + head.place(first + i) * head.query_dim;
    if constexpr (kPaired)
      std::memcpy(own + i * query_stride, query, head.query_dim * sizeof(Q));
    else
      widen(query, 1, head.query_dim, own + i * query_stride, query_stride);
  }

  for (int64_t at = lines[0].first_key, held; at < end; at += held) {
    held = std::min(end - at, head.pages.block_from(at));
    if constexpr (kPaired && sizeof(T) == 2)
      if (count <= kFewLines && !head.is_latent() && head.key_dim % kPair == 0 && dim % kPair == 0) {
        attend_in_place(head, block, at, held, count, lines, own, scores, weighted);
        continue;
      }
    pack<kPaired>(head, at, held, block);
    for (int64_t tile = 0; tile < count; tile += kTile) {
      const int64_t size = std::min(kTile, count - tile), seen = std::min(held, lines[tile + size - 1].end_key - at);
      if (seen <= 0) continue;
      auto score = [&](int64_t word, int64_t words, float* to) {
        const float* lanes = own + tile * query_stride + word;
        multiply<in_word>({lanes, query_stride, keys + word * kKeys, kKeys, to, kKeys, words}, size, seen);
      };
      score(0, key_words, scores);
      if (head.is_latent()) score(key_words, dim / in_word, scores + kTile * kKeys);
      for (int64_t i = 0; i < size; ++i)
        softmax_step<kPaired>(head, block, at, seen, lines[tile + i], scores + i * kKeys,
                              weighted + (tile + i) * padded);
      float* const sums = weighted + tile * padded;
      multiply<in_word>({scores, kKeys, block.values, padded, sums, padded, parts(seen, in_word), true}, size, dim);
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    const float total = sum(lines[i].total), share = total == 0 ? 1 : 1 / total;
    const int64_t place = head.place(first + i);
    for (int64_t at = 0; at < dim; at += kLanes)
      (output + (place * dim + at)).store(load(weighted + i * padded + at) * share, dim - at);
    log_total[place] = lines[i].peak - std::log(share);
  }
}
