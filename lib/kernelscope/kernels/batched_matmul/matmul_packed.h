// Small products with AVX-512, several rows or several whole products to a vector.
//
// Each lane is one element of the output. Its operands lie at a fixed distance from the first lane's, so one load and
// one permutation fetch them for every lane, whatever the strides.
//
// Loads and stores are of whole vectors, since AMD's prefetcher ignores masked ones, at three times the cost from
// memory. A store spills into products yet to be written. The last products, whose vectors would pass the end of a
// tensor, are left to the tiles. Both add in the same order, so that a product's rounding does not depend on its place
// in the batch.
#pragma once

#include "matmul_copies.h"
#include "matmul_lanes.h"

namespace {

// For a larger K, the tiles are faster.
template <typename T>
constexpr int kMaxPackedDepth = sizeof(T) == 4 ? kMaxHeldRows : 4;

template <typename T>
INLINE auto load_wide(const T* from) {
  typename Wide<T>::Vector values = load<Wide<T>::kLanes>(from);
  asm("" : "+v"(values));  // or the compiler loads it again for each permutation, across two cache lines
  return values;
}

// What one vector of the output holds: some rows of one product, or all the rows of several.
struct Packing {
  int64_t products, rows;

  // Two rows repay their permutations only if they are a whole product.
  bool beats_tiles(int64_t m) const { return products * rows >= std::clamp<int64_t>(m, 2, 3); }

  template <typename T>
  bool suits(const Problem<T>& p) const {
    constexpr int W = Wide<T>::kLanes;
    return p.input.span(products, rows, p.n) <= W && p.a.span(products, rows, p.k) <= 2 * W &&
           p.b.span(products, 1, p.n) <= W;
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
void multiply_steps(const Problem<T>& problem, const Packing& packing, int64_t steps) {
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
  const T *input = p.input.data, *a = p.a.data, *b = p.b.data;
  T* out = p.out;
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
      if (Tall) prefetch(window), prefetch(b + row * p.b.row_stride), prefetch(out + row * p.n);
      const auto low = load_wide(window), high = Narrow ? low : load_wide(window + V::kLanes);
      typename V::Vector sum = {};
      UNROLL for (int k = 0; k < K; ++k) {
        sum += b_rows[k] * (Narrow ? V::pick(low, a_at[k]) : V::pick(low, high, a_at[k]));
      }
      sum *= p.alpha;
      if (p.input.data) {
        if (Tall) prefetch(kept);
        sum += V::pick(load_wide(kept), input_at) * p.beta;
      }
      store(out + row * p.n, sum);
    } while (Tall && (row += rows) < p.m);
    input += products * p.input.batch_stride, a += products * p.a.batch_stride, b += products * p.b.batch_stride;
    out += products * p.m * p.n;
  }
}

template <typename T, bool Tall, bool Narrow, int K = kMaxPackedDepth<T>>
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
    const bool narrow = p.a.span(packing.products, packing.rows, p.k) <= Wide<T>::kLanes;
    if (packing.rows == p.m) {
      const bool both = narrow && p.k <= 4 && p.b.span(packing.products, p.k, p.n) <= Wide<T>::kLanes;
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
  const int64_t spare = of.span(count, rows, columns) - reach;
  return spare < 0 ? 0 : spare / of.batch_stride + 1;
}

// A matrix that all the products share has no others after it, so it is copied to where there is room.
template <typename T>
void pad_if_shared(Matrices<T>& of, int64_t rows, int64_t columns, Buffer<T>& buffer) {
  if (of.data && of.batch_stride == 0) of = dense_copy(of, 1, rows, columns, buffer);
}

// Returns how many products it made, from the first on: none if the shape or the strides do not suit it.
template <typename T>
int64_t multiply_packed(Problem<T> p, Buffers<T>& buffers) {
  constexpr int W = Wide<T>::kLanes;
  Packing packing = {std::max<int64_t>(1, W / (p.m * p.n)), std::min(p.m, W / p.n)};
  if (p.k > kMaxPackedDepth<T> || p.count < 2 || !packing.beats_tiles(p.m)) return 0;
  pad_if_shared(p.input, p.m, p.n, buffers.input);
  pad_if_shared(p.a, p.m, p.k, buffers.a);
  pad_if_shared(p.b, p.k, p.n, buffers.b);
  while (!packing.suits(p)) {
    --(packing.products > 1 ? packing.products : packing.rows);
    if (!packing.beats_tiles(p.m)) return 0;
  }
  const int64_t last_row = (p.m - 1) / packing.rows * packing.rows;
  const int64_t limit = std::min({
      with_room(p.input, p.count, p.m, p.n, last_row * p.input.row_stride + W),
      with_room(p.a, p.count, p.m, p.k, last_row * p.a.row_stride + 2 * W),
      with_room(p.b, p.count, p.k, p.n, (p.k - 1) * p.b.row_stride + W),
      with_room(Matrices<T>{p.out, p.m * p.n, p.n, 1}, p.count, p.m, p.n, last_row * p.n + W),
  });
  const int64_t steps = divide_up(limit, packing.products);
  if (steps > 0) packed_kernel(p, packing)(p, packing, steps);
  return steps * packing.products;
}

}  // namespace
