// Small products with AVX-512, several rows or several whole products to a vector.
//
// Each lane is one element of the output. Its operands lie at a fixed distance from the first lane's, so one load and
// one permutation fetch them for every lane, whatever the strides. Masks keep each load and store inside its tensor.
#pragma once

#include "matmul_problem.h"

#ifdef __AVX512F__

#include <immintrin.h>

#include <algorithm>

namespace {

template <typename T>
struct Wide;

template <>
struct Wide<float> {
  using Vector = __m512;
  using Index = int32_t;
  static constexpr int kLanes = 16;
  static Vector load(const float* from, __mmask16 mask) { return _mm512_maskz_loadu_ps(mask, from); }
  static void store(float* to, __mmask16 mask, Vector values) { _mm512_mask_storeu_ps(to, mask, values); }
  static Vector pick(Vector from, __m512i at) { return _mm512_permutexvar_ps(at, from); }
  static Vector pick(Vector low, Vector high, __m512i at) { return _mm512_permutex2var_ps(low, at, high); }
  static __m512i plus(__m512i at, int64_t step) { return _mm512_add_epi32(at, _mm512_set1_epi32(step)); }
};

template <>
struct Wide<double> {
  using Vector = __m512d;
  using Index = int64_t;
  static constexpr int kLanes = 8;
  static Vector load(const double* from, __mmask8 mask) { return _mm512_maskz_loadu_pd(mask, from); }
  static void store(double* to, __mmask8 mask, Vector values) { _mm512_mask_storeu_pd(to, mask, values); }
  static Vector pick(Vector from, __m512i at) { return _mm512_permutexvar_pd(at, from); }
  static Vector pick(Vector low, Vector high, __m512i at) { return _mm512_permutex2var_pd(low, at, high); }
  static __m512i plus(__m512i at, int64_t step) { return _mm512_add_epi64(at, _mm512_set1_epi64(step)); }
};

// What one vector of the output holds: some rows of one product, or all the rows of several.
struct Packing {
  int64_t products, rows;

  // The elements from the first to the last that a vector needs of an operand.
  template <typename T>
  int64_t span(const Matrices<T>& of, int64_t height, int64_t width) const {
    return (products - 1) * of.batch_stride + (height - 1) * of.row_stride + (width - 1) * of.column_stride + 1;
  }

  template <typename T>
  bool suits(const Problem<T>& p) const {
    constexpr int W = Wide<T>::kLanes;
    return span(p.input, rows, p.n) <= W && span(p.a, rows, p.k) <= 2 * W && span(p.b, 1, p.n) <= W;
  }

  // For each lane, the distance from the first lane's element.
  template <typename T>
  __m512i distances(int64_t columns, int64_t batch_stride, int64_t row_stride, int64_t column_stride) const {
    typename Wide<T>::Index lanes[Wide<T>::kLanes] = {}, *lane = lanes;
    for (int64_t product = 0; product < products; ++product) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < columns; ++column) {
          *lane++ = product * batch_stride + row * row_stride + column * column_stride;
        }
      }
    }
    return _mm512_loadu_si512(lanes);
  }
};

inline uint32_t first_lanes(int64_t count) { return (uint64_t{1} << count) - 1; }

template <typename T, int K>
void multiply_steps(const Problem<T>& problem, const Packing& packing, int64_t first, int64_t steps) {
  using V = Wide<T>;
  const Problem<T> p = problem;  // a local, so that stores cannot alias it
  const auto [products, rows] = packing;
  const __m512i input_at = packing.distances<T>(p.n, p.input.batch_stride, p.input.row_stride, p.input.column_stride);
  const __m512i b_at = packing.distances<T>(p.n, p.b.batch_stride, 0, p.b.column_stride);
  __m512i a_at[K] = {packing.distances<T>(p.n, p.a.batch_stride, p.a.row_stride, 0)};
  UNROLL for (int k = 1; k < K; ++k) a_at[k] = V::plus(a_at[k - 1], p.a.column_stride);
  const uint32_t a_mask = first_lanes(packing.span(p.a, rows, K));
  const __mmask16 a_low = a_mask, a_high = a_mask >> V::kLanes, b_mask = first_lanes(packing.span(p.b, 1, p.n));
  const __mmask16 input_mask = first_lanes(packing.span(p.input, rows, p.n));
  const __mmask16 out_mask = first_lanes(products * rows * p.n);

  const T *input = p.input.from(first).data, *a = p.a.from(first).data, *b = p.b.from(first).data;
  T* out = p.out + first * p.m * p.n;
  for (; steps > 0; --steps) {
    typename V::Vector b_rows[K];
    UNROLL for (int k = 0; k < K; ++k) b_rows[k] = V::pick(V::load(b + k * p.b.row_stride, b_mask), b_at);
    // The last vector overlaps its neighbour rather than pass the end of the product.
    for (int64_t row = 0;; row = std::min(row + rows, p.m - rows)) {
      const T* const window = a + row * p.a.row_stride;
      const auto low = V::load(window, a_low), high = a_high ? V::load(window + V::kLanes, a_high) : low;
      auto sum = b_rows[0] * V::pick(low, high, a_at[0]);
      UNROLL for (int k = 1; k < K; ++k) sum += b_rows[k] * V::pick(low, high, a_at[k]);
      const auto kept = V::pick(V::load(input + row * p.input.row_stride, input_mask), input_at);
      V::store(out + row * p.n, out_mask, sum * p.alpha + kept * p.beta);
      if (row + rows == p.m) break;
    }
    input += products * p.input.batch_stride, a += products * p.a.batch_stride, b += products * p.b.batch_stride;
    out += products * p.m * p.n;
  }
}

template <typename T, int K = kMaxHeldRows>
auto packed_kernel(int64_t k) {
  if constexpr (K == 1) {
    return multiply_steps<T, 1>;
  } else {
    return k == K ? multiply_steps<T, K> : packed_kernel<T, K - 1>(k);
  }
}

// Returns how many products it made, from `begin` on: none if the shape or the strides do not suit it.
template <typename T>
int64_t multiply_packed(const Problem<T>& p, int64_t begin, int64_t end) {
  constexpr int W = Wide<T>::kLanes;
  if (p.k < 1 || p.k > kMaxHeldRows || p.n > W) return 0;
  Packing packing = {std::max<int64_t>(1, W / (p.m * p.n)), std::min(p.m, W / p.n)};
  while (!packing.suits(p)) {
    if (--(packing.products > 1 ? packing.products : packing.rows) == 0) return 0;
  }
  const int64_t steps = (end - begin) / packing.products;
  packed_kernel<T>(p.k)(p, packing, begin, steps);
  return steps * packing.products;
}

}  // namespace

#else

template <typename T>
static int64_t multiply_packed(const Problem<T>&, int64_t, int64_t) {
  return 0;
}

#endif
