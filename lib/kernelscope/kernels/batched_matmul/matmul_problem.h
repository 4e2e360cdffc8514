// A batch of small products, as the kernels see it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#define UNROLL _Pragma("GCC unroll 8")
#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE

namespace {

// Up to this K, the kernels for the smallest products hold b's rows in registers and unroll the loop over them.
constexpr int kMaxHeldRows = 8;

constexpr int kLineBytes = 64;

constexpr int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

template <typename T>
struct Matrices {
  const T* data;
  int64_t batch_stride, row_stride, column_stride;

  Matrices from(int64_t index) const { return {data + index * batch_stride, batch_stride, row_stride, column_stride}; }
  Matrices transposed() const { return {data, batch_stride, column_stride, row_stride}; }
  bool has_dense_rows(int64_t columns) const { return column_stride == 1 || columns <= 1; }

  // The elements from the first to the last of these many products, rows and columns.
  int64_t span(int64_t products, int64_t rows, int64_t columns) const {
    return (products - 1) * batch_stride + (rows - 1) * row_stride + (columns - 1) * column_stride + 1;
  }
};

// out = beta * input + alpha * (a @ b). The output is dense.
// Without an input, its data is null, and its strides and beta are 0.
template <typename T>
struct Problem {
  Matrices<T> input, a, b;
  T* out;
  int64_t count, m, k, n;
  T beta, alpha;

  Problem part(int64_t first, int64_t products) const {
    return {input.from(first), a.from(first), b.from(first), out + first * m * n, products, m, k, n, beta, alpha};
  }

  // Only where M or N is 1, so that the output has the same bytes as its transpose.
  Problem transposed() const {
    return {input.transposed(), b.transposed(), a.transposed(), out, count, n, k, m, beta, alpha};
  }
};

// Far enough ahead to hide the latency of memory. An address past the end of a tensor is harmless.
INLINE void prefetch(const void* at) { __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(at) + 1024)); }

}  // namespace
