// Vector arithmetic at the width of the machine that compiles it, and the one matrix product built on it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24;  // kSums is how many vectors a product may keep in registers
#elif defined(__AVX2__)
constexpr int kLanes = 8, kSums = 12;
#else
constexpr int kLanes = 4, kSums = 12;
#endif
constexpr int kPanel = kSums / 6 * kLanes;  // columns that `multiply` takes at once

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Unsigned = uint32_t __attribute__((vector_size(4 * kLanes)));  // for sums that may wrap around
using Bf16 = uint16_t;
enum class Fp8 : uint8_t {};  // E4M3

inline int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }
inline Floats splat(float x) { return x - Floats{}; }
inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

inline Floats load(const float* from) {
  Floats x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

// GCC widens integers poorly by itself, so x86 gets its instructions by name.
template <class T>
Ints load_integers(const T* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 1)
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from));
  else
    return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 1)
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
  else
    return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

inline Floats load(const Bf16* from) { return (Floats)(load_integers(from) << 16); }
inline Floats load(const int8_t* from) { return __builtin_convertvector(load_integers(from), Floats); }

// Floats of a sign bit, then an exponent, and `kMantissa` bits. The sign is bit `kSign`, and any above it are ignored.
// No step makes a subnormal float32, which XLA's threads would flush to zero.
template <int kSign, int kMantissa>
Floats short_floats(Ints codes) {
  constexpr int kBias = (1 << (kSign - kMantissa - 1)) - 1;
  constexpr float kSmallest = 2.f / (1 << (kBias + kMantissa));
  const Ints size = codes & ((1 << kSign) - 1);
  const Ints normal = (size << (23 - kMantissa)) + ((127 - kBias) << 23);
  const Ints subnormal = (Ints)(__builtin_convertvector(size, Floats) * kSmallest);
  return (Floats)((size < (1 << kMantissa) ? subnormal : normal) | (((codes & (1 << kSign)) != 0) & INT32_MIN));
}

constexpr float kFp8Unit = 256;  // what `load` divides an FP8 value by

inline Floats load(const Fp8* from) {
#if defined(__AVX2__) && defined(__F16C__)
  // In a float16, the same bits mean that. The one code that is NaN carries into the top bit of its exponent.
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  const auto as_float16 = [](Halves codes) {
    const Halves bits = (codes << 7) & int16_t(0xBF80);
    return bits | ((bits + 0x80) & 0x4000);
  };
#ifdef __AVX512F__
  return _mm512_cvtph_ps((__m256i)as_float16((Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from))));
#else
  return _mm256_cvtph_ps((__m128i)as_float16((Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from))));
#endif
#else
  const Ints codes = load_integers(reinterpret_cast<const int8_t*>(from));
  return (codes & 127) == 127 ? splat(NAN) : short_floats<7, 3>(codes) / kFp8Unit;
#endif
}

// Reads no further than `count`, and fills up with zeros.
template <class T>
Floats load(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  const __mmask16 mask = (1 << std::max<int64_t>(count, 0)) - 1;
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask, from);
  if constexpr (sizeof(T) == 2)
    return (Floats)((Ints)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from)) << 16);
#endif
  T padded[kLanes] = {};
  std::memcpy(padded, from, std::max<int64_t>(count, 0) * sizeof(T));
  return load(padded);
}

// Alternate lanes of `a` and `b`, from lane `kFirst` of each.
template <int kFirst, int... kLane>
Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

template <int kFirst>
Floats interleave(Floats a, Floats b) {
  return interleave<kFirst>(a, b, std::make_integer_sequence<int, kLanes>());
}

// It takes the vectors for one array, and interleaves that array's halves.
template <int kCount>
__attribute__((always_inline)) inline void shuffle_perfectly(Floats* x) {
  Floats mixed[kCount];
  for (int i = 0; i < kCount / 2; ++i) {
    mixed[2 * i] = interleave<0>(x[i], x[i + kCount / 2]);
    mixed[2 * i + 1] = interleave<kLanes / 2>(x[i], x[i + kCount / 2]);
  }
  for (int i = 0; i < kCount; ++i) x[i] = mixed[i];
}

// GCC would otherwise load it again for each use.
inline Floats in_register(Floats x) {
#ifdef __AVX2__
  asm("" : "+v"(x));
#endif
  return x;
}

inline Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Only the lowest bits of each of `lanes` count.
inline Floats permute(Floats x, Ints lanes) {
#ifdef __clang__
  return __builtin_shufflevector(x, lanes);
#else
  return __builtin_shuffle(x, lanes);
#endif
}

template <class Combine>
float reduce(Floats x, Combine combine) {
  for (int width = 1; width < kLanes; width *= 2) x = combine(interleave<0>(x, x), interleave<kLanes / 2>(x, x));
  return x[0];
}

inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline float sum(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

// Lane i of the result is the sum of vector i, whose bits are taken for those of `Numbers`. It overwrites the vectors.
template <class Numbers = Floats>
inline Floats sums_of(Floats* x) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half; half /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i)
      x[i] = (Floats)((Numbers)interleave<0>(x[i], x[i + half]) + (Numbers)interleave<kLanes / 2>(x[i], x[i + half]));
  return x[0];
}

constexpr float kRounder = 12582912;  // adding 1.5 * 2^23 rounds to an integer, and leaves that in the lowest bits

// For x <= 0: a power of two, times a Taylor series of the rest.
inline Floats exponential(Floats x) {
  Floats shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  Floats rest = x - power * 0.693359375f + power * 2.12194440e-4f, series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * rest + term;
  return x < -87.f ? Floats{} : series * (Floats)(((Ints)shifted + 127) << 23);
}

inline Floats sigmoid(Floats x) {
  const Floats small = exponential(x > 0 ? -x : x);
  return (x > 0 ? splat(1) : small) / (1 + small);
}

// The nearest value that a T holds.
template <class T>
Floats rounded(Floats x) {
  if constexpr (sizeof(T) == 4) return x;
  const Ints bits = x == x ? (Ints)x : (Ints)splat(NAN);
  return (Floats)((bits + 0x7fff + (bits >> 16 & 1)) & ~0xffff);
}

// An array of results, in float32 or in BF16.
struct Results {
  void* start;
  bool is_narrow;

  int64_t bytes_in(int64_t count) const { return count * (is_narrow ? 2 : 4); }
  Results operator+(int64_t count) const { return {static_cast<char*>(start) + bytes_in(count), is_narrow}; }
  void clear(int64_t count) const { std::memset(start, 0, bytes_in(count)); }
  Floats as_stored(Floats x) const { return is_narrow ? rounded<Bf16>(x) : x; }

  // Writes no further than `count`.
  void store(Floats x, int64_t count) const {
    using Halves = Bf16 __attribute__((vector_size(2 * kLanes)));
    auto copy = [&](auto from) {
      count >= kLanes ? std::memcpy(start, &from, sizeof from) : std::memcpy(start, &from, count * sizeof from[0]);
    };
    is_narrow ? copy(__builtin_convertvector((Ints)rounded<Bf16>(x) >> 16, Halves)) : copy(x);
  }
};

template <class T>
void prefetch(const T* from, int64_t count) {
  for (int64_t at = 0; at < count; at += 64 / sizeof(T)) __builtin_prefetch(from + at);
}

// Rows are padded with zeros to whole vectors.
template <class T>
void widen(const T* from, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; ++row, from += columns, to += to_stride) {
    int64_t at = 0;
    for (; at + kLanes <= columns; at += kLanes) store(to + at, load(from + at));
    if (at < columns) store(to + at, load(from + at, columns - at));
  }
}

// Writes whole vectors, padded with zeros.
template <class T>
void transpose(const T* from, int64_t stride, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; row += kLanes)
    for (int64_t column = 0; column < columns; column += kLanes) {
      const T* corner = from + row * stride + column;
      Floats square[kLanes];
      bool whole = row + kLanes <= rows && column + kLanes <= columns;
      if (whole)
        for (int i = 0; i < kLanes; ++i) square[i] = load(corner + i * stride);
      else
        for (int i = 0; i < kLanes; ++i)
          square[i] = row + i < rows ? load(corner + i * stride, columns - column) : Floats{};
#pragma GCC unroll 4
      for (int width = 1; width < kLanes; width *= 2) shuffle_perfectly<kLanes>(square);
      float* out = to + column * to_stride + row;
      if (whole)
        for (int i = 0; i < kLanes; ++i) store(out + i * to_stride, square[i]);
      else
        for (int i = 0; i < kLanes && column + i < columns; ++i) store(out + i * to_stride, square[i]);
    }
}

// Memory that a thread keeps from call to call, since fresh pages are slow.
class Scratch {
 public:
  float* operator()(int64_t floats) {
    const size_t needed = parts(floats, kLanes);
#ifdef __SANITIZE_ADDRESS__
    vectors_ = std::vector<Floats>(needed);  // room left by an earlier call would hide an overrun
#endif
    if (needed > vectors_.size()) vectors_.resize(needed);
    return reinterpret_cast<float*>(vectors_.data());
  }

 private:
  std::vector<Floats> vectors_;
};

