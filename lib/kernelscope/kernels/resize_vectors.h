// The resize's vectors: all that differs between the two builds.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define UNROLL _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a 16-bit lane is read as an even byte below an odd one");

namespace {

constexpr int64_t kCacheLine = 64;

#ifdef __AVX2__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
// The bytes in a vector.
constexpr int kBlock = 2 * kLanes;

typedef uint16_t Words __attribute__((vector_size(kBlock)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef uint32_t Pairs __attribute__((vector_size(kBlock)));

// A weight is stored twice over, since only a 32-bit broadcast is a plain load.
using Weight = uint32_t;
INLINE Words broadcast(Weight weight) { return (Words)(Pairs{} + weight); }

INLINE Words load(const void* from) {
  Words words;
  std::memcpy(&words, from, sizeof words);
  return words;
}

#ifdef __AVX2__

INLINE Words scale(Words a, Words weight) { return (Words)_mm256_mulhi_epu16((__m256i)a, (__m256i)weight); }
INLINE Words minus_or_zero(Words a, Words b) { return (Words)_mm256_subs_epu16((__m256i)a, (__m256i)b); }
INLINE Words zip_low(Words a, Words b) { return (Words)_mm256_unpacklo_epi16((__m256i)a, (__m256i)b); }
INLINE Words zip_high(Words a, Words b) { return (Words)_mm256_unpackhi_epi16((__m256i)a, (__m256i)b); }

// 16 bytes of a row, and of the row eight below it.
INLINE Words load_rows(const uint8_t* from, int64_t stride) {
  const __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i*)from));
  return (Words)_mm256_inserti128_si256(low, _mm_loadu_si128((const __m128i*)(from + 8 * stride)), 1);
}

INLINE void store_rows(uint8_t* to, int64_t stride, Words words) {
  _mm_storeu_si128((__m128i*)to, _mm256_castsi256_si128((__m256i)words));
  _mm_storeu_si128((__m128i*)(to + 8 * stride), _mm256_extracti128_si256((__m256i)words, 1));
}

#else

INLINE Words scale(Words a, Words weight) {
  uint16_t left[kLanes], right[kLanes], product[kLanes];  // arrays, which compilers vectorise more readily
  std::memcpy(left, &a, sizeof a);
  std::memcpy(right, &weight, sizeof weight);
  for (int lane = 0; lane < kLanes; ++lane) product[lane] = uint32_t(left[lane]) * right[lane] >> 16;
  return load(product);
}

INLINE Words minus_or_zero(Words a, Words b) { return (a - b) & (Words)(a > b); }
INLINE Words zip_low(Words a, Words b) { return Words{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]}; }
INLINE Words zip_high(Words a, Words b) { return Words{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]}; }
INLINE Words load_rows(const uint8_t* from, int64_t) { return load(from); }
INLINE void store_rows(uint8_t* to, int64_t, Words words) { std::memcpy(to, &words, sizeof words); }

#endif

// Transposes 8 by 8 lanes, in each 16 bytes of the vectors.
INLINE void transpose(Words (&words)[8]) {
  UNROLL for (int round = 0; round < 3; ++round) {
    Words zipped[8];
    UNROLL for (int i = 0; i < 4; ++i) {
      zipped[2 * i] = zip_low(words[i], words[i + 4]);
      zipped[2 * i + 1] = zip_high(words[i], words[i + 4]);
    }
    UNROLL for (int i = 0; i < 8; ++i) words[i] = zipped[i];
  }
}

// The sum of a long filter's groups.
struct Total {
  double lanes[kLanes] = {};

  void add(Words words, double share) {
    uint16_t values[kLanes];
    std::memcpy(values, &words, sizeof words);
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += values[lane] * share;
  }

  Words rounded() const {
    uint16_t values[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = int32_t(lanes[lane] + 0.5);
    return load(values);
  }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace
