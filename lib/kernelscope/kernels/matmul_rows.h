// Small products, a row at a time, for any shape, strides and processor.
//
// A row of the output is one vector, or a few. For each of them the rows of batch2 stay in registers and the elements
// of batch1 are broadcast. Loads are masked and never pass the end of a row. Stores are whole vectors that spill
// into rows yet to be written, since AVX2's masked store is slow on AMD.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "matmul_problem.h"

namespace {

// Above kMaxHeldRows, this many output rows are summed at once, which hides the latency of a multiply-add.
constexpr int kRowBlock = 4;
// Work that takes several passes, to copy strided rows or to cover wide ones, goes in blocks that fit the L1 cache.
constexpr int64_t kBlockElements = 2048;

// W values of T, and a way to load only the first few.
template <typename T, int W>
struct Lanes {
  typedef T Vector __attribute__((vector_size(W * sizeof(T))));
  using Integer = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  typedef Integer Mask __attribute__((vector_size(W * sizeof(T))));

  int count;
  Mask mask;

  explicit Lanes(int count) : count(count) {
    for (int lane = 0; lane < W; ++lane) mask[lane] = lane < count ? -1 : 0;
  }

  Vector load(const T* from) const {
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4 && W == 4) return _mm_maskload_ps(from, (__m128i)mask);
    if constexpr (sizeof(T) == 4 && W == 8) return _mm256_maskload_ps(from, (__m256i)mask);
    if constexpr (sizeof(T) == 8 && W == 2) return _mm_maskload_pd(from, (__m128i)mask);
    if constexpr (sizeof(T) == 8 && W == 4) return _mm256_maskload_pd(from, (__m256i)mask);
#else
    Vector values = {};
    if (count == W) {
      std::memcpy(&values, from, sizeof values);
    } else {
      UNROLL for (int lane = 0; lane < W - 1; ++lane) values[lane] = lane < count ? from[lane] : T(0);
    }
    return values;
#endif
  }

