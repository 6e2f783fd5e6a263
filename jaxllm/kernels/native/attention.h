// Blockwise attention over a ring that is read where it lies. blockwise.py explains lines, rings and positions.
#pragma once

#include <cmath>

#include "vectors.h"

constexpr int64_t kLines = 192, kKeys = 128;  // of a block
constexpr int64_t kTile = 24;                 // lines whose scores are made at once, and stay in the first cache
constexpr float kMasked = -1e30f;

template <class T>
struct Head {
  const T *keys, *values;                  // [capacity, dim]
  const float *key_scales, *value_scales;  // [capacity], or null
  const int32_t* ahead;                    // [time], or null
  int64_t capacity, dim, group, query_heads, window;
  float scale;
  int64_t start, length, key_end;  // the first query's position, the real queries, and the end of the keys

  int64_t place(int64_t line) const { return line / group * query_heads + line % group; }  // in [time, query_heads]
  int64_t first_key(int64_t line) const { return std::max<int64_t>(start + line / group - window + 1, 0); }
  int64_t end_key(int64_t line) const {
    return std::min(start + line / group + 1 + (ahead ? ahead[line / group] : 0), key_end);
  }
};

// One query head at one position, part way through the keys.
struct Line {
  Floats total;
  float peak;
  int64_t first_key, end_key;
};

// Turns a line's scores for `keys` keys from `position` into weights, and brings `weighted` to the new peak.
template <bool kPaired, class T>
void softmax_step(const Head<T>& head, int64_t position, int64_t slot, int keys, Line& line, float* scores,
                  float* weighted) {
  const int from = std::clamp<int64_t>(line.first_key - position, 0, keys);
  const int to = std::clamp<int64_t>(line.end_key - position, 0, keys), vectors = parts(keys, 2 * kLanes) * 2;
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  Floats own[kKeys / kLanes], peaks = splat(line.peak), total = line.total;
  for (int v = 0; v < vectors; ++v, lanes += kLanes) {
    own[v] = load(scores + v * kLanes) * head.scale;
    if (head.key_scales) own[v] *= load(head.key_scales + slot + v * kLanes, keys - v * kLanes);
    if (to - from < kKeys) own[v] = (lanes >= from) & (lanes < to) ? own[v] : splat(kMasked);
    peaks = larger(peaks, own[v]);
  }
  if (float raised = reduce(peaks, larger); raised > line.peak) {
    Floats decay = exponential(splat(line.peak - raised));
    for (int64_t at = 0; at < head.dim; at += kLanes) store(weighted + at, load(weighted + at) * decay);
    total *= decay, line.peak = raised;
  }
  const float peak = std::max(line.peak, kMasked / 2);
  auto weight = [&](int v) {
    Floats plain = exponential(own[v] - peak);
    total += plain;
    return head.value_scales ? plain * load(head.value_scales + slot + v * kLanes, keys - v * kLanes) : plain;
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

// A block's keys as [words of a head, keys] and its values as [words of keys, padded], which is how `multiply` takes
// them.
template <bool kPaired, class T>
void pack(const Head<T>& head, int64_t slot, int64_t count, float* keys, float* values, int64_t padded) {
  static thread_local Scratch spare;
  const int64_t dim = head.dim;
  for (int64_t row = 0; row < count; row += kLanes) {  // in small parts, so that fetching what follows overlaps
    const int64_t rows = std::min<int64_t>(kLanes, count - row);
    const T *key = head.keys + (slot + row) * dim, *value = head.values + (slot + row) * dim;
    prefetch(key + 2 * kLanes * dim, rows * dim), prefetch(value + 2 * kLanes * dim, rows * dim);
    if constexpr (kPaired) {
      const Words words = as_words<true>(key, dim, rows, dim, spare);
      transpose(words.first, words.stride, rows, dim / 2, keys + row, kKeys);
      for (int64_t i = 0; i < rows; i += 2)
        for (int64_t at = 0; at < dim; at += kLanes) {
          Ints low = (Ints)load(value + i * dim + at, dim - at);
          Ints high = i + 1 < rows ? (Ints)load(value + (i + 1) * dim + at, dim - at) : Ints{};
          store(values + (row + i) / 2 * padded + at, (Floats)((low >> 16 & 0xffff) | high));
        }
    } else {
      transpose(key, dim, rows, dim, keys + row, kKeys);
      widen(value, rows, dim, values + row * padded, padded);
    }
  }
}

// For `count` lines from line `first`. The three arrays begin at the first query head of this KV head.
template <bool kPaired, class T, class Q>
void attend(const Head<T>& head, int64_t first, int64_t count, const Q* queries, float* output, float* log_total) {
  static thread_local Scratch spare;
  const int64_t dim = head.dim, padded = parts(dim, kLanes) * kLanes, in_word = kPaired ? 2 : 1;
  const int64_t real = std::clamp<int64_t>(head.length * head.group - first, 0, count);
  float *keys = spare(2 * (kKeys + kLines) * padded + kTile * kKeys), *values = keys + kKeys * padded;
  float *weighted = values + kKeys * padded, *own = weighted + kLines * padded, *scores = own + kLines * padded;
  std::fill_n(weighted, count * padded, 0.f);
  Line lines[kLines];
  int64_t end = 0;
  for (int64_t i = 0; i < count; ++i) {
    lines[i] = {Floats{}, kMasked, head.first_key(first + i), i < real ? head.end_key(first + i) : 0};
    end = std::max(end, lines[i].end_key);
    const Q* query = queries + head.place(first + i) * dim;
    if constexpr (kPaired)
      std::memcpy(own + i * padded, query, dim * sizeof(Q));
    else
      widen(query, 1, dim, own + i * padded, padded);
  }

  for (int64_t at = lines[0].first_key, held; at < end; at += held) {
    const int64_t slot = at % head.capacity;
    held = std::min({kKeys, end - at, head.capacity - slot});
    pack<kPaired>(head, slot, held, keys, values, padded);
    for (int64_t tile = 0; tile < real; tile += kTile) {
      const int64_t size = std::min(kTile, real - tile), seen = std::min(held, lines[tile + size - 1].end_key - at);
      if (seen <= 0) continue;
      multiply<kPaired>({own + tile * padded, padded, keys, kKeys, scores, kKeys, dim / in_word}, size, seen);
      for (int64_t i = 0; i < size; ++i)
        softmax_step<kPaired>(head, at, slot, seen, lines[tile + i], scores + i * kKeys,
                              weighted + (tile + i) * padded);
      multiply<kPaired>({scores, kKeys, values, padded, weighted + tile * padded, padded, parts(seen, in_word), true},
                        size, dim);
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    const float total = sum(lines[i].total), share = total == 0 ? 1 : 1 / total;
    const int64_t place = head.place(first + i);
    for (int64_t at = 0; at < dim; ++at) output[place * dim + at] = weighted[i * padded + at] * share;
    log_total[place] = lines[i].peak - std::log(share);
  }
}
