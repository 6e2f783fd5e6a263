// The rows of x in 8 bits, as `Int8Form.quantized_inputs` in spec/forms.py makes them, but unsigned.
#pragma once

#include "threads.h"
#include "vectors.h"

// Writes no further than `count`. GCC would take the lanes out one by one, so x86 gets its instructions by name.
inline void store_lowest_bytes(uint8_t* to, Ints x, int64_t count) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)x);
#elif defined(__AVX2__)
  const __m256i lowest = (__m256i)(x & 255);
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(lowest), _mm256_extracti128_si256(lowest, 1));
  const __m128i bytes = _mm_packus_epi16(halves, halves);
#else
  const uint8_t bytes[] = {uint8_t(x[0]), uint8_t(x[1]), uint8_t(x[2]), uint8_t(x[3])};
#endif
  count >= kLanes ? std::memcpy(to, &bytes, kLanes) : std::memcpy(to, &bytes, count);
}

class QuantizedInputs {
 public:
  // Its memory is the calling thread's, and lasts until that thread makes another.
  QuantizedInputs(Threads& threads, const Bf16* x, int64_t rows, int64_t inputs) {
    static thread_local Scratch for_codes, for_rows;
    codes_ = reinterpret_cast<uint8_t*>(for_codes(rows * inputs / 4));
    of_rows_ = reinterpret_cast<Row*>(for_rows(2 * rows));
    constexpr int64_t kRowsATask = 16;
    threads.run(parts(rows, kRowsATask), [&](int64_t task) {
      for (int64_t row = task * kRowsATask; row < std::min(rows, (task + 1) * kRowsATask); ++row)
        of_rows_[row] = quantize(x + row * inputs, inputs, codes_ + row * inputs);
    });
  }

  const float* words() const { return reinterpret_cast<const float*>(codes_); }

  // A row's results, from the sums of its codes times those of some outputs, and the sums of the latter alone.
  Floats scaled(int64_t row, Unsigned sums, Unsigned row_sums) const {
    return __builtin_convertvector((Ints)(sums - of_rows_[row].zero_point * row_sums), Floats) * of_rows_[row].scale;
  }

 private:
  struct Row {
    float scale;
    uint32_t zero_point;
  };

  static Row quantize(const Bf16* x, int64_t inputs, uint8_t* codes) {
    // Read as signed, the largest bits are the highest value's. As unsigned, the lowest's. NaN beats both.
    int16_t highest = 0;
    Bf16 lowest = 0x8000;
    for (int64_t at = 0; at < inputs; ++at) {
      highest = std::max<int16_t>(highest, x[at]);
      lowest = std::max(lowest, x[at]);
    }
    const Bf16 ends[] = {Bf16(highest), lowest};
    const Floats range = load(ends, 2);
    const float scale = (range[0] - range[1]) / 255, divisor = scale == 0 ? 1 : scale;
    const float zero_point = std::isfinite(scale) ? std::nearbyint(-range[1] / divisor) : 0;
    for (int64_t at = 0; at < inputs; at += kLanes) {
      const Floats shifted = load(x + at, inputs - at) / divisor + kRounder + zero_point;
      store_lowest_bytes(codes + at, (Ints)(shifted > kRounder + 255 ? kRounder + 255 : shifted), inputs - at);
    }
    return {scale, uint32_t(zero_point)};
  }

  uint8_t* codes_;
  Row* of_rows_;
};
