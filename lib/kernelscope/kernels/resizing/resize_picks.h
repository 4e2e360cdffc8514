// For a resize that skips most pixels: copying out of a row the two that each output needs.
#pragma once

#include <algorithm>
#include <vector>

#include "resize_vectors.h"

namespace {

// The pairs of pixels that one tile takes from each row. They are copied next to each other, `step` bytes apart.
class Picks {
 public:
  // Each pair begins at one of `starts`, which rise by at least twice `step`, and has `span` bytes.
  Picks(std::vector<int32_t> given, int64_t span, int64_t step) : starts(std::move(given)), span(span), step(step) {
#ifdef __AVX512BW__
    cut_into_windows();
#endif
  }

  // A copy may run this far past its last pair.
  static constexpr int64_t kSurplus = 32;

  // The next row that is needed lies `ahead` bytes on, and is prefetched.
  void copy(const uint8_t* from, int64_t ahead, uint8_t* to) const {
#ifdef __AVX512BW__
    if (!windows.empty()) return copy_windows(from, ahead, to);
#endif
    for (int64_t at = starts.front(); at < starts.back(); at += kCacheLine) __builtin_prefetch(from + ahead + at);
    span <= 2 ? copy_pairs<2>(from, to) : span <= 4 ? copy_pairs<4>(from, to) : copy_pairs<8>(from, to);
  }

 private:
  std::vector<int32_t> starts;
  int64_t span, step;

  // All but the last move a whole word, whose surplus lies before the end of the next.
  template <int Word>
  void copy_pairs(const uint8_t* from, uint8_t* to) const {
    const int32_t* const at = starts.data();
    const int64_t last = starts.size() - 1, stride = step;
    _Pragma("GCC unroll 8") for (int64_t i = 0; i < last; ++i) std::memcpy(to + i * stride, from + at[i], Word);
    std::memcpy(to + last * stride, from + at[last], span);
  }

#ifdef __AVX512BW__
  static constexpr int64_t kWindowBytes = 128;
  // A window takes about as long as this many pairs that are copied one by one.
  static constexpr size_t kPairsPerWindow = 5;

  // Up to 32 bytes are shuffled out of 128: each from its 16-bit word, which is then shifted by 0 or 8 bits.
  struct alignas(64) Window {
    uint16_t words[32], shifts[32];
    int32_t from, to;
  };
  std::vector<Window> windows;

  void cut_into_windows() {
    const int64_t end = starts.back() + span, count = starts.size();
    if (end < kWindowBytes) return;
    for (int64_t i = 0; i < count;) {
      Window window = {{}, {}, int32_t(std::min<int64_t>(starts[i], end - kWindowBytes)), int32_t(i * step)};
      for (int64_t at = 0; i < count && at + span <= 32 && starts[i] + span <= window.from + kWindowBytes; at += step) {
        for (int64_t byte = 0, source = starts[i++] - window.from; byte < span; ++byte, ++source) {
          window.words[at + byte] = source / 2;
          window.shifts[at + byte] = source % 2 * 8;
        }
      }
      windows.push_back(window);
      if (windows.size() * kPairsPerWindow > starts.size()) return windows.clear();
    }
  }

  void copy_windows(const uint8_t* from, int64_t ahead, uint8_t* to) const {
    for (const Window& window : windows) {
      const uint8_t* const at = from + window.from;
      __builtin_prefetch(at + ahead);
      __builtin_prefetch(at + ahead + kCacheLine);
      const __m512i low = _mm512_loadu_si512(at), high = _mm512_loadu_si512(at + 64);
      const __m512i words = _mm512_permutex2var_epi16(low, _mm512_load_si512(window.words), high);
      const __m512i bytes = _mm512_srlv_epi16(words, _mm512_load_si512(window.shifts));
      _mm256_storeu_si256((__m256i*)(to + window.to), _mm512_cvtepi16_epi8(bytes));
    }
  }
#endif
};

}  // namespace
