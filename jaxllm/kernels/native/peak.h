// Multiply-adds on registers alone. A product must also load its operands, so none can be faster than this.
#pragma once

#include "threads.h"
#include "vectors.h"

// Each multiply-add adds 1 to a lane, so the sums count the work that was really done.
template <bool kPaired>
int64_t count_multiply_adds(int steps) {
  volatile float hidden = 1;  // from the compiler, which would otherwise skip the multiplications
  const Floats one = splat(hidden);
  Floats sums[kSums];
  for (int i = 0; i < kSums; ++i) sums[i] = splat(i);  // unlike, or the compiler would compute only one
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) {
      if constexpr (kPaired)
        sums[i] = add_pairs(sums[i], narrow(one, one), narrow(one, one));
      else
        sums[i] = sums[i] * one + one;
    }
  }
  int64_t count = 0;
  for (int i = 0; i < kSums; ++i) count += sum(sums[i] - splat(i));
  return count;
}

// Keeps every thread busy for some milliseconds, and returns the floating-point operations done.
template <bool kPaired>
int64_t peak_flops(Threads& threads) {
  constexpr int kSteps = 1 << 14;  // so few that float32 counts them exactly
  constexpr int kTasksEach = 64;
  std::atomic<int64_t> count{0};
  threads.run(kTasksEach * threads.size(), [&](int64_t) { count += count_multiply_adds<kPaired>(kSteps); });
  return 2 * count;
}
