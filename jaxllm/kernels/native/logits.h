// Reductions over a vocabulary. XLA would write out an array of that size for each.
#pragma once

#include "vectors.h"

// The first index of the largest value, and the log of the softmax's total, which is not finite if a value is NaN.
inline void summarise(const float* row, int64_t size, int32_t& best, float& log_total) {
  const int64_t whole = size / kLanes * kLanes;
  Floats rest = splat(-INFINITY);
  std::memcpy(&rest, row + whole, (size - whole) * sizeof(float));
  Floats peaks = rest;
  for (int64_t at = 0; at < whole; at += kLanes) peaks = larger(load(row + at), peaks);
  const float peak = reduce(peaks, larger);
  // Summed in runs, since one long sum would lose the small terms.
  double total = sum(exponential(rest - peak));
  int64_t search_from = whole;
  for (int64_t run = 0; run < whole; run += 64 * kLanes) {
    Floats totals = {}, own_peaks = splat(-INFINITY);
    for (int64_t at = run; at < std::min(run + 64 * kLanes, whole); at += kLanes) {
      totals += exponential(load(row + at) - peak);
      own_peaks = larger(load(row + at), own_peaks);
    }
    total += sum(totals);
    if (run < search_from && reduce(own_peaks, larger) == peak) search_from = run;
  }
  best = std::find(row + std::min(search_from, size - 1), row + size - 1, peak) - row;
  log_total = peak + std::log(total);
}
