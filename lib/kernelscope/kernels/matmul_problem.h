// A batch of small products, as the kernels see it.
#pragma once

#include <cstdint>

#define UNROLL _Pragma("GCC unroll 8")

namespace {

// Up to this K, batch2's rows are held in registers and the loop over them is unrolled.
constexpr int kMaxHeldRows = 8;

template <typename T>
struct Matrices {
  const T* data;
  int64_t batch_stride, row_stride, column_stride;

  Matrices from(int64_t index) const { return {data + index * batch_stride, batch_stride, row_stride, column_stride}; }
};

template <typename T>
struct Problem {
  Matrices<T> input, a, b;
  T* out;
  int64_t count, m, k, n;
  T beta, alpha;
};

}  // namespace
