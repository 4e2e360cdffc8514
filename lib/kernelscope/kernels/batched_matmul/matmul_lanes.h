// Vectors, and loading and storing a row that is shorter than one.
#pragma once

#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "matmul_problem.h"

namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T, int W>
struct VectorType {
  typedef T Type __attribute__((vector_size(W * sizeof(T))));
};

template <typename T, int W>
using Vector = typename VectorType<T, W>::Type;

template <int W, typename T>
INLINE Vector<T, W> load(const T* from) {
  Vector<T, W> values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

template <typename T, typename Values>
INLINE void store(T* to, Values values) {
  std::memcpy(to, &values, sizeof values);
}

// The whole of a vector, or with AVX-512 its first half.
template <typename T, int W, typename Values>
INLINE Vector<T, W> first_lanes(Values values) {
  if constexpr (sizeof values == W * sizeof(T)) {
    return values;
  } else {
#ifdef __AVX512F__
    return (Vector<T, W>)_mm512_castsi512_si256((__m512i)values);
#endif
  }
}

// The first few of W lanes. A load never passes them.
#ifdef __AVX512F__

template <typename T, int W>
struct Lanes {
  __mmask16 mask;

  explicit Lanes(int64_t count = 0) : mask((1 << std::clamp<int64_t>(count, 0, W)) - 1) {}

  INLINE Vector<T, W> load(const T* from) const {
    if constexpr (sizeof(T) == 4 && W == 8) return _mm256_maskz_loadu_ps(mask, from);
    if constexpr (sizeof(T) == 4 && W == 16) return _mm512_maskz_loadu_ps(mask, from);
    if constexpr (sizeof(T) == 8 && W == 4) return _mm256_maskz_loadu_pd(mask, from);
    if constexpr (sizeof(T) == 8 && W == 8) return _mm512_maskz_loadu_pd(mask, from);
  }

  INLINE void store(T* to, Vector<T, W> values, const T* /* end */) const {
    if constexpr (sizeof(T) == 4 && W == 8) _mm256_mask_storeu_ps(to, mask, values);
    if constexpr (sizeof(T) == 4 && W == 16) _mm512_mask_storeu_ps(to, mask, values);
    if constexpr (sizeof(T) == 8 && W == 4) _mm256_mask_storeu_pd(to, mask, values);
    if constexpr (sizeof(T) == 8 && W == 8) _mm512_mask_storeu_pd(to, mask, values);
  }
};

#else

template <typename T, int W>
struct Lanes {
  int count;
  Vector<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>, W> mask;

  explicit Lanes(int count) : count(count) {
    for (int lane = 0; lane < W; ++lane) mask[lane] = lane < count ? -1 : 0;
  }

  INLINE Vector<T, W> load(const T* from) const {
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4 && W == 4) return _mm_maskload_ps(from, (__m128i)mask);
    if constexpr (sizeof(T) == 4 && W == 8) return _mm256_maskload_ps(from, (__m256i)mask);
    if constexpr (sizeof(T) == 8 && W == 2) return _mm_maskload_pd(from, (__m128i)mask);
    if constexpr (sizeof(T) == 8 && W == 4) return _mm256_maskload_pd(from, (__m256i)mask);
#else
    if (count == W) return ::load<W>(from);
    Vector<T, W> values = {};
    UNROLL for (int lane = 0; lane < W - 1; ++lane) values[lane] = lane < count ? from[lane] : T(0);
    return values;
#endif
  }

  // AVX2's masked store is slow on AMD, so this spills into rows yet to be written, as far as `end`.
  INLINE void store(T* to, Vector<T, W> values, const T* end) const {
    if (__builtin_expect(end - to >= W, 1)) {
      ::store(to, values);
      return;
    }
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4 && W == 4) _mm_maskstore_ps(to, (__m128i)mask, values);
    if constexpr (sizeof(T) == 4 && W == 8) _mm256_maskstore_ps(to, (__m256i)mask, values);
    if constexpr (sizeof(T) == 8 && W == 2) _mm_maskstore_pd(to, (__m128i)mask, values);
    if constexpr (sizeof(T) == 8 && W == 4) _mm256_maskstore_pd(to, (__m256i)mask, values);
#else
    UNROLL for (int lane = 0; lane < W - 1; ++lane) {
      if (lane < count) to[lane] = values[lane];
    }
#endif
  }
};

#endif

#ifdef __AVX512F__

// Moving values between the lanes of the widest vectors.
template <typename T>
struct Wide;

template <>
struct Wide<float> {
  using Vector = __m512;
  using Index = int32_t;
  static constexpr int kLanes = 16;
  static Vector pick(Vector from, __m512i at) { return _mm512_permutexvar_ps(at, from); }
  static Vector pick(Vector low, Vector high, __m512i at) { return _mm512_permutex2var_ps(low, at, high); }
  static __m512i plus(__m512i at, int64_t step) { return _mm512_add_epi32(at, _mm512_set1_epi32(step)); }
  static Vector blend(__mmask16 which, Vector no, Vector yes) { return _mm512_mask_blend_ps(which, no, yes); }
};

template <>
struct Wide<double> {
  using Vector = __m512d;
  using Index = int64_t;
  static constexpr int kLanes = 8;
  static Vector pick(Vector from, __m512i at) { return _mm512_permutexvar_pd(at, from); }
  static Vector pick(Vector low, Vector high, __m512i at) { return _mm512_permutex2var_pd(low, at, high); }
  static __m512i plus(__m512i at, int64_t step) { return _mm512_add_epi64(at, _mm512_set1_epi64(step)); }
  static Vector blend(__mmask8 which, Vector no, Vector yes) { return _mm512_mask_blend_pd(which, no, yes); }
};

#endif

}  // namespace