  // `end` is where another thread's output begins.
  void store(T* to, Vector values, const T* end) const {
    if (__builtin_expect(end - to >= W, 1)) {
      std::memcpy(to, &values, sizeof values);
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

// Up to W columns, from `column`, of every product. M and K are 0 when they are known only at run time.
template <typename T, int W, int M, int K>
void multiply(const Problem<T>& problem, int64_t column) {
  using Vector = typename Lanes<T, W>::Vector;
  const Problem<T> p = problem;  // a local, so that stores cannot alias it
  const int64_t m = M ? M : p.m;
  const Lanes<T, W> lanes(std::min<int64_t>(W, p.n - column));
  const T *input = p.input.data + column, *a = p.a.data, *b = p.b.data + column;
  T* out = p.out + column;
  const T* const end = p.out + p.count * m * p.n;

  auto finish_row = [&](Vector sum) ALWAYS_INLINE {
    if (sizeof(Vector) > 16) prefetch(input);
    lanes.store(out, sum * p.alpha + lanes.load(input) * p.beta, end);
    input += p.input.row_stride, a += p.a.row_stride, out += p.n;
  };
  const int64_t input_skip = p.input.batch_stride - m * p.input.row_stride;
  const int64_t a_skip = p.a.batch_stride - m * p.a.row_stride;

  for (; out < end; input += input_skip, a += a_skip, b += p.b.batch_stride) {
    // AMD's prefetcher ignores masked loads.
    UNROLL for (int row = 0; row < (K ? K : kMaxHeldRows); row += 64 / sizeof(Vector)) prefetch(b + row * p.b.row_stride);
    prefetch(input);
    if constexpr (K > 0) {
      Vector rows[K];
      UNROLL for (int k = 0; k < K; ++k) rows[k] = lanes.load(b + k * p.b.row_stride);
      auto next_row = [&]() ALWAYS_INLINE {
        finish_row(sum_terms<K>([&](int k) ALWAYS_INLINE { return rows[k] * a[k]; }));
      };
      if constexpr (M > 0) {
        UNROLL for (int row = 0; row < M; ++row) next_row();
      } else {
        for (int64_t row = 0; row < m; ++row) next_row();
      }
    } else {
      for (int64_t row = 0; row < m; row += kRowBlock) {
        const int64_t height = std::min<int64_t>(kRowBlock, m - row);
        const T* a_rows[kRowBlock];
        Vector sums[kRowBlock] = {};
        UNROLL for (int r = 0; r < kRowBlock; ++r) a_rows[r] = a + std::min<int64_t>(r, height - 1) * p.a.row_stride;
        for (int64_t k = 0; k < p.k; ++k) {
          const Vector b_row = lanes.load(b + k * p.b.row_stride);
          UNROLL for (int r = 0; r < kRowBlock; ++r) sums[r] += b_row * a_rows[r][k];
        }
        UNROLL for (int r = 0; r < kRowBlock; ++r) {
          if (r < height) finish_row(sums[r]);
        }
      }
    }
  }
}

template <typename T>
struct Kernel {
  void (*multiply)(const Problem<T>&, int64_t);
  int64_t width;
};

template <typename T, int W, int M, int K>
Kernel<T> for_depth(int64_t k) {
  if constexpr (K == 0) {
    return {multiply<T, W, 0, 0>, W};
  } else {
    return k == K ? Kernel<T>{multiply<T, W, M, K>, W} : for_depth<T, W, M, K - 1>(k);
  }
}

template <typename T>
Kernel<T> for_shape(int64_t m, int64_t k, [[maybe_unused]] int64_t n) {
  constexpr int kNarrow = 16 / sizeof(T);
#ifdef __AVX2__
  if (n > kNarrow) return for_depth<T, 2 * kNarrow, 0, kMaxHeldRows>(k);
#endif
  // In the smallest products, the loop over the rows would cost as much as the rows do.
  if (m == 2 && k <= 4) return for_depth<T, kNarrow, 2, 4>(k);
  if (m == 3 && k <= 4) return for_depth<T, kNarrow, 3, 4>(k);
  return for_depth<T, kNarrow, 0, kMaxHeldRows>(k);
}

template <typename T>
bool has_dense_rows(const Matrices<T>& matrices, int64_t columns) {
  return matrices.column_stride == 1 || columns <= 1;
}

// The same matrices with dense rows, copied into `buffer` if they lack them.
template <typename T>
Matrices<T> with_dense_rows(Matrices<T> from, int64_t count, int64_t rows, int64_t columns, std::vector<T>& buffer) {
  if (has_dense_rows(from, columns)) return from;
  if (from.batch_stride == 0) count = 1;
  buffer.resize(count * rows * columns);
  // The batch is the inner loop, being the only long one.
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const T* source = from.data + row * from.row_stride + column * from.column_stride;
      T* target = buffer.data() + row * columns + column;
      for (int64_t i = 0; i < count; ++i) target[i * rows * columns] = source[i * from.batch_stride];
    }
  }
  return {buffer.data(), from.batch_stride ? rows * columns : 0, columns, 1};
}

template <typename T>
void multiply_by_rows(const Problem<T>& whole, int64_t begin, int64_t end) {
  const int64_t m = whole.m, k = whole.k, n = whole.n;
  const bool dense = has_dense_rows(whole.input, n) && has_dense_rows(whole.a, k) && has_dense_rows(whole.b, n);
  const Kernel<T> kernel = for_shape<T>(m, k, n);
  const int64_t block = dense && n <= kernel.width ? end - begin : 1 + kBlockElements / (m * k + k * n + m * n);
  std::vector<T> buffers[3];
  for (int64_t first = begin; first < end; first += block) {
    Problem<T> part = whole;
    part.count = std::min(block, end - first);
    part.input = with_dense_rows(whole.input.from(first), part.count, m, n, buffers[0]);
    part.a = with_dense_rows(whole.a.from(first), part.count, m, k, buffers[1]);
    part.b = with_dense_rows(whole.b.from(first), part.count, k, n, buffers[2]);
    part.out += first * m * n;
    // The last columns go first: they spill into the start of the next row, which the first columns then write.
    for (int64_t column = (n - 1) / kernel.width * kernel.width; column >= 0; column -= kernel.width) {
      kernel.multiply(part, column);
    }
  }
}

}  // namespace
