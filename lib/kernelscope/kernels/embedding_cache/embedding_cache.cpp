// The ops of a 32-way set-associative LRU cache over the rows of a table, and how a batch enters and leaves it.

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <cstring>
#include <tuple>
#include <vector>

#include "embedding_bags.h"
#include "embedding_directory.h"
#include "embedding_search.h"

namespace {

int64_t deduplicate(const Tensor& indices, const Tensor& unique_out, const Tensor& inverse_out) {
  const int64_t count = indices.numel(), *index = data<int64_t>(indices);
  int64_t* unique = data<int64_t>(unique_out);
  int32_t* inverse = data<int32_t>(inverse_out);
  int bits = 4;
  while ((int64_t(1) << bits) < 2 * count) ++bits;
  std::vector<int32_t> slots(size_t(1) << bits, -1);
  const size_t last = slots.size() - 1;
  int32_t found = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (i + kSearchAhead < count) __builtin_prefetch(&slots[mix(index[i + kSearchAhead]) & last]);
    size_t slot = mix(index[i]) & last;
    while (slots[slot] >= 0 && unique[slots[slot]] != index[i]) slot = (slot + 1) & last;
    if (slots[slot] < 0) unique[slots[slot] = found++] = index[i];
    inverse[i] = slots[slot];
  }
  return found;
}

// Gives each set's misses, lowest index first, its unlocked ways, oldest first. Counts misses, conflicts and evictions.
std::tuple<int64_t, int64_t, int64_t> insert(const Tensor& marks, const Tensor& ways, const Tensor& rows,
                                             const Tensor& table, const Tensor& indices, const Tensor& lines_out,
                                             int64_t step) {
  struct Miss {
    int32_t first, position;
    int64_t index, evicted;
  };
  const Directory directory(marks, ways);
  const int64_t* index = data<int64_t>(indices);
  int32_t* lines = data<int32_t>(lines_out);
  std::vector<Miss> misses;
  for (int32_t i = 0, count = indices.numel(); i < count; ++i) {
    if (lines[i] < 0) misses.push_back({int32_t(directory.sets.first_line(mix(index[i]))), i, index[i], -1});
  }
  std::sort(misses.begin(), misses.end(),
            [](const Miss& a, const Miss& b) { return a.first != b.first ? a.first < b.first : a.index < b.index; });

  size_t placed = 0;
  for (size_t i = 0; i < misses.size(); ++i) {
    if (i + kRowsAhead < misses.size()) {
      prefetch_row(directory.ways + misses[i + kRowsAhead].first, kWays * sizeof(Way));
    }
    Miss miss = misses[i];
    uint64_t oldest = UINT64_MAX;
    for (int way = 0; way < kWays; ++way) {
      const Way& candidate = directory.ways[miss.first + way];
      oldest = std::min(oldest, (uint64_t(candidate.stamp) * kWays + way) | -uint64_t(candidate.locks > 0));
    }
    if (oldest == UINT64_MAX) continue;
    const int32_t line = lines[miss.position] = miss.first + oldest % kWays;
    miss.evicted = directory.ways[line].tag;
    directory.ways[line] = {miss.index, int32_t(step), 1};
    directory.marks[line] = mark_of(mix(miss.index));
    misses[placed++] = miss;
  }

  const int64_t bytes = table.size(1) * table.element_size();
  char *cached = data<char>(rows), *stored = data<char>(table);
  int64_t evictions = 0;
  for (size_t i = 0; i < placed; ++i) {
    if (i + kRowsAhead < placed) {
      const Miss& next = misses[i + kRowsAhead];
      prefetch_row(stored + next.index * bytes, bytes);
      prefetch_row(cached + lines[next.position] * bytes, bytes);
      if (next.evicted >= 0) prefetch_row(stored + next.evicted * bytes, bytes);
    }
    char* row = cached + lines[misses[i].position] * bytes;
    if (misses[i].evicted >= 0) {
      std::memcpy(stored + misses[i].evicted * bytes, row, bytes);
      ++evictions;
    }
    std::memcpy(row, stored + misses[i].index * bytes, bytes);
  }
  return {misses.size(), misses.size() - placed, evictions};
}

void unlock(const Tensor& ways, const Tensor& lines) {
  Way* way = data<Way>(ways);
  const int32_t* line = data<int32_t>(lines);
  for (int64_t i = 0, count = lines.numel(); i < count; ++i) {
    if (line[i] >= 0) --way[line[i]].locks;
  }
}

}  // namespace

// These trust their operands' types and ranges: EmbeddingCache makes or checks every one of them.
#define BATCH "Tensor unique, Tensor inverse, Tensor lines, Tensor bounds"

STABLE_TORCH_LIBRARY_FRAGMENT(KERNELSCOPE_NAMESPACE, m) {
  m.def("cache_deduplicate(Tensor indices, Tensor(a!) unique, Tensor(b!) inverse) -> int");
  m.def("cache_find(Tensor marks, Tensor(a!) ways, Tensor indices, Tensor(b!) lines, int step, int workers) -> ()");
  m.def("cache_read_sets(Tensor sets, Tensor indices) -> int");
  m.def(
      "cache_insert(Tensor(a!) marks, Tensor(b!) ways, Tensor(c!) rows, Tensor(d!) table, Tensor indices, "
      "Tensor(e!) lines, int step) -> (int, int, int)");
  m.def("cache_pool(Tensor rows, Tensor table, " BATCH ", Tensor(a!) out) -> ()");
  m.def("cache_descend(Tensor(a!) rows, Tensor(b!) table, " BATCH ", Tensor gradient, float rate) -> ()");
  m.def("cache_unlock(Tensor(a!) ways, Tensor lines) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(KERNELSCOPE_NAMESPACE, CPU, m) {
  m.impl("cache_deduplicate", TORCH_BOX(&deduplicate));
  m.impl("cache_find", TORCH_BOX(&find));
  m.impl("cache_read_sets", TORCH_BOX(&read_sets));
  m.impl("cache_insert", TORCH_BOX(&insert));
  m.impl("cache_pool", TORCH_BOX(&pool));
  m.impl("cache_descend", TORCH_BOX(&descend));
  m.impl("cache_unlock", TORCH_BOX(&unlock));
}
