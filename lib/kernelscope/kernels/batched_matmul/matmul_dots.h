// A matrix times a vector, when both lie along K in memory. Each output is a dot product of whole vectors, where a tile
// would use one lane of each.
#pragma once

#include "matmul_lanes.h"

namespace {

template <typename T, int W>
INLINE T add_lanes(Vector<T, W> values) {
  if constexpr (W == 2) {
    return values[0] + values[1];
  } else {
    Vector<T, W / 2> halves[2];
    std::memcpy(halves, &values, sizeof values);
    return add_lanes<T, W / 2>(halves[0] + halves[1]);
  }
}

template <typename T>
bool fits_dots(const Problem<T>& p) {
  return p.n == 1 && p.k > kMaxHeldRows && p.a.column_stride == 1 && p.b.row_stride == 1;
}

template <typename T>
void multiply_by_dots(const Problem<T>& problem) {
  constexpr int W = std::min(kVectorBytes, 32) / sizeof(T);
  const Problem<T> p = problem;  // a local, so that stores cannot alias it
  const int64_t last = (p.k - 1) / W * W;
  const Lanes<T, W> lanes(p.k - last);
  T* out = p.out;
  for (int64_t i = 0; i < p.count; ++i) {
    const T *input = p.input.from(i).data, *a = p.a.from(i).data, *const b = p.b.from(i).data;
    const auto b_last = lanes.load(b + last);
    for (int64_t row = 0; row < p.m; ++row, input += p.input.row_stride, a += p.a.row_stride) {
      auto sums = lanes.load(a + last) * b_last;
      for (int64_t k = 0; k < last; k += W) sums += load<W>(a + k) * load<W>(b + k);
      T sum = add_lanes<T, W>(sums) * p.alpha;
      if (p.input.data) sum += *input * p.beta;
      *out++ = sum;
    }
  }
}

}  // namespace
