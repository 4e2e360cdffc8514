// Small products with AVX-512, several rows or several whole products to a vector.
//
// Each lane is one element of the output. Its operands lie at a fixed distance from the first lane's, so one load and
// one permutation fetch them for every lane, whatever the strides.
//
// Loads and stores are of whole vectors, since AMD's prefetcher ignores masked ones, at three times the cost from
// memory. A store spills into products yet to be written. The last products, whose vectors would pass the end of a
// tensor, are left to the row kernel.
#pragma once

#include "matmul_problem.h"

#ifdef __AVX512F__

#include <immintrin.h>

#include <algorithm>
#include <cstring>
#include <vector>

namespace {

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
};

template <>
struct Wide<double> {
  using Vector = __m512d;
  using Index = int64_t;
  static constexpr int kLanes = 8;
  static Vector pick(Vector from, __m512i at) { return _mm512_permutexvar_pd(at, from); }
  static Vector pick(Vector low, Vector high, __m512i at) { return _mm512_permutex2var_pd(low, at, high); }
  static __m512i plus(__m512i at, int64_t step) { return _mm512_add_epi64(at, _mm512_set1_epi64(step)); }
};

template <typename T>
INLINE auto load_wide(const T* from) {
  typename Wide<T>::Vector values;
  std::memcpy(&values, from, sizeof values);
  asm("" : "+v"(values));  // or the compiler loads it again for each permutation, across two cache lines
  return values;
}

// The elements from the first to the last of these many products, rows and columns.
template <typename T>
int64_t span(const Matrices<T>& of, int64_t products, int64_t rows, int64_t columns) {
  return (products - 1) * of.batch_stride + (rows - 1) * of.row_stride + (columns - 1) * of.column_stride + 1;
}

// What one vector of the output holds: some rows of one product, or all the rows of several.
struct Packing {
  int64_t products, rows;

