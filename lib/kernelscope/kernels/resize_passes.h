// The resize's inner loops: summing rows, transposing, and summing columns.
#pragma once

#include "resize_filter.h"

namespace {

// A row of `bytes` is covered by whole blocks, of which the last overlaps its neighbour rather than pass the end.
INLINE int64_t block_start(int64_t at, int64_t bytes) { return std::min(at, bytes - kBlock); }

// B blocks from `at`. Each gives two vectors: the sums of its even bytes, and of its odd ones.
// The next output row's input lies `ahead` bytes on, and is prefetched.
template <int B>
INLINE void sum_blocks(const uint8_t* const* rows, const Weight* weights, int taps, int64_t at, int64_t ahead,
                       Words* to) {
  Words even[B] = {}, both[B] = {};
  _Pragma("GCC unroll 4") for (int tap = 0; tap < taps; ++tap) {
    const Words weight = broadcast(weights[tap]);
    UNROLL for (int b = 0; b < B; ++b) {
      if (b * kBlock % kCacheLine == 0) __builtin_prefetch(rows[tap] + at + b * kBlock + ahead);
      const Words pairs = load(rows[tap] + at + b * kBlock);
      even[b] += scale(pairs << 8, weight);
      both[b] += scale(pairs, weight);
    }
  }
  // The even bytes are taken out of the sum once, which is cheaper than masking them out of every tap.
  UNROLL for (int b = 0; b < B; ++b) to[2 * b] = even[b], to[2 * b + 1] = minus_or_zero(both[b], even[b] >> 8);
}

// In these templates, a count of 0 is one known only at run time.
template <int Taps>
void sum_rows(const uint8_t* const* from, const Weight* from_weights, int taps, int64_t bytes, int64_t ahead,
              Words* to) {
  // Locals, so that stores cannot alias them.
  const uint8_t* rows[Taps ? Taps : kGroupTaps];
  Weight weights[Taps ? Taps : kGroupTaps];
  if (Taps) taps = Taps;
  for (int tap = 0; tap < taps; ++tap) rows[tap] = from[tap], weights[tap] = from_weights[tap];
  constexpr int B = Taps ? 2 : 4;
  int64_t at = 0;
  for (; at + B * kBlock <= bytes; at += B * kBlock, to += 2 * B) sum_blocks<B>(rows, weights, taps, at, ahead, to);
  for (; at < bytes; at += kBlock, to += 2) sum_blocks<1>(rows, weights, taps, block_start(at, bytes), ahead, to);
}

// `span` bytes from each pick. All but the last move a whole word, whose surplus lies before the end of the next.
template <int Word>
void copy_pairs(const uint8_t* from, const int32_t* picks, int64_t count, int64_t span, int64_t step, uint8_t* to) {
  _Pragma("GCC unroll 8") for (int64_t i = 0; i < count - 1; ++i) std::memcpy(to + i * step, from + picks[i], Word);
  std::memcpy(to + (count - 1) * step, from + picks[count - 1], span);
}

// From the rows that sum_rows wrote, `pitch` vectors apart, to one vector for each byte of the input's row.
void to_columns(const Words* rows, int64_t pitch, int64_t bytes, Words* columns) {
  const int64_t stride = pitch * sizeof(Words);
  for (int64_t at = 0; at < bytes; at += kBlock) {
    for (int odd = 0; odd < 2; ++odd, ++rows) {
      for (int half = 0; half < kBlock; half += 16) {
        Words words[8];
        UNROLL for (int i = 0; i < 8; ++i) words[i] = load_rows((const uint8_t*)rows + half + i * stride, stride);
        transpose(words);
        Words* const to = columns + block_start(at, bytes) + half + odd;
        UNROLL for (int i = 0; i < 8; ++i) to[2 * i] = words[i];
      }
    }
  }
}

// A run of output pixels, and the columns that they are summed from.
struct Run {
  const Words* columns;  // those of the input pixel first[0]
  int64_t pixel_step, channel_step, channels;
  const int32_t* first;
  const Weight* weights;
  int64_t taps, pixels;
  Weight rounding;
};

template <int Taps, int Channels>
void sum_columns(const Run& given, Words* to) {
  const Run run = given;
  constexpr int C = Channels ? Channels : 1;
  const int64_t taps = Taps ? Taps : run.taps, channels = Channels ? Channels : run.channels, origin = run.first[0];
  const Words rounding = broadcast(run.rounding);
  const Weight* weights = run.weights;
  for (int64_t pixel = 0; pixel < run.pixels; ++pixel, weights += taps) {
    const Words* const start = run.columns + (run.first[pixel] - origin) * run.pixel_step;
    for (int64_t channel = 0; channel < channels; channel += C, to += C) {
      const Words* from = start + channel * run.channel_step;
      Words sums[C];
      UNROLL for (int c = 0; c < C; ++c) sums[c] = rounding;
      _Pragma("GCC unroll 6") for (int64_t tap = 0; tap < taps; ++tap, from += run.pixel_step) {
        const Words weight = broadcast(weights[tap]);
        UNROLL for (int c = 0; c < C; ++c) sums[c] += scale(from[c * run.channel_step], weight);
      }
      UNROLL for (int c = 0; c < C; ++c) to[c] = sums[c];
    }
  }
}

using ColumnKernel = void (*)(const Run&, Words*);

template <int Channels, int Taps = 6>
ColumnKernel for_taps(int64_t taps) {
  if constexpr (Taps == 1) {
    return sum_columns<0, Channels>;
  } else {
    return taps == Taps ? sum_columns<Taps, Channels> : for_taps<Channels, Taps - 1>(taps);
  }
}

ColumnKernel column_kernel(int64_t taps, int64_t channels) {
  return channels == 1 ? for_taps<1>(taps) : channels == 3 ? for_taps<3>(taps) : for_taps<0>(taps);
}

// The whole levels of 16 columns, as 16 bytes in each of kLanes rows.
INLINE void to_rows(const Words* columns, uint8_t* to, int64_t stride) {
  Words words[8];
  UNROLL for (int i = 0; i < 8; ++i) words[i] = columns[2 * i] >> 8 | (columns[2 * i + 1] & 0xff00);
  transpose(words);
  UNROLL for (int i = 0; i < 8; ++i) store_rows(to + i * stride, stride, words[i]);
}

}  // namespace
