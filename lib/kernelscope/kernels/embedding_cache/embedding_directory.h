// How the embedding cache lies in memory, and which set and mark a row has.
//
// A set's 32 tags alone would fill four cache lines, and its stamps and locks two more. So each way also has a 16-bit
// mark from its row's hash, and a set's marks fill one line. A search compares those as vectors, and then touches only
// the way that matched, where the full tag, the stamp and the lock lie together.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

namespace {

using torch::stable::Tensor;

constexpr int kWays = 32;
constexpr int64_t kCacheLine = 64;
// A search asks for memory this many indices before it needs it, which covers a trip to DRAM.
constexpr int64_t kSearchAhead = 64;
// The same for whole rows, each of which is several lines.
constexpr int64_t kRowsAhead = 8;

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

INLINE void prefetch_row(const void* row, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += kCacheLine) prefetch(static_cast<const char*>(row) + byte);
}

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

}  // namespace
