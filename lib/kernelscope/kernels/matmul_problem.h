// A batch of small products, as the kernels see it.
#pragma once

#include <cstdint>

#define UNROLL _Pragma("GCC unroll 8")
#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE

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

// Far enough ahead to hide the latency of memory. An address past the end of a tensor is harmless.
INLINE void prefetch(const void* at) { __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(at) + 1024)); }

// term(From) + ... + term(K - 1). A long sum is made in halves, which run side by side. Both kernels add in this order,
// so that a product's rounding does not depend on its place in the batch.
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

}  // namespace
