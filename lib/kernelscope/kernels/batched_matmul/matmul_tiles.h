// Products of any shape, a tile of the output at a time.
//
// A tile is a few rows of one or two vectors, and stays in registers while K is summed. The rows of b and of the input
// must be dense. The elements of a are broadcast one by one, so it may have any strides.
//
// A product is cut into equal tiles. Where they do not fit evenly, the last one overlaps the one before, and so does a
// row's second vector. Only a row of less than one vector needs a mask.
#pragma once

#include "matmul_lanes.h"

namespace {

// Two vectors of sums for each row must leave registers for the operands: AVX-512 has 32 in all, and the others 16.
constexpr int kMaxTileRows = kVectorBytes == 64 ? 8 : 6;

// The sums of a tile: R rows, each a vector of W lanes and then one of Second lanes, if that is not 0.
template <typename T, int R, int W, int Second>
struct Tile {
  static constexpr int kSecond = Second ? Second : W;

  Vector<T, W> left[R];
  Vector<T, kSecond> right[R];
  Lanes<T, W> lanes;
  int64_t second;  // the column at which the second vector starts

  explicit Tile(int64_t columns) : lanes(std::min<int64_t>(W, columns)), second(columns - Second) {}

  INLINE Vector<T, W> load_left(const T* row) const { return Second ? load<W>(row) : lanes.load(row); }

  INLINE void add_term(const Problem<T>& p, const T* a, const T* b) {
    const auto b_left = load_left(b);
    const auto b_right = Second ? load<kSecond>(b + second) : Vector<T, kSecond>{};
    UNROLL for (int r = 0; r < R; ++r) {
      const auto factor = a[r * p.a.row_stride] - Vector<T, W>{};  // in every lane
      left[r] += b_left * factor;
      if constexpr (Second > 0) right[r] += b_right * first_lanes<T, kSecond>(factor);
    }
  }

  INLINE void sum(const Problem<T>& p, const T* a, const T* b) {
    UNROLL for (int r = 0; r < R; ++r) left[r] = Vector<T, W>{}, right[r] = Vector<T, kSecond>{};
    int64_t k = p.k;
    do {
      add_term(p, a, b);
      a += p.a.column_stride, b += p.b.row_stride;
    } while (--k);
  }

  INLINE void finish(const Problem<T>& p, const T* input, T* out, const T* end) {
    if (p.alpha != 1) {
      UNROLL for (int r = 0; r < R; ++r) left[r] *= p.alpha, right[r] *= p.alpha;
    }
    if (p.input.data) {
      UNROLL for (int r = 0; r < R; ++r, input += p.input.row_stride) {
        left[r] += load_left(input) * p.beta;
        if constexpr (Second > 0) right[r] += load<kSecond>(input + second) * p.beta;
      }
    }
    UNROLL for (int r = 0; r < R; ++r, out += p.n) {
      if constexpr (Second > 0) {
        store(out, left[r]), store(out + second, right[r]);
      } else {
        lanes.store(out, left[r], end);
      }
    }
  }
};

template <typename T, int R, int W, int Second>
void multiply_tiles(const Problem<T>& problem, int64_t columns) {
  const Problem<T> p = problem;  // a local, so that stores cannot alias it
  Tile<T, R, W, Second> tile(columns);
  const T* const end = p.out + p.count * p.m * p.n;
  const T *input = p.input.data, *a = p.a.data, *b = p.b.data;
  for (T* out = p.out; out < end; out += p.m * p.n) {
    for (int64_t row = 0;; row = std::min(row + R, p.m - R)) {
      for (int64_t column = 0;; column = std::min(column + columns, p.n - columns)) {
        tile.sum(p, a + row * p.a.row_stride, b + column);
        tile.finish(p, input + row * p.input.row_stride + column, out + row * p.n + column, end);
        if (Second == 0 || column + columns == p.n) break;
      }
      if (row + R == p.m) break;
    }
    input += p.input.batch_stride, a += p.a.batch_stride, b += p.b.batch_stride;
  }
}

template <typename T, int W, int Second, int R = kMaxTileRows>
auto tile_kernel(int64_t rows) {
  if constexpr (R == 1) {
    return multiply_tiles<T, 1, W, Second>;
  } else {
    return rows == R ? multiply_tiles<T, R, W, Second> : tile_kernel<T, W, Second, R - 1>(rows);
  }
}

template <typename T>
auto tile_kernel(int64_t rows, int64_t columns) {
  constexpr int W = kVectorBytes / sizeof(T);
#ifdef __AVX512F__
  // Some processors take twice as long over a whole vector as over half of one.
  if (columns <= W / 2) return tile_kernel<T, W / 2, 0>(rows);
  if (columns > W && columns <= W + W / 2) return tile_kernel<T, W, W / 2>(rows);
#endif
  return columns <= W ? tile_kernel<T, W, 0>(rows) : tile_kernel<T, W, W>(rows);
}

template <typename T>
void multiply_by_tiles(const Problem<T>& p) {
  const int64_t down = divide_up(p.m, kMaxTileRows), across = divide_up(p.n, 2 * kVectorBytes / sizeof(T));
  const int64_t rows = divide_up(p.m, down), columns = divide_up(p.n, across);
  tile_kernel<T>(rows, columns)(p, columns);
}

}  // namespace
