// The resize's vectors: all that differs between AVX-512, AVX2 and the portable build.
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

// The 16-bit lanes in a vector.
#if defined(__AVX512BW__)
constexpr int kLanes = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
// The bytes in a vector.
constexpr int kBlock = 2 * kLanes;
constexpr int kFloats = kBlock / sizeof(float), kDoubles = kBlock / sizeof(double);

typedef uint16_t Words __attribute__((vector_size(kBlock)));
typedef int16_t SignedWords __attribute__((vector_size(kBlock)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef uint32_t Pairs __attribute__((vector_size(kBlock)));
typedef float Floats __attribute__((vector_size(kBlock)));
typedef double Doubles __attribute__((vector_size(kBlock)));
typedef int32_t Integers __attribute__((vector_size(kBlock / 2)));  // one for each of the doubles

// A weight is stored twice over, since only a 32-bit broadcast is a plain load.
using Weight = uint32_t;
INLINE Words broadcast(Weight weight) { return (Words)(Pairs{} + weight); }

INLINE Words load(const void* from) {
  Words words;
  std::memcpy(&words, from, sizeof words);
  return words;
}

// Each build defines these. The zips work within each 16 bytes of a vector.
INLINE Words scale(Words a, Words weight);         // the product over 2**16, truncated
INLINE Words scale_signed(Words a, Words weight);  // the signed product over 2**15, rounded
INLINE Words twice_saturated(Words a);             // of signed lanes
INLINE Words zip_low(Words a, Words b);
INLINE Words zip_high(Words a, Words b);
INLINE Words zip_low_bytes(Words a, Words b);
INLINE Words zip_high_bytes(Words a, Words b);
INLINE Words repeat_byte(Words pairs, uint16_t odd);  // the even or the odd byte of each lane, in both of its halves
INLINE Words narrow(Words a, Words b);                // the signed lanes of both, each saturated to a signed byte
INLINE Floats load_as_floats(const uint8_t* from);
// 16 bytes of a row, and of every eighth row below it.
INLINE Words load_rows(const uint8_t* from, int64_t stride);
INLINE void store_rows(uint8_t* to, int64_t stride, Words words);
// The same with 32 bytes of each row, of which `left` has the first 16.
INLINE void store_rows(uint8_t* to, int64_t stride, Words left, Words right);

#ifdef __AVX2__

#ifdef __AVX512BW__
using Native = __m512i;
#define NATIVE(name, a, b) (Words) _mm512_##name((Native)(a), (Native)(b))
#else
using Native = __m256i;
#define NATIVE(name, a, b) (Words) _mm256_##name((Native)(a), (Native)(b))
#endif

INLINE Words scale(Words a, Words weight) { return NATIVE(mulhi_epu16, a, weight); }
INLINE Words scale_signed(Words a, Words weight) { return NATIVE(mulhrs_epi16, a, weight); }
INLINE Words twice_saturated(Words a) { return NATIVE(adds_epi16, a, a); }
INLINE Words zip_low(Words a, Words b) { return NATIVE(unpacklo_epi16, a, b); }
INLINE Words zip_high(Words a, Words b) { return NATIVE(unpackhi_epi16, a, b); }
INLINE Words zip_low_bytes(Words a, Words b) { return NATIVE(unpacklo_epi8, a, b); }
INLINE Words zip_high_bytes(Words a, Words b) { return NATIVE(unpackhi_epi8, a, b); }

INLINE Words repeat_byte(Words pairs, uint16_t odd) {
  alignas(64) static constexpr uint16_t kEven[32] = {0, 2, 4, 6, 8, 10, 12, 14, 0, 2, 4, 6, 8, 10, 12, 14,
                                                     0, 2, 4, 6, 8, 10, 12, 14, 0, 2, 4, 6, 8, 10, 12, 14};
  return NATIVE(shuffle_epi8, pairs, (load(kEven) + odd) * 257);
}

INLINE __m256i load_two_rows(const uint8_t* from, int64_t stride) {
  const __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i*)from));
  return _mm256_inserti128_si256(low, _mm_loadu_si128((const __m128i*)(from + 8 * stride)), 1);
}

#endif

#if defined(__AVX512BW__)

INLINE Words narrow(Words a, Words b) {
  return NATIVE(permutexvar_epi64, _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), NATIVE(packs_epi16, a, b));
}

INLINE Floats load_as_floats(const uint8_t* from) {
  return (Floats)_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from)));
}

INLINE Words load_rows(const uint8_t* from, int64_t stride) {
  const Native low = _mm512_castsi256_si512(load_two_rows(from, stride));
  return (Words)_mm512_inserti64x4(low, load_two_rows(from + 16 * stride, stride), 1);
}

INLINE void store_rows(uint8_t* to, int64_t stride, Words words) {
  _mm_storeu_si128((__m128i*)to, _mm512_castsi512_si128((Native)words));
  _mm_storeu_si128((__m128i*)(to + 8 * stride), _mm512_extracti32x4_epi32((Native)words, 1));
  _mm_storeu_si128((__m128i*)(to + 16 * stride), _mm512_extracti32x4_epi32((Native)words, 2));
  _mm_storeu_si128((__m128i*)(to + 24 * stride), _mm512_extracti32x4_epi32((Native)words, 3));
}

