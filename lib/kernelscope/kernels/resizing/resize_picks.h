// For a resize that skips most pixels: copying out of a row the two that each output needs.
#pragma once

#include <algorithm>
#include <vector>

#include "resize_vectors.h"

namespace {

// A window shuffles up to kPicked bytes out of the kBytes that begin at `from` in a row. It takes about as long as
// kPairs pairs that are copied one by one.
#if defined(__AVX512BW__)

// Each byte comes from its 16-bit word, which is then shifted by 0 or 8 bits.
struct alignas(64) Window {
  static constexpr int64_t kBytes = 128, kPicked = 32, kPairs = 5;

  uint16_t words[32] = {}, shifts[32] = {};
  int32_t from, to;

  Window(int32_t from, int32_t to) : from(from), to(to) {}

  void pick(int64_t place, int64_t source) { words[place] = source / 2, shifts[place] = source % 2 * 8; }

  INLINE void copy(const uint8_t* source, uint8_t* target) const {
    const __m512i low = _mm512_loadu_si512(source), high = _mm512_loadu_si512(source + 64);
    const __m512i picked = _mm512_permutex2var_epi16(low, _mm512_load_si512(words), high);
    const __m512i bytes = _mm512_srlv_epi16(picked, _mm512_load_si512(shifts));
    _mm256_storeu_si256((__m256i*)target, _mm512_cvtepi16_epi8(bytes));
  }
};

#elif defined(__AVX2__)

// A shuffle stays within 16 bytes. So each 16 give their own bytes and zeros elsewhere, and the four are joined.
struct alignas(32) Window {
  static constexpr int64_t kBytes = 64, kPicked = 16, kPairs = 3;
  static constexpr uint8_t kZero = 0x80;

  uint8_t sources[kBytes];
  int32_t from, to;

  Window(int32_t from, int32_t to) : from(from), to(to) { std::fill_n(sources, kBytes, kZero); }

  void pick(int64_t place, int64_t source) { sources[source / 16 * 16 + place] = source % 16; }

  INLINE void copy(const uint8_t* source, uint8_t* target) const {
    const Native halves = Native(NATIVE(shuffle_epi8, load(source), load(sources)) |
                                 NATIVE(shuffle_epi8, load(source + kBlock), load(sources + kBlock)));
    _mm_storeu_si128((__m128i*)target, _mm256_castsi256_si128(halves) | _mm256_extracti128_si256(halves, 1));
  }
};

#endif

// The pairs of pixels that one tile takes from each row. They are copied next to each other, `step` bytes apart.
class Picks {
 public:
  // Each pair begins at one of `starts`, which rise by at least twice `step`, and has `span` bytes.
  Picks(std::vector<int32_t> given, int64_t span, int64_t step) : starts(std::move(given)), span(span), step(step) {
#ifdef __AVX2__
    cut_into_windows();
#endif
  }

  // A copy may run this far past its last pair.
  static constexpr int64_t kSurplus = 32;

  // The next row that is needed lies `ahead` bytes on, and is prefetched.
  void copy(const uint8_t* from, int64_t ahead, uint8_t* to) const {
#ifdef __AVX2__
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

#ifdef __AVX2__
  std::vector<Window> windows;

  void cut_into_windows() {
    const int64_t end = starts.back() + span, count = starts.size();
    if (end < Window::kBytes) return;
    for (int64_t i = 0; i < count;) {
      Window window(std::min<int64_t>(starts[i], end - Window::kBytes), i * step);
      const int64_t limit = window.from + Window::kBytes;
      for (int64_t at = 0; i < count && at + span <= Window::kPicked && starts[i] + span <= limit; at += step, ++i) {
        for (int64_t byte = 0; byte < span; ++byte) window.pick(at + byte, starts[i] - window.from + byte);
      }
      windows.push_back(window);
      if (windows.size() * Window::kPairs > starts.size()) return windows.clear();
    }
  }

  void copy_windows(const uint8_t* from, int64_t ahead, uint8_t* to) const {
    for (const Window& window : windows) {
      const uint8_t* const source = from + window.from;
      UNROLL for (int64_t at = 0; at < Window::kBytes; at += kCacheLine) __builtin_prefetch(source + ahead + at);
      window.copy(source, to + window.to);
    }
  }
#endif
};

}  // namespace
