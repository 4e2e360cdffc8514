// Batches of several dimensions that broadcast, and sums of products over some of those dimensions.
//
// A broadcast is a stride of 0, and is never written out. Dimensions are merged where both operands allow it. The last
// one then gives runs of evenly spaced matrices, which is what the kernels take.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <vector>

#include "matmul_choice.h"

namespace {

// A run of fewer multiply-adds costs more to start than to copy, so such runs are gathered into blocks.
constexpr int64_t kMinRunWork = 8192;

// A sum is made in parts of about this many bytes of products, which stay in the L2 cache, and of at least this many.
constexpr int64_t kPartBytes = 64 * 1024, kMinPartTerms = 16;

struct Dimension {
  int64_t size, a_stride, b_stride;
};

template <typename T>
struct Batch {
  Problem<T> first;                   // the first run, with the count of them all
  std::vector<Dimension> outer = {};  // the dimensions around a run, from the innermost
  int64_t run = 1;

  // Dimensions are added from the innermost.
  void add(Dimension next) {
    first.count *= next.size;
    if (next.size == 1) return;
    if (run == 1) {
      run = next.size, first.a.batch_stride = next.a_stride, first.b.batch_stride = next.b_stride;
      return;
    }
    const Dimension last = outer.empty() ? Dimension{run, first.a.batch_stride, first.b.batch_stride} : outer.back();
    if (next.a_stride == last.size * last.a_stride && next.b_stride == last.size * last.b_stride) {
      (outer.empty() ? run : outer.back().size) *= next.size;
    } else {
      outer.push_back(next);
    }
  }

  // Calls `visit` with each run, or part of one, that lies from `begin` to `end`.
  template <typename Visit>
  void for_each_run(int64_t begin, int64_t end, T* out, Visit visit) const {
    int64_t index = begin / run, start = begin % run;
    for (int64_t left = end - begin; left > 0; ++index, start = 0) {
      Problem<T> p = first.part(start, std::min(run - start, left));
      int64_t rest = index;
      for (const Dimension& dimension : outer) {
        const int64_t place = &dimension == &outer.back() ? rest : rest % dimension.size;
        p.a.data += place * dimension.a_stride, p.b.data += place * dimension.b_stride;
        if (&dimension != &outer.back()) rest /= dimension.size;
      }
      p.out = out;
      visit(p);
      out += p.count * p.m * p.n, left -= p.count;
    }
  }

  // Whether one operand's matrices are evenly spaced from run to run too.
  bool is_even(int64_t Dimension::*stride, int64_t spacing) const {
    int64_t inner = run;
    for (const Dimension& dimension : outer) {
      if (dimension.*stride != inner * spacing) return false;
      inner *= dimension.size;
    }
    return true;
  }
};

// One thread's way through a batch.
template <typename T>
class Walker {
 public:
  explicit Walker(const Batch<T>& batch) : batch_(batch) {}

  void multiply(int64_t begin, int64_t end, T* out) {
    const Problem<T>& p = batch_.first;
    if (batch_.outer.empty() || p.k == 0 || batch_.run * p.m * p.k * p.n >= kMinRunWork) {
      batch_.for_each_run(begin, end, out, [&](const Problem<T>& run) { multiplier_(run); });
      return;
    }
    const int64_t block = products_in_block(p);
    for (int64_t first = begin; first < end; first += block) {
      multiplier_(gathered(first, std::min(block, end - first), out + (first - begin) * p.m * p.n));
    }
  }

 private:
  const Batch<T>& batch_;
  Multiplier<T> multiplier_;
  Buffer<T> a_, b_;