INLINE void store_rows(uint8_t* to, int64_t stride, Words left, Words right) {
  const Native orders[] = {_mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15)};
  UNROLL for (int half = 0; half < 2; ++half, to += 16 * stride) {
    const Native two_rows = _mm512_permutex2var_epi64((Native)left, orders[half], (Native)right);
    _mm256_storeu_si256((__m256i*)to, _mm512_castsi512_si256(two_rows));
    _mm256_storeu_si256((__m256i*)(to + 8 * stride), _mm512_extracti64x4_epi64(two_rows, 1));
  }
}

#elif defined(__AVX2__)

INLINE Words narrow(Words a, Words b) {
  return (Words)_mm256_permute4x64_epi64((Native)NATIVE(packs_epi16, a, b), 0b11011000);
}

INLINE Floats load_as_floats(const uint8_t* from) {
  return (Floats)_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}

INLINE Words load_rows(const uint8_t* from, int64_t stride) { return (Words)load_two_rows(from, stride); }

INLINE void store_rows(uint8_t* to, int64_t stride, Words words) {
  _mm_storeu_si128((__m128i*)to, _mm256_castsi256_si128((Native)words));
  _mm_storeu_si128((__m128i*)(to + 8 * stride), _mm256_extracti128_si256((Native)words, 1));
}

INLINE void store_rows(uint8_t* to, int64_t stride, Words left, Words right) {
  _mm256_storeu_si256((Native*)to, _mm256_permute2x128_si256((Native)left, (Native)right, 0x20));
  _mm256_storeu_si256((Native*)(to + 8 * stride), _mm256_permute2x128_si256((Native)left, (Native)right, 0x31));
}

#else

INLINE Words scale(Words a, Words weight) {
  uint16_t left[kLanes], right[kLanes], product[kLanes];  // arrays, which compilers vectorise more readily
  std::memcpy(left, &a, sizeof a);
  std::memcpy(right, &weight, sizeof weight);
  for (int lane = 0; lane < kLanes; ++lane) product[lane] = uint32_t(left[lane]) * right[lane] >> 16;
  return load(product);
}

INLINE Words scale_signed(Words a, Words weight) {
  int16_t left[kLanes], right[kLanes], high[kLanes];
  std::memcpy(left, &a, sizeof a);
  std::memcpy(right, &weight, sizeof weight);
  for (int lane = 0; lane < kLanes; ++lane) high[lane] = int32_t(left[lane]) * right[lane] >> 16;
  return (load(high) << 1) + ((((a * weight) >> 14) + 1) >> 1);
}

INLINE Words clamp_signed(Words words, int16_t least, int16_t most) {
  SignedWords a = (SignedWords)words;
  a = a < least ? SignedWords{} + least : a;
  return (Words)(a > most ? SignedWords{} + most : a);
}

INLINE Words twice_saturated(Words a) {
  const Words doubled = clamp_signed(a, INT16_MIN / 2, INT16_MAX / 2) << 1;
  return doubled - (Words)((SignedWords)a > INT16_MAX / 2);  // a true comparison is -1, and the limit is odd
}

template <int From>
INLINE Words zip_bytes(Words left, Words right) {
  typedef uint8_t Block __attribute__((vector_size(kBlock)));
  const Block a = (Block)left, b = (Block)right;
  return (Words)Block{a[From],     b[From],     a[From + 1], b[From + 1], a[From + 2], b[From + 2],
                      a[From + 3], b[From + 3], a[From + 4], b[From + 4], a[From + 5], b[From + 5],
                      a[From + 6], b[From + 6], a[From + 7], b[From + 7]};
}

INLINE Words zip_low(Words a, Words b) { return Words{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]}; }
INLINE Words zip_high(Words a, Words b) { return Words{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]}; }
INLINE Words zip_low_bytes(Words a, Words b) { return zip_bytes<0>(a, b); }
INLINE Words zip_high_bytes(Words a, Words b) { return zip_bytes<8>(a, b); }
INLINE Words repeat_byte(Words pairs, uint16_t odd) { return (odd ? pairs >> 8 : pairs & 0xff) * 257; }

INLINE Words narrow(Words a, Words b) {
  const Bytes halves[] = {__builtin_convertvector(clamp_signed(a, INT8_MIN, INT8_MAX), Bytes),
                          __builtin_convertvector(clamp_signed(b, INT8_MIN, INT8_MAX), Bytes)};
  return load(halves);
}

INLINE Floats load_as_floats(const uint8_t* from) {
  return Floats{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
}

INLINE Words load_rows(const uint8_t* from, int64_t) { return load(from); }
INLINE void store_rows(uint8_t* to, int64_t, Words words) { std::memcpy(to, &words, sizeof words); }

INLINE void store_rows(uint8_t* to, int64_t stride, Words left, Words right) {
  store_rows(to, stride, left);
  store_rows(to + kBlock, stride, right);
}

#endif

// Transposes 8 by 8 lanes, in each 16 bytes of the vectors. With `OfBytes` it transposes 8 by 16 bytes, so that each
// vector gets one column in its low 8 bytes and the next in its high ones.
template <bool OfBytes = false>
INLINE void transpose(Words (&words)[8]) {
  UNROLL for (int round = 0; round < 3; ++round) {
    Words zipped[8];
    UNROLL for (int i = 0; i < 4; ++i) {
      const Words a = words[i], b = words[i + 4];
      zipped[2 * i] = OfBytes ? zip_low_bytes(a, b) : zip_low(a, b);
      zipped[2 * i + 1] = OfBytes ? zip_high_bytes(a, b) : zip_high(a, b);
    }
    UNROLL for (int i = 0; i < 8; ++i) words[i] = zipped[i];
  }
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace
