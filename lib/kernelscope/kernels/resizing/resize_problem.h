// What one resize reads and writes.
#pragma once

#include <utility>

#include "resize_filter.h"

namespace {

// A row is summed where it lies, gaps and all, if it is at most this many times its dense size. If not, it is copied.
constexpr int64_t kMaxSpread = 8;

// A plane is what is resized in one piece: an interleaved image, or one channel of a planar one.
struct Strides {
  int64_t image, plane, row, pixel, channel;
};

// One channel's float is (level - offset) * factor.
struct Normal {
  float offset, factor;
};

struct Problem {
  const uint8_t* input;
  void* output;
  const Normal* normals;  // one for each channel if the output is float32, and null if it is uint8
  Strides in, out;
  int64_t images, planes, channels;
  Axis vertical, horizontal;

  // Whether a row with this step between its pixels is summed where it lies.
  bool is_compact(int64_t step) const { return std::max(step, (channels - 1) * in.channel) <= kMaxSpread * channels; }

  // Whether the output's bytes are whole pixels, one after another along `step`.
  bool has_packed_bytes(int64_t step) const {
    return !normals && step == channels && (channels == 1 || out.channel == 1);
  }

  uint8_t* bytes_at(int64_t offset) const { return static_cast<uint8_t*>(output) + offset; }

  void transpose() {
    std::swap(in.row, in.pixel), std::swap(out.row, out.pixel);
    std::swap(vertical, horizontal);
  }

  // Writes one channel's levels to the output, `step` elements apart.
  INLINE void write(const uint8_t* levels, int64_t count, int64_t channel, int64_t offset, int64_t step) const {
    if (!normals) {
      uint8_t* const to = bytes_at(offset);
      if (step == 1) return void(std::memcpy(to, levels, count));
      for (int64_t i = 0; i < count; ++i) to[i * step] = levels[i];
      return;
    }
    float* const to = static_cast<float*>(output) + offset;
    const Normal normal = normals[channel];
    int64_t i = 0;
    for (; step == 1 && i + kFloats <= count; i += kFloats) {
      const Floats values = (load_as_floats(levels + i) - normal.offset) * normal.factor;
      std::memcpy(to + i, &values, sizeof values);
    }
    for (; i < count; ++i) to[i * step] = (levels[i] - normal.offset) * normal.factor;
  }
};

}  // namespace
