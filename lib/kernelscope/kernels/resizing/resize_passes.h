// The resize's inner loops: summing rows, transposing, and summing columns.
#pragma once

#include <algorithm>
#include <vector>

#include "resize_arithmetic.h"

namespace {

// A row of `bytes` is covered by whole blocks, of which the last overlaps its neighbour rather than pass the end.
INLINE int64_t block_start(int64_t at, int64_t bytes) { return std::min(at, bytes - kBlock); }

// B blocks from `at`. Each gives two vectors: the sums of its even bytes, and of its odd ones.
// The next output row's input lies `ahead` bytes on, and is prefetched.
template <class Math, int B>
INLINE void sum_blocks(const uint8_t* const* rows, const Weight* weights, int taps, int64_t at, int64_t ahead,
                       Words* to) {
  Words even[B] = {}, odd[B] = {};
  _Pragma("GCC unroll 4") for (int tap = 0; tap < taps; ++tap) {
    const Words weight = broadcast(weights[tap]);
    UNROLL for (int b = 0; b < B; ++b) {
      if (b * kBlock % kCacheLine == 0) __builtin_prefetch(rows[tap] + at + b * kBlock + ahead);
      const Words pairs = load(rows[tap] + at + b * kBlock);
      even[b] += Math::times(Math::even_bytes(pairs), weight);
      odd[b] += Math::times(Math::odd_bytes(pairs), weight);
    }
  }
  UNROLL for (int b = 0; b < B; ++b) to[2 * b] = even[b], to[2 * b + 1] = odd[b];
}

// In these templates, a count of 0 is one known only at run time.
template <class Math, int Taps>
void sum_rows(const uint8_t* const* from, const Weight* from_weights, int taps, int64_t bytes, int64_t ahead,
              Words* to) {
  // Locals, so that stores cannot alias them.
  const uint8_t* rows[Taps ? Taps : Math::kGroupTaps];
  Weight weights[Taps ? Taps : Math::kGroupTaps];
  if (Taps) taps = Taps;
  for (int tap = 0; tap < taps; ++tap) rows[tap] = from[tap], weights[tap] = from_weights[tap];
  constexpr int B = Taps ? 2 : 4;
  int64_t at = 0;
  for (; at + B * kBlock <= bytes; at += B * kBlock, to += 2 * B) {
    sum_blocks<Math, B>(rows, weights, taps, at, ahead, to);
  }
  for (; at < bytes; at += kBlock, to += 2) sum_blocks<Math, 1>(rows, weights, taps, block_start(at, bytes), ahead, to);
}

// From the rows that sum_rows wrote, `pitch` vectors apart, to one vector for each byte of the input's row.
template <class Math>
void to_columns(const Words* rows, int64_t pitch, int64_t bytes, Words* columns) {
  const int64_t stride = pitch * sizeof(Words);
  for (int64_t at = 0; at < bytes; at += kBlock) {
    for (int odd = 0; odd < 2; ++odd, ++rows) {
      for (int half = 0; half < kBlock; half += 16) {
        Words words[8];
        UNROLL for (int i = 0; i < 8; ++i) words[i] = load_rows((const uint8_t*)rows + half + i * stride, stride);
        transpose(words);
        Words* const to = columns + block_start(at, bytes) + half + odd;
        UNROLL for (int i = 0; i < 8; ++i) to[2 * i] = Math::between_passes(words[i]);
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

template <class Math, int Taps, int Channels>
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
        UNROLL for (int c = 0; c < C; ++c) sums[c] += Math::times(from[c * run.channel_step], weight);
      }
      UNROLL for (int c = 0; c < C; ++c) to[c] = sums[c];
    }
  }
}

using ColumnKernel = void (*)(const Run&, Words*);

template <class Math, int Channels, int Taps = 6>
ColumnKernel for_taps(int64_t taps) {
  if constexpr (Taps < Math::kUsualTaps) {
    return sum_columns<Math, 0, Channels>;
  } else {
    return taps == Taps ? sum_columns<Math, Taps, Channels> : for_taps<Math, Channels, Taps - 1>(taps);
  }
}

template <class Math>
ColumnKernel column_kernel(int64_t taps, int64_t channels) {
  return channels == 1 ? for_taps<Math, 1>(taps) : channels == 3 ? for_taps<Math, 3>(taps) : for_taps<Math, 0>(taps);
}

// The run's sums, one vector for each channel of each pixel. `shares` has those of its first pixel's groups.
template <class Math>
void sum_run(const Run& run, const double* shares, Words* to) {
  if (run.taps <= Math::kGroupTaps) return column_kernel<Math>(run.taps, run.channels)(run, to);
  Run group = run;
  group.pixels = 1;
  std::vector<Total<Math>> totals;
  for (int64_t pixel = 0; pixel < run.pixels; ++pixel, to += run.channels) {
    totals.assign(run.channels, {});
    for (int64_t tap = 0; tap < run.taps; tap += Math::kGroupTaps, ++shares) {
      group.columns = run.columns + (run.first[pixel] - run.first[0] + tap) * run.pixel_step;
      group.weights = run.weights + pixel * run.taps + tap;
      group.taps = std::min(Math::kGroupTaps, run.taps - tap);
      column_kernel<Math>(group.taps, run.channels)(group, to);
      for (int64_t c = 0; c < run.channels; ++c) totals[c].add(to[c], *shares);
    }
    for (int64_t c = 0; c < run.channels; ++c) to[c] = totals[c].rounded();
  }
}

// The whole levels of 16 columns that lie `step` vectors apart, as 16 bytes in each of kLanes rows.
template <class Math>
INLINE void to_rows(const Words* columns, int64_t step, uint8_t* to, int64_t stride) {
  Words words[8];
  UNROLL for (int i = 0; i < 8; ++i) {
    words[i] = Math::levels(columns[2 * i * step]) >> 8 | (Math::levels(columns[(2 * i + 1) * step]) & 0xff00);
  }
  transpose(words);
  UNROLL for (int i = 0; i < 8; ++i) store_rows(to + i * stride, stride, words[i]);
}

}  // namespace
