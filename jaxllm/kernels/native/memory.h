// Large arrays, whose first touch costs the system more than the arithmetic on them does.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>

// glibc returns freed memory to the system, unless it has seen a block as large freed before. It counts up to 32 MiB.
// Each step would otherwise pay for fresh pages for its logits.
inline void keep_freed_memory() {
  void* volatile block = std::malloc(31 << 20);
  std::free(block);
}

// Linux gives memory zeroed when it is first touched, so a cache costs neither time nor memory until it is used.
inline void zero_lazily(char* start, int64_t size) {
  char *first = start + size, *last = first;  // of the part that is left to Linux
#ifdef __linux__
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  const int64_t whole = (size - skipped) / kHugePage * kHugePage;
  if (whole > 0 && !madvise(start + skipped, whole, MADV_DONTNEED)) {
    first = start + skipped, last = first + whole;
    madvise(first, whole, MADV_HUGEPAGE);
  }
#endif
  std::fill(start, first, 0);
  std::fill(last, start + size, 0);
}
