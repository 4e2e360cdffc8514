// The smallest products without AVX-512, a row at a time.
//
// A row of the output is one vector. The rows of b stay in registers and the elements of a are broadcast. The rows of
// all three operands must be dense.
#pragma once

#include "matmul_lanes.h"

namespace {

// term(From) + ... + term(K - 1). A long sum is made in halves, which run side by side.
template <int K, int From = 0, typename Term>
INLINE auto sum_terms(Term term) {
  if constexpr (K - From > 4) {
    return sum_terms<(K + 1) / 2>(term) + sum_terms<K, (K + 1) / 2>(term);
  } else {
    auto sum = term(From);
    UNROLL for (int k = From + 1; k < K; ++k) sum += term(k);
    return sum;
  }
}

// M is 0 when it is known only at run time.
template <typename T, int W, int M, int K>
void multiply_rows(const Problem<T>& problem) {
  const Problem<T> p = problem;  // a local, so that stores cannot alias it
  const int64_t m = M ? M : p.m;
  const Lanes<T, W> lanes(p.n);
  const T zeros[W] = {};  // adding these costs less than asking in each row whether there is an input
  const T *input = p.input.data ? p.input.data : zeros, *a = p.a.data, *b = p.b.data;
  T* out = p.out;
  const T* const end = p.out + p.count * m * p.n;
  const int64_t input_skip = p.input.batch_stride - m * p.input.row_stride;
  const int64_t a_skip = p.a.batch_stride - m * p.a.row_stride;

  for (; out < end; input += input_skip, a += a_skip, b += p.b.batch_stride) {
    // AMD's prefetcher ignores masked loads.
    UNROLL for (int k = 0; k < K; k += kLineBytes / (W * sizeof(T))) prefetch(b + k * p.b.row_stride);
    prefetch(input);
    Vector<T, W> rows[K];
    UNROLL for (int k = 0; k < K; ++k) rows[k] = lanes.load(b + k * p.b.row_stride);
    auto next_row = [&]() ALWAYS_INLINE {
      const auto sum = sum_terms<K>([&](int k) ALWAYS_INLINE { return rows[k] * a[k]; });
      if (sizeof sum > 16) prefetch(input);
      lanes.store(out, sum * p.alpha + lanes.load(input) * p.beta, end);
      input += p.input.row_stride, a += p.a.row_stride, out += p.n;
    };
    if constexpr (M > 0) {
      UNROLL for (int row = 0; row < M; ++row) next_row();
    } else {
      for (int64_t row = 0; row < m; ++row) next_row();
    }
  }
}

template <typename T, int W, int M, int K>
auto row_kernel(int64_t k) {
  if constexpr (K == 1) {
    return multiply_rows<T, W, M, 1>;
  } else {
    return k == K ? multiply_rows<T, W, M, K> : row_kernel<T, W, M, K - 1>(k);
  }
}

template <typename T>
bool fits_rows(const Problem<T>& p) {
  return p.k <= kMaxHeldRows && p.n <= int64_t(kVectorBytes / sizeof(T));
}

template <typename T>
void multiply_by_rows(const Problem<T>& p) {
  constexpr int kNarrow = 16 / sizeof(T), kWide = kVectorBytes / sizeof(T);
  if (p.n > kNarrow) return row_kernel<T, kWide, 0, kMaxHeldRows>(p.k)(p);
  // In the smallest products, the loop over the rows would cost as much as the rows do.
  if (p.m == 2 && p.k <= 4) return row_kernel<T, kNarrow, 2, 4>(p.k)(p);
  if (p.m == 3 && p.k <= 4) return row_kernel<T, kNarrow, 3, 4>(p.k)(p);
  row_kernel<T, kNarrow, 0, kMaxHeldRows>(p.k)(p);
}

}  // namespace
