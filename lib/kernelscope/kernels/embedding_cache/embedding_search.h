// The search for each index's line in the embedding cache, and the floor under it.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

#include "embedding_directory.h"

namespace {

// For the rare index whose mark is shared by another row of its set.
__attribute__((noinline)) int32_t scan(const Way* ways, int32_t line, int64_t index) {
  const int32_t first = line & -kWays;
  for (int32_t way = first; way < first + kWays; ++way) {
    if (ways[way].tag == index) return way;
  }
  return -1;
}

// Consecutive indices, on their way through a search.
struct Block {
  int32_t first[kSearchAhead];  // each index's set, as its first line
  int32_t mark[kSearchAhead];
  int32_t matched[kSearchAhead];  // the positions whose mark was found
  int matches;

  template <bool kPowerOfTwo>
  INLINE void hash_by(const Sets sets, const int64_t* index, int size) {
    for (int i = 0; i < size; ++i) {
      const uint64_t mixed = mix(index[i]);
      first[i] = kPowerOfTwo ? (mixed & (sets.count - 1)) * kWays : sets.first_line(mixed);
      mark[i] = mark_of(mixed);
    }
  }

  INLINE void hash(const Sets sets, const int64_t* index, int size) {
    sets.count & (sets.count - 1) ? hash_by<false>(sets, index, size) : hash_by<true>(sets, index, size);
  }

  // It has no branch, since no processor can predict whether a hit or a miss comes next.
  INLINE void compare(const Directory& directory, const Block& next, int32_t* lines, int size) {
    int found = 0;
    for (int i = 0; i < size; ++i) {
      __builtin_prefetch(directory.marks + next.first[i]);
      const uint64_t ways = matching_ways(directory.marks + first[i], mark[i]);
      lines[i] = (first[i] + __builtin_ctzll(ways | 1ULL << kWays)) | -int32_t(ways == 0);
      matched[found] = i;
      found += ways != 0;
    }
    matches = found;
    for (int match = 0; match < found; ++match) __builtin_prefetch(directory.ways + lines[matched[match]]);
  }

  INLINE void confirm(Way* ways, const int64_t* index, int32_t* lines, int32_t step) const {
    for (int match = 0, found = matches; match < found; ++match) {
      const int i = matched[match];
      int32_t line = lines[i];
      if (__builtin_expect(ways[line].tag != index[i], 0)) {
        line = lines[i] = scan(ways, line, index[i]);
        if (line < 0) continue;
      }
      if (step) {
        ways[line].stamp = step;
        ++ways[line].locks;
      }
    }
  }
};

INLINE int block_size(int64_t start, int64_t count) { return std::min(kSearchAhead, count - start); }

// While one block is compared, the marks of the next and the ways of the last are on their way from memory.
void find_range(const Directory directory, const int64_t* index, int32_t* lines, int64_t count, int32_t step) {
  Block blocks[3] = {}, *last = blocks, *current = blocks + 1, *next = blocks + 2;
  current->hash(directory.sets, index, block_size(0, count));
  for (int64_t start = 0; start < count + kSearchAhead; start += kSearchAhead) {
    const int64_t before = start - kSearchAhead, after = start + kSearchAhead;
    if (after < count) next->hash(directory.sets, index + after, block_size(after, count));
    if (start < count) current->compare(directory, *next, lines + start, block_size(start, count));
    if (start > 0) last->confirm(directory.ways, index + before, lines + before, step);
    std::swap(last, current);
    std::swap(current, next);
  }
}

// Writes each index's line, or -1. In a step above 0 it stamps and locks the hits, and the indices must be distinct.
// The workers are plain threads: OpenMP would wake its whole team, whatever the cap, and leave it spinning.
void find(const Tensor& marks, const Tensor& ways, const Tensor& indices, const Tensor& lines_out, int64_t step,
          int64_t workers) {
  STD_TORCH_CHECK(workers >= 1 && lines_out.numel() == indices.numel(), "find needs a worker, and a line an index");
  const Directory directory(marks, ways);
  const int64_t count = indices.numel(), *index = data<int64_t>(indices);
  int32_t* lines = data<int32_t>(lines_out);
  const auto work = [=](int64_t worker) {
    const int64_t begin = count * worker / workers, end = count * (worker + 1) / workers;
    find_range(directory, index + begin, lines + begin, end - begin, step);
  };
  std::vector<std::thread> threads;
  threads.reserve(workers);
  for (int64_t worker = 1; worker < workers; ++worker) {
    try {
      threads.emplace_back(work, worker);
    } catch (const std::system_error&) {
      work(worker);
    }
  }
  work(0);
  for (auto& thread : threads) thread.join();
}

uint64_t read_range(const int64_t* words, const Sets sets, const int64_t* index, int64_t count) {
  constexpr int64_t kStride = kCacheLine / sizeof(int64_t), kLines = kWays / kStride;
  const auto line = [=](int64_t first, int n) { return words + first + n * kStride; };
  Block blocks[2] = {}, *current = blocks, *next = blocks + 1;
  current->hash(sets, index, block_size(0, count));
  uint64_t sum = 0;
  for (int64_t start = 0; start < count; start += kSearchAhead, std::swap(current, next)) {
    const int64_t after = start + kSearchAhead;
    if (after < count) next->hash(sets, index + after, block_size(after, count));
    for (int i = 0, size = block_size(start, count); i < size; ++i) {
#pragma GCC unroll 4
      for (int n = 0; n < kLines; ++n) {
        prefetch(line(next->first[i], n));
        sum += *line(current->first[i], n);
      }
    }
  }
  return sum;
}

// The floor under a search: the same hash, and the sum of the first word in each cache line of a set of plain tags.
int64_t read_sets(const Tensor& sets, const Tensor& indices) {
  const int64_t *index = data<int64_t>(indices), *words = data<int64_t>(sets);
  const Sets modulus(sets.size(0));
  std::atomic<uint64_t> total = 0;
  torch::stable::parallel_for(0, indices.numel(), 1 << 14, [&](int64_t begin, int64_t end) {
    total += read_range(words, modulus, index + begin, end - begin);
  });
  return total;
}

}  // namespace
