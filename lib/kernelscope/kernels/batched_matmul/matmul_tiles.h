// Products of any shape, a tile of the output at a time.
//
// A tile is a few rows of up to three vectors, and stays in registers while K is summed. The rows of b and of the input
// must be dense. The elements of a are broadcast one by one, so it may have any strides.
//
// A product is cut into equal tiles. Where they do not fit evenly, the last one overlaps the one before, and so does a
// row's last vector. Only a row of less than one vector needs a mask.
#pragma once

#include "matmul_lanes.h"

namespace {

// The sums must leave registers for the operands: AVX-512 has 32 in all, and the others 16.
constexpr int kMaxSums = kVectorBytes == 64 ? 16 : 12, kMaxTileRows = 8;

// With fewer sums than this, each multiply-add waits for the one before.
constexpr int kMinSums = 8;

constexpr int max_tile_rows(int vectors) { return std::min(kMaxSums / vectors, kMaxTileRows); }

// R rows, each of Whole vectors of W lanes and then a last one of Last lanes.
template <typename T, int R, int W, int Whole, int Last>
struct Tile {
  Lanes<T, Last> lanes;
  int64_t last;  // the column at which the last vector starts

  explicit Tile(int64_t columns) : lanes(std::min<int64_t>(Last, columns)), last(Whole ? columns - Last : 0) {}

  INLINE Vector<T, Last> load_last(const T* row) const { return Whole ? load<Last>(row + last) : lanes.load(row); }

  // The sums are locals of one function, since the compiler would keep a copy of members on the stack.
  INLINE void multiply(const Problem<T>& p, const T* input, const T* a, const T* b, T* out, const T* end) const {
    Vector<T, W> sums[R][Whole + 1];
    Vector<T, Last> last_sums[R];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < Whole; ++v) sums[r][v] = Vector<T, W>{};
      last_sums[r] = Vector<T, Last>{};
    }
    int64_t k = p.k;
    do {
      Vector<T, W> of_b[Whole + 1];
      UNROLL for (int v = 0; v < Whole; ++v) of_b[v] = load<W>(b + v * W);
      const auto last_of_b = load_last(b);
      UNROLL for (int r = 0; r < R; ++r) {
        const auto factor = a[r * p.a.row_stride] - Vector<T, W>{};  // in every lane
        UNROLL for (int v = 0; v < Whole; ++v) sums[r][v] += of_b[v] * factor;
        last_sums[r] += last_of_b * first_lanes<T, Last>(factor);
      }
      a += p.a.column_stride, b += p.b.row_stride;
    } while (--k);

    if (p.alpha != 1) {
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < Whole; ++v) sums[r][v] *= p.alpha;
        last_sums[r] *= p.alpha;
      }
    }
    if (p.input.data) {
      UNROLL for (int r = 0; r < R; ++r, input += p.input.row_stride) {
        UNROLL for (int v = 0; v < Whole; ++v) sums[r][v] += load<W>(input + v * W) * p.beta;
        last_sums[r] += load_last(input) * p.beta;
      }
    }
    UNROLL for (int r = 0; r < R; ++r, out += p.n) {
      UNROLL for (int v = 0; v < Whole; ++v) store(out + v * W, sums[r][v]);
      Whole ? store(out + last, last_sums[r]) : lanes.store(out, last_sums[r], end);
    }
  }
};

template <typename T, int R, int W, int Whole, int Last>
void multiply_tiles(const Problem<T>& problem, int64_t columns) {
  const Problem<T> p = problem;  // a local, so that stores cannot alias it
  const Tile<T, R, W, Whole, Last> tile(columns);
  const T* const end = p.out + p.count * p.m * p.n;
  const T *input = p.input.data, *a = p.a.data, *b = p.b.data;
  for (T* out = p.out; out < end; out += p.m * p.n) {
    for (int64_t row = 0;; row = std::min(row + R, p.m - R)) {
      for (int64_t column = 0;; column = std::min(column + columns, p.n - columns)) {
        tile.multiply(p, input + row * p.input.row_stride + column, a + row * p.a.row_stride, b + column,
                      out + row * p.n + column, end);
        if (Whole == 0 || column + columns == p.n) break;
      }
      if (row + R == p.m) break;
    }
    input += p.input.batch_stride, a += p.a.batch_stride, b += p.b.batch_stride;
  }
}

template <typename T, int W, int Whole, int Last = W, int R = max_tile_rows(Whole + 1)>
auto tile_kernel(int64_t rows) {
  if constexpr (R == 1) {
    return multiply_tiles<T, 1, W, Whole, Last>;
  } else {
    return rows == R ? multiply_tiles<T, R, W, Whole, Last> : tile_kernel<T, W, Whole, Last, R - 1>(rows);
  }
}

template <typename T>
auto tile_kernel(int64_t rows, int64_t columns) {
  constexpr int W = kVectorBytes / sizeof(T);
#ifdef __AVX512F__
  // Some processors take twice as long over a whole vector as over half of one.
  if (columns <= W / 2) return tile_kernel<T, W / 2, 0>(rows);
  if (columns > W && columns <= W + W / 2) return tile_kernel<T, W, 1, W / 2>(rows);
#else
  if (columns > 2 * W) return tile_kernel<T, W, 2>(rows);
#endif
  return columns <= W ? tile_kernel<T, W, 0>(rows) : tile_kernel<T, W, 1>(rows);
}

// The height of tile that overlaps least, among those with enough sums. Of equals it is the tallest.
inline int64_t tile_rows(int64_t m, int64_t vectors) {
  int64_t best = divide_up(m, divide_up(m, max_tile_rows(vectors)));
  for (int64_t rows = best - 1; rows * vectors >= kMinSums; --rows) {
    if (divide_up(m, rows) * rows < divide_up(m, best) * best) best = rows;
  }
  return best;
}

template <typename T>
void multiply_by_tiles(const Problem<T>& p) {
  constexpr int W = kVectorBytes / sizeof(T);
  // Pairs of vectors would waste half a tile on a row of three.
  const int64_t vectors = kVectorBytes < 64 && divide_up(p.n, W) % 3 == 0 ? 3 : 2;
  const int64_t columns = divide_up(p.n, divide_up(p.n, vectors * W));
  tile_kernel<T>(tile_rows(p.m, divide_up(columns, W)), columns)(p, columns);
}

}  // namespace
