// The pooled forward and the SGD update, over rows that lie in the cache or in its table.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "embedding_directory.h"

namespace {

using torch::headeronly::ScalarType;

// A thread is worth waking for this many elements of rows.
constexpr int64_t kElementsPerThread = 1 << 16;

template <typename T>
struct Bags {
  T *cached, *stored;
  const int64_t *unique, *bounds;
  const int32_t *inverse, *lines;
  int64_t width, bags, count;

  Bags(const Tensor& rows, const Tensor& table, const Tensor& unique, const Tensor& inverse, const Tensor& lines,
       const Tensor& bounds)
      : cached(data<T>(rows)), stored(data<T>(table)), unique(data<int64_t>(unique)), bounds(data<int64_t>(bounds)),
        inverse(data<int32_t>(inverse)), lines(data<int32_t>(lines)), width(table.size(1)), bags(bounds.numel() - 1),
        count(inverse.numel()) {}

  INLINE T* row(int64_t i) const {
    const int32_t line = lines[inverse[i]];
    return line >= 0 ? cached + line * width : stored + unique[inverse[i]] * width;
  }

  INLINE void add(T* __restrict to, const T* __restrict from, T scale) const {
    typedef T Vector __attribute__((vector_size(32), aligned(sizeof(T)), may_alias));
    constexpr int64_t kLanes = sizeof(Vector) / sizeof(T);
    int64_t d = 0;
    for (; d + kLanes <= width; d += kLanes) {
      *reinterpret_cast<Vector*>(to + d) += scale * *reinterpret_cast<const Vector*>(from + d);
    }
    for (; d < width; ++d) to[d] += scale * from[d];
  }

  int64_t threads() const {
    return std::clamp<int64_t>(count * width / kElementsPerThread, 1, torch::stable::get_num_threads());
  }

  void pool(T* out) const {
    torch::stable::parallel_for(0, bags, bags / threads() + (bags % threads() > 0), [&](int64_t begin, int64_t end) {
      for (int64_t bag = begin; bag < end; ++bag) {
        std::fill_n(out + bag * width, width, T(0));
        for (int64_t i = bounds[bag]; i < bounds[bag + 1]; ++i) {
          if (i + kRowsAhead < count) prefetch_row(row(i + kRowsAhead), width * sizeof(T));
          add(out + bag * width, row(i), 1);
        }
      }
    });
  }

  // Each row belongs to one thread, so no two race, and the order of its sum does not depend on how many there are.
  void descend(const T* gradient, T rate) const {
    const uint64_t parts = threads();
    torch::stable::parallel_for(0, parts, 1, [&](uint64_t begin, uint64_t end) {
      const auto mine = [&](int64_t i) {
        return (uint32_t(inverse[i] * 0x9e3779b9U) * parts >> 32) - begin < end - begin;
      };
      for (int64_t bag = 0; bag < bags; ++bag) {
        for (int64_t i = bounds[bag]; i < bounds[bag + 1]; ++i) {
          if (i + kRowsAhead < count && mine(i + kRowsAhead)) prefetch_row(row(i + kRowsAhead), width * sizeof(T));
          if (mine(i)) add(row(i), gradient + bag * width, -rate);
        }
      }
    });
  }
};

void pool(const Tensor& rows, const Tensor& table, const Tensor& unique, const Tensor& inverse, const Tensor& lines,
          const Tensor& bounds, const Tensor& out) {
  if (table.scalar_type() == ScalarType::Float) {
    Bags<float>(rows, table, unique, inverse, lines, bounds).pool(data<float>(out));
  } else {
    Bags<double>(rows, table, unique, inverse, lines, bounds).pool(data<double>(out));
  }
}

void descend(const Tensor& rows, const Tensor& table, const Tensor& unique, const Tensor& inverse, const Tensor& lines,
             const Tensor& bounds, const Tensor& gradient, double rate) {
  if (table.scalar_type() == ScalarType::Float) {
    Bags<float>(rows, table, unique, inverse, lines, bounds).descend(data<float>(gradient), rate);
  } else {
    Bags<double>(rows, table, unique, inverse, lines, bounds).descend(data<double>(gradient), rate);
  }
}

}  // namespace