  template <typename T>
  bool suits(const Problem<T>& p) const {
    constexpr int W = Wide<T>::kLanes;
    return span(p.input, products, rows, p.n) <= W && span(p.a, products, rows, p.k) <= 2 * W &&
           span(p.b, products, 1, p.n) <= W;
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

// A step is the products of one vector or, with Tall, one product of several vectors. With Narrow, one load holds all
// that a vector needs of batch1 and, unless Tall, of batch2.
template <typename T, int K, bool Tall, bool Narrow>
void multiply_steps(const Problem<T>& problem, const Packing& packing, int64_t first, int64_t steps) {
  using V = Wide<T>;
  const Problem<T> p = problem;  // a local, so that stores cannot alias it
  const int64_t products = packing.products, rows = packing.rows;
  const __m512i input_at = packing.distances<T>(p.n, p.input.batch_stride, p.input.row_stride, p.input.column_stride);
  __m512i a_at[K] = {packing.distances<T>(p.n, p.a.batch_stride, p.a.row_stride, 0)};
  __m512i b_at[K] = {packing.distances<T>(p.n, p.b.batch_stride, 0, p.b.column_stride)};
  UNROLL for (int k = 1; k < K; ++k) {
    a_at[k] = V::plus(a_at[k - 1], p.a.column_stride);
    b_at[k] = V::plus(b_at[k - 1], p.b.row_stride);
  }
  const T *input = p.input.from(first).data, *a = p.a.from(first).data, *b = p.b.from(first).data;
  T* out = p.out + first * p.m * p.n;
  for (; steps > 0; --steps) {
    typename V::Vector b_rows[K];
    const auto all_b = load_wide(b);
    UNROLL for (int k = 0; k < K; ++k) {
      const bool loaded = k == 0 || (Narrow && !Tall);
      b_rows[k] = loaded ? V::pick(all_b, b_at[k]) : V::pick(load_wide(b + k * p.b.row_stride), b_at[0]);
    }
    int64_t row = 0;
    do {
      const T *const window = a + row * p.a.row_stride, *const kept = input + row * p.input.row_stride;
      if (Tall) prefetch(window), prefetch(kept), prefetch(b + row * p.b.row_stride), prefetch(out + row * p.n);
      const auto low = load_wide(window), high = Narrow ? low : load_wide(window + V::kLanes);
      auto sum = sum_terms<K>([&](int k) ALWAYS_INLINE {
        return b_rows[k] * (Narrow ? V::pick(low, a_at[k]) : V::pick(low, high, a_at[k]));
      });
      sum = sum * p.alpha + V::pick(load_wide(kept), input_at) * p.beta;
      std::memcpy(out + row * p.n, &sum, sizeof sum);
    } while (Tall && (row += rows) < p.m);
    input += products * p.input.batch_stride, a += products * p.a.batch_stride, b += products * p.b.batch_stride;
    out += products * p.m * p.n;
  }
}

template <typename T, bool Tall, bool Narrow, int K = kMaxHeldRows>
auto steps_kernel(int64_t k) {
  if constexpr (K == 1) {
    return multiply_steps<T, 1, Tall, Narrow>;
  } else {
    return k == K ? multiply_steps<T, K, Tall, Narrow> : steps_kernel<T, Tall, Narrow, K - 1>(k);
  }
}

// The most general kernel serves every packing. Only float32 gets the others, since each lengthens the build.
template <typename T>
auto packed_kernel(const Problem<T>& p, const Packing& packing) {
  if constexpr (sizeof(T) == 4) {
    const bool narrow = span(p.a, packing.products, packing.rows, p.k) <= Wide<T>::kLanes;
    if (packing.rows == p.m) {
      const bool both = narrow && p.k <= 4 && span(p.b, packing.products, p.k, p.n) <= Wide<T>::kLanes;
      return both ? steps_kernel<T, false, true, 4>(p.k) : steps_kernel<T, false, false>(p.k);
    }
    if (narrow) return steps_kernel<T, true, true>(p.k);
  }
  return steps_kernel<T, true, false>(p.k);
}

// How many of `count` products have `reach` elements from their start to the end of the last one.
template <typename T>
int64_t with_room(const Matrices<T>& of, int64_t count, int64_t rows, int64_t columns, int64_t reach) {
  if (of.batch_stride == 0) return count;
  const int64_t spare = span(of, count, rows, columns) - reach;
  return spare < 0 ? 0 : spare / of.batch_stride + 1;
}

// A matrix that all the products share has no others after it, so it is copied to where there is room.
template <typename T>
void pad_if_shared(Matrices<T>& of, int64_t rows, int64_t columns, std::vector<T>& buffer) {
  if (of.batch_stride) return;
  buffer.resize(rows * columns + 2 * Wide<T>::kLanes);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      buffer[row * columns + column] = of.data[row * of.row_stride + column * of.column_stride];
    }
  }
  of = {buffer.data(), 0, columns, 1};
}

// Returns how many products it made, from `begin` on: none if the shape or the strides do not suit it.
template <typename T>
int64_t multiply_packed(Problem<T> p, int64_t begin, int64_t end) {
  constexpr int W = Wide<T>::kLanes;
  if (p.k < 1 || p.k > kMaxHeldRows || p.n > W || end - begin < 2) return 0;
  std::vector<T> copies[3];
  pad_if_shared(p.input, p.m, p.n, copies[0]);
  pad_if_shared(p.a, p.m, p.k, copies[1]);
  pad_if_shared(p.b, p.k, p.n, copies[2]);
  Packing packing = {std::max<int64_t>(1, W / (p.m * p.n)), std::min(p.m, W / p.n)};
  while (!packing.suits(p)) {
    if (--(packing.products > 1 ? packing.products : packing.rows) == 0) return 0;
  }
  const int64_t last_row = (p.m - 1) / packing.rows * packing.rows;
  const int64_t limit = std::min({
      with_room(p.input, p.count, p.m, p.n, last_row * p.input.row_stride + W),
      with_room(p.a, p.count, p.m, p.k, last_row * p.a.row_stride + 2 * W),
      with_room(p.b, p.count, p.k, p.n, (p.k - 1) * p.b.row_stride + W),
      // From `end` on, the output is another thread's.
      with_room(Matrices<T>{p.out, p.m * p.n, p.n, 1}, end, p.m, p.n, last_row * p.n + W),
  });
  const int64_t steps = (std::max(limit, begin) - begin + packing.products - 1) / packing.products;
  packed_kernel(p, packing)(p, packing, begin, steps);
  return steps * packing.products;
}

}  // namespace

#else

template <typename T>
static int64_t multiply_packed(const Problem<T>&, int64_t, int64_t) {
  return 0;
}

#endif
