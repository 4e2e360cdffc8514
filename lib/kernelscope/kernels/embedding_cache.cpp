// The stages of a 32-way set-associative LRU cache over the rows of a table.
//
// A set's 32 tags alone would fill four cache lines, and its stamps and locks two more. So each way also has a 16-bit
// mark from its row's hash, and a set's marks fill one line. A search compares those as vectors, and then touches only
// the way that matched, where the full tag, the stamp and the lock lie together.

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <system_error>
#include <thread>
#include <tuple>
#include <vector>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

constexpr int kWays = 32;
constexpr int64_t kCacheLine = 64;
// A search asks for memory this many indices before it needs it, which covers a trip to DRAM.
constexpr int64_t kSearchAhead = 64;
// The same for whole rows, each of which is several lines.
constexpr int64_t kRowsAhead = 8;
// A thread is worth waking for this many elements of rows.
constexpr int64_t kElementsPerThread = 1 << 16;

struct Way {
  int64_t tag;    // the table's row, or -1
  int32_t stamp;  // the last step that used it, or 0
  int32_t locks;  // the batches in flight that count on it
};

template <typename T>
T* data(const Tensor& tensor) {
  STD_TORCH_CHECK(tensor.is_contiguous(), "every operand must be contiguous");
  return static_cast<T*>(tensor.mutable_data_ptr());
}

// Into the second-level cache, which can wait for more lines at once than the first.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// MurmurHash3's 64-bit finaliser.
INLINE uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 33)) * 0xff51afd7ed558ccdULL;
  x = (x ^ (x >> 33)) * 0xc4ceb9fe1a85ec53ULL;
  return x ^ (x >> 33);
}

INLINE uint16_t mark_of(uint64_t hash) { return hash >> 48; }

// One bit for each way of the set whose mark matches.
INLINE uint32_t matching_ways(const uint16_t* marks, uint16_t mark) {
#if defined(__AVX512BW__)
  return _mm512_cmpeq_epi16_mask(_mm512_loadu_si512(marks), _mm512_set1_epi16(mark));
#elif defined(__AVX2__)
  const __m256i wanted = _mm256_set1_epi16(mark);
  const auto* halves = reinterpret_cast<const __m256i*>(marks);
  const __m256i low = _mm256_cmpeq_epi16(_mm256_loadu_si256(halves), wanted);
  const __m256i high = _mm256_cmpeq_epi16(_mm256_loadu_si256(halves + 1), wanted);
  return _mm256_movemask_epi8(_mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xd8));
#else
  typedef uint16_t Lanes __attribute__((vector_size(16)));
  uint32_t found = 0;
  for (int half = 0; half < 2; ++half) {
    Lanes pair[2];
    std::memcpy(pair, marks + 16 * half, sizeof pair);
    const Lanes bit = {1, 2, 4, 8, 16, 32, 64, 128};
    const Lanes bits = (Lanes(pair[0] == mark) & bit) | (Lanes(pair[1] == mark) & (bit << 8));
    uint64_t words[2];
    std::memcpy(words, &bits, sizeof words);
    // No two lanes share a bit, so the multiplication gathers all four in the top one without a carry.
    found |= uint32_t((words[0] | words[1]) * 0x0001000100010001ULL >> 48) << (16 * half);
  }
  return found;
#endif
}

// hash % count without a division. The estimated quotient is at most one too small.
struct Sets {
  uint64_t count, inverse;
  explicit Sets(int64_t sets) : count(sets), inverse(UINT64_MAX / sets) {}
  INLINE int64_t first_line(uint64_t hash) const {
    const uint64_t rest = hash - uint64_t(static_cast<unsigned __int128>(hash) * inverse >> 64) * count;
    return std::min(rest, rest - count) * kWays;
  }
};

struct Directory {
  uint16_t* marks;
  Way* ways;
  Sets sets;
  Directory(const Tensor& marks, const Tensor& ways)
      : marks(data<uint16_t>(marks)), ways(data<Way>(ways)), sets(marks.size(0)) {}
};

// ---- Deduplicate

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

// ---- Find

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

// ---- Insert

INLINE void prefetch_row(const void* row, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += kCacheLine) prefetch(static_cast<const char*>(row) + byte);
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

// ---- Pooled forward and SGD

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