  Problem<T> gathered(int64_t first, int64_t count, T* out) {
    Problem<T> p = batch_.first.part(0, count);
    p.out = out;
    auto gather = [&](Matrices<T> Problem<T>::*operand, int64_t Dimension::*stride, int64_t rows, int64_t columns,
                      Buffer<T>& buffer) {
      Matrices<T>& of = p.*operand;
      if (batch_.is_even(stride, of.batch_stride)) {
        of = of.from(first);
        return;
      }
      T* to = buffer.with_room_for(count * rows * columns);
      of = {to, rows * columns, columns, 1};
      batch_.for_each_run(first, first + count, out, [&](const Problem<T>& run) {
        copy_matrices(run.*operand, run.count, rows, columns, to);
        to += run.count * rows * columns;
      });
    };
    gather(&Problem<T>::a, &Dimension::a_stride, p.m, p.k, a_);
    gather(&Problem<T>::b, &Dimension::b_stride, p.k, p.n, b_);
    return p;
  }
};

template <typename T>
void multiply_range(const Batch<T>& batch, int64_t begin, int64_t end) {
  const Problem<T>& p = batch.first;
  Walker<T>(batch).multiply(begin, end, p.out + begin * p.m * p.n);
}

template <typename T>
void multiply_batch(const Batch<T>& batch, int64_t grain) {
  torch::stable::parallel_for(0, batch.first.count, grain,
                              [&](int64_t begin, int64_t end) { multiply_range(batch, begin, end); });
}

// Two batches of one size, for which the threads are woken once.
template <typename T>
void multiply_batches(const Batch<T>& one, const Batch<T>& other, int64_t grain) {
  torch::stable::parallel_for(0, one.first.count, grain, [&](int64_t begin, int64_t end) {
    multiply_range(one, begin, end), multiply_range(other, begin, end);
  });
}

// Adds `count` blocks of `size` values, which it overwrites. Adding half to half keeps the error small and the loops
// long.
template <typename T>
void add_up(T* terms, int64_t count, int64_t size, T* sum) {
  constexpr int W = kVectorBytes / sizeof(T);
  for (; count > 1; count -= count / 2) {
    const int64_t length = count / 2 * size;
    const T* const upper = terms + count * size - length;
    int64_t i = 0;
    for (; i + W <= length; i += W) store(terms + i, load<W>(terms + i) + load<W>(upper + i));
    for (; i < length; ++i) terms[i] += upper[i];
  }
  copy_values(terms, size, sum);
}

// Each matrix of the output is the sum of `terms` neighbouring products. The threads do not change the order of adding.
template <typename T>
void sum_batch(const Batch<T>& batch, int64_t terms, int64_t grain) {
  const Problem<T>& p = batch.first;
  const int64_t size = p.m * p.n, sums = p.count / terms;
  const int64_t most = std::max<int64_t>(kPartBytes / sizeof(T) / size, kMinPartTerms);
  const int64_t parts = divide_up(terms, most), together = std::max<int64_t>(most / terms, 1);
  Buffer<T> partial_sums;
  T* const partial = parts == 1 ? p.out : partial_sums.with_room_for(sums * parts * size);
  auto first_product = [&](int64_t part) {
    return parts == 1 ? part * terms : part / parts * terms + part % parts * most;
  };

  const int64_t part_grain = std::max<int64_t>(grain / std::min(terms, most), 1);
  torch::stable::parallel_for(0, sums * parts, part_grain, [&](int64_t begin, int64_t end) {
    Walker<T> walker(batch);
    Buffer<T> buffer;
    for (int64_t first = begin; first < end; first += together) {
      const int64_t last = std::min(first + together, end), start = first_product(first);
      T* const products = buffer.with_room_for((first_product(last) - start) * size);
      walker.multiply(start, first_product(last), products);
      for (int64_t part = first; part < last; ++part) {
        const int64_t from = first_product(part);
        add_up(products + (from - start) * size, first_product(part + 1) - from, size, partial + part * size);
      }
    }
  });
  if (parts == 1) return;
  for (int64_t sum = 0; sum < sums; ++sum) add_up(partial + sum * parts * size, parts, size, p.out + sum * size);
}

}  // namespace