// A word holds `kInWord` values: a float32, two BF16 or four int8. One instruction multiplies all of them.
#if defined(__AVX512BF16__) && defined(JAXLLM_PAIRS)
#define JAXLLM_HAS_PAIRS
template <class A, class B>
constexpr bool kCanPair = sizeof(A) == 2 && sizeof(B) <= 2;  // BF16 holds every int8 and FP8 exactly
inline Floats narrow(Floats low, Floats high) { return (Floats)_mm512_cvtne2ps_pbh(high, low); }
inline Floats add_pairs(Floats total, Floats a, Floats b) { return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b); }
#else
template <class A, class B>
constexpr bool kCanPair = false;
Floats narrow(Floats, Floats), add_pairs(Floats, Floats, Floats);  // never called
#endif

// Words of two BF16, from floats that BF16 holds.
inline Floats paired(Floats low, Floats high) { return (Floats)((Unsigned)low >> 16 | (Unsigned)high); }

// VNNI takes the bytes of `b` for unsigned ones, and its sums are int32.
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
constexpr bool kHasVnni = true;
inline Floats add_quads(Floats total, Floats a, Floats b) {
#ifdef __AVX512VNNI__
  return (Floats)_mm512_dpbusd_epi32((__m512i)total, (__m512i)b, (__m512i)a);
#else
  return (Floats)_mm256_dpbusd_avx_epi32((__m256i)total, (__m256i)b, (__m256i)a);
#endif
}
#else
constexpr bool kHasVnni = false;
Floats add_quads(Floats, Floats, Floats);  // never called
#endif

template <int kInWord>
Floats multiply_add(Floats total, Floats a, Floats b) {
  if constexpr (kInWord == 4)
    return add_quads(total, a, b);
  else if constexpr (kInWord == 2)
    return add_pairs(total, a, b);
  else
    return total + a * b;
}

struct Words {
  const float* first;
  int64_t stride;
};

// Rows of `count` values as the words that `multiply` takes. If they are not stored so, they are converted into
// `spare`.
template <int kInWord, class T>
Words as_words(const T* from, int64_t stride, int64_t rows, int64_t count, Scratch& spare) {
  if constexpr (sizeof(T) * kInWord == 4) return {reinterpret_cast<const float*>(from), stride / kInWord};
  const int64_t padded = parts(count, kInWord * kLanes) * kLanes;
  float* const words = spare(rows * padded);
  for (float* to = words; to < words + rows * padded; to += padded, from += stride) {
    if constexpr (kInWord == 2) {
      int64_t at = 0;
      for (; at + 2 * kLanes <= count; at += 2 * kLanes)
        store(to + at / 2, narrow(load(from + at), load(from + at + kLanes)));
      if (at < count)
        store(to + at / 2, narrow(load(from + at, count - at), load(from + at + kLanes, count - at - kLanes)));
    } else {
      widen(from, 1, count, to, 0);
    }
  }
  return {words, padded};
}

// What is read next, to be fetched meanwhile.
struct Ahead {
  const void* from = nullptr;
  int64_t bytes = 0;  // for each word of `a`
};

// c = a @ b, or c += a @ b. Each word of `a` is broadcast from where it lies, so `a` needs no packing.
struct Product {
  const float* a;
  int64_t a_stride;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride, depth;
  bool accumulate = false;
  Ahead ahead = {};
};

template <int kInWord, int kVectors, int kRows = std::min(kSums / kVectors, 12)>
void multiply_rows(Product p, int64_t rows) {
  for (; rows >= kRows; rows -= kRows, p.a += kRows * p.a_stride, p.c += kRows * p.c_stride) {
    Floats sums[kRows][kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] =
          p.accumulate ? load(p.c + i / kVectors * p.c_stride + i % kVectors * kLanes) : Floats{};
    for (int64_t k = 0; k < p.depth; ++k) {
      __builtin_prefetch(p.ahead.from, 0, 2);
      p.ahead.from = static_cast<const char*>(p.ahead.from) + kRows * p.ahead.bytes;
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i) {
        int row = i / kVectors, v = i % kVectors;
        Floats a = splat(p.a[row * p.a_stride + k]), b = load(p.b + k * p.b_stride + v * kLanes);
        sums[row][v] = multiply_add<kInWord>(sums[row][v], a, b);
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i)
      store(p.c + i / kVectors * p.c_stride + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }
  if constexpr (kRows > 1)
    if (rows) multiply_rows<kInWord, kVectors, kRows / 2>(p, rows);
}

// `b` and `c` must be padded to whole vectors.
template <int kInWord, int kVectors = kPanel / kLanes>
void multiply(Product p, int64_t rows, int64_t columns) {
  if (!p.ahead.from) p.ahead.from = p.b;
  for (; columns > (kVectors - 1) * kLanes; columns -= kVectors * kLanes) {
    multiply_rows<kInWord, kVectors>(p, rows);
    p.b += kVectors * kLanes, p.c += kVectors * kLanes;
  }
  if constexpr (kVectors > 1)
    if (columns > 0) multiply<kInWord, kVectors / 2>(p, rows, columns);
}
