// Which kernel makes a batch of products, and which operands are first copied for it.
#pragma once

#include "matmul_copies.h"
#include "matmul_dots.h"
#include "matmul_tiles.h"

#ifdef __AVX512F__
#include "matmul_packed.h"
#else
#include "matmul_rows.h"
#endif

namespace {

// Work that takes several passes goes in blocks of about this many bytes, which stay in the L1 cache.
constexpr int64_t kBlockBytes = 24 * 1024;

template <typename T>
int64_t products_in_block(const Problem<T>& p) {
  return divide_up(kBlockBytes / sizeof(T), p.m * p.k + p.k * p.n + p.m * p.n);
}

// One thread's multiplier, with the memory that it reuses.
template <typename T>
class Multiplier {
 public:
  void operator()(Problem<T> p) {
    if (p.k == 0) return scale_input(p);
    if (fits_dots(p)) return multiply_by_dots(p);
    if (p.m == 1 && fits_dots(p.transposed())) return multiply_by_dots(p.transposed());
    // A long column would fill one lane of each vector, and a row fills them all.
    if (p.n == 1 && p.m > 4 && p.k > kMaxHeldRows) p = p.transposed();
    if (has_dense_rows(p)) return multiply_dense(p);

    const int64_t done = multiply_strided(p);
    // A shared matrix is copied once, and the others block by block.
    make_dense(p, /* only_shared = */ true);
    const int64_t block = has_dense_rows(p) ? p.count : products_in_block(p);
    for (int64_t first = done; first < p.count; first += block) {
      Problem<T> part = p.part(first, std::min(block, p.count - first));
      make_dense(part, /* only_shared = */ false);
      multiply_dense(part);
    }
  }

 private:
  Buffers<T> copies_;

  static bool has_dense_rows(const Problem<T>& p) {
    return (!p.input.data || p.input.has_dense_rows(p.n)) && (!needs_dense_a(p) || p.a.has_dense_rows(p.k)) &&
           p.b.has_dense_rows(p.n);
  }

  void make_dense(Problem<T>& p, bool only_shared) {
    auto copy = [&](Matrices<T>& of, int64_t rows, int64_t columns, Buffer<T>& buffer) {
      if (of.has_dense_rows(columns) || (only_shared && of.batch_stride != 0)) return;
      of = dense_copy(of, p.count, rows, columns, buffer);
    };
    if (p.input.data) copy(p.input, p.m, p.n, copies_.input);
    if (needs_dense_a(p)) copy(p.a, p.m, p.k, copies_.a);
    copy(p.b, p.k, p.n, copies_.b);
  }

  // An empty sum is nothing, even times an infinite alpha.
  static void scale_input(const Problem<T>& p) {
    const int64_t size = p.count * p.m * p.n;
    if (p.input.data) {
      copy_matrices(p.input, p.count, p.m, p.n, p.out);
      for (int64_t i = 0; i < size; ++i) p.out[i] *= p.beta;
    } else {
      std::fill_n(p.out, size, T(0));
    }
  }

#ifdef __AVX512F__
  Buffers<T> padded_;

  static bool needs_dense_a(const Problem<T>&) { return false; }
  int64_t multiply_strided(const Problem<T>& p) { return multiply_packed(p, padded_); }

  void multiply_dense(const Problem<T>& p) {
    const int64_t done = multiply_packed(p, padded_);
    if (done < p.count) multiply_by_tiles(p.part(done, p.count - done));
  }
#else
  static bool needs_dense_a(const Problem<T>& p) { return fits_rows(p); }
  static int64_t multiply_strided(const Problem<T>&) { return 0; }
  static void multiply_dense(const Problem<T>& p) { fits_rows(p) ? multiply_by_rows(p) : multiply_by_tiles(p); }
#endif
};

}  // namespace
