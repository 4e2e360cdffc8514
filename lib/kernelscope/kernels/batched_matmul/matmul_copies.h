// Dense copies of a few matrices at a time, for operands that a kernel cannot read where they lie.
#pragma once

#include <memory>

#include "matmul_lanes.h"

namespace {

// Memory that is reused from block to block. It starts on a cache line, and whole vectors may be read past its end.
template <typename T>
class Buffer {
 public:
  T* with_room_for(int64_t elements) {
    constexpr int kLine = kLineBytes / sizeof(T);
    if (elements > size_) memory_.reset(new T[elements + 3 * kLine]), size_ = elements;
    return memory_.get() + -(uintptr_t(memory_.get()) / sizeof(T)) % kLine;
  }

 private:
  std::unique_ptr<T[]> memory_;
  int64_t size_ = 0;
};

template <typename T>
struct Buffers {
  Buffer<T> input, a, b;
};

// For so few values, calling memcpy costs more than the copy.
template <typename T>
INLINE void copy_values(const T* from, int64_t count, T* to) {
  constexpr int W = 16 / sizeof(T);
  if (count < W) {
    to[0] = from[0], to[count / 2] = from[count / 2], to[count - 1] = from[count - 1];
    return;
  }
  for (int64_t i = 0; i < count - W; i += W) store(to + i, load<W>(from + i));
  store(to + count - W, load<W>(from + count - W));
}

// A square whose side is one vector of 16 bytes.
INLINE void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  using V = Vector<float, 4>;
  auto low = [](V x, V y) ALWAYS_INLINE { return V{x[0], y[0], x[1], y[1]}; };
  auto high = [](V x, V y) ALWAYS_INLINE { return V{x[2], y[2], x[3], y[3]}; };
  V lines[4];
  UNROLL for (int i = 0; i < 4; ++i) lines[i] = load<4>(from + i * from_stride);
  const V even_low = low(lines[0], lines[2]), even_high = high(lines[0], lines[2]);
  const V odd_low = low(lines[1], lines[3]), odd_high = high(lines[1], lines[3]);
  store(to, low(even_low, odd_low));
  store(to + to_stride, high(even_low, odd_low));
  store(to + 2 * to_stride, low(even_high, odd_high));
  store(to + 3 * to_stride, high(even_high, odd_high));
}

INLINE void transpose_square(const double* from, int64_t from_stride, double* to, int64_t to_stride) {
  using V = Vector<double, 2>;
  const V first = load<2>(from), second = load<2>(from + from_stride);
  store(to, V{first[0], second[0]});
  store(to + to_stride, V{first[1], second[1]});
}

// Matrices stored by columns, a square at a time. The last squares overlap those before them.
template <typename T>
void copy_transposing(const Matrices<T> from, int64_t count, int64_t rows, int64_t columns, T* to) {
  constexpr int W = 16 / sizeof(T);
  for (int64_t i = 0; i < count; ++i, to += rows * columns) {
    for (int64_t column = 0;; column = std::min(column + W, columns - W)) {
      const T* source = from.data + i * from.batch_stride + column * from.column_stride;
      for (int64_t row = 0;; row = std::min(row + W, rows - W)) {
        transpose_square(source + row, from.column_stride, to + row * columns + column, columns);
        if (row + W == rows) break;
      }
      if (column + W == columns) break;
    }
  }
}

template <typename T>
void copy_one_by_one(const Matrices<T> from, int64_t count, int64_t rows, int64_t columns, T* to) {
  const int64_t size = rows * columns;
  for (int64_t row = 0; row < rows; ++row, to += columns) {
    const T* const source = from.data + row * from.row_stride;
    auto copy = [&](int64_t i, int64_t column) ALWAYS_INLINE {
      to[i * size + column] = source[i * from.batch_stride + column * from.column_stride];
    };
    // The longer loop goes inside.
    if (count >= columns) {
      for (int64_t column = 0; column < columns; ++column) {
        for (int64_t i = 0; i < count; ++i) copy(i, column);
      }
    } else {
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t column = 0; column < columns; ++column) copy(i, column);
      }
    }
  }
}

#ifdef __AVX512F__

// Matrices that lie within two or four vectors, with any strides. Permutations put each element in its place.
template <typename T, int Vectors>
void copy_permuting(const Matrices<T> from, int64_t count, int64_t rows, int64_t columns, T* to) {
  using V = Wide<T>;
  constexpr int W = V::kLanes;
  const int64_t size = rows * columns;
  typename V::Index places[Vectors * W] = {}, *place = places;
  uint64_t far = 0;  // a bit for each element that comes from the third or fourth vector
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column, ++place) {
      *place = row * from.row_stride + column * from.column_stride;
      far |= uint64_t(*place >= 2 * W) << (place - places);
    }
  }
  Lanes<T, W> read[Vectors], written[Vectors];
  __m512i at[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) {
    read[v] = Lanes<T, W>(from.span(1, rows, columns) - v * W), written[v] = Lanes<T, W>(size - v * W);
    at[v] = _mm512_loadu_si512(places + v * W);
  }
  for (const T* source = from.data; count > 0; --count, source += from.batch_stride, to += size) {
    typename V::Vector loaded[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) prefetch(source + v * W), loaded[v] = read[v].load(source + v * W);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      auto values = V::pick(loaded[0], loaded[1], at[v]);
      if constexpr (Vectors == 4) values = V::blend(far >> v * W, values, V::pick(loaded[2], loaded[3], at[v]));
      written[v].store(to + v * W, values, nullptr);
    }
  }
}

#endif

template <typename T>
void copy_matrices(const Matrices<T> from, int64_t count, int64_t rows, int64_t columns, T* to) {
  constexpr int W = 16 / sizeof(T);
  const int64_t size = rows * columns;
  if (from.has_dense_rows(columns) && (rows == 1 || from.row_stride == columns)) {
    for (int64_t i = 0; i < count; ++i) copy_values(from.from(i).data, size, to + i * size);
    return;
  }
#ifdef __AVX512F__
  constexpr int kEnoughToPlan = 8;  // fewer matrices do not repay working out the permutations
  const int64_t vectors = divide_up(std::max(size, from.span(1, rows, columns)), Wide<T>::kLanes);
  if (count >= kEnoughToPlan && vectors <= 2) return copy_permuting<T, 2>(from, count, rows, columns, to);
  if (count >= kEnoughToPlan && vectors <= 4) return copy_permuting<T, 4>(from, count, rows, columns, to);
#endif
  if (from.row_stride == 1 && rows >= W && columns >= W) return copy_transposing(from, count, rows, columns, to);
  copy_one_by_one(from, count, rows, columns, to);
}

// A matrix that all the products share is copied once.
template <typename T>
Matrices<T> dense_copy(const Matrices<T>& from, int64_t count, int64_t rows, int64_t columns, Buffer<T>& buffer) {
  if (from.batch_stride == 0) count = 1;
  T* const to = buffer.with_room_for(count * rows * columns);
  copy_matrices(from, count, rows, columns, to);
  return {to, from.batch_stride ? rows * columns : 0, columns, 1};
}

}  // namespace
