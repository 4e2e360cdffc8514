// The resize that changes the height first.
//
// A weighted sum of rows needs no shuffles and cares nothing for channels, so both passes are made into one. A tile
// is as many output rows as a vector has lanes. Its rows are summed from the input's, and transposed so that each
// column is one vector. The columns are summed in turn, and transposed back into the output.
#pragma once

#include <memory>

#include "resize_passes.h"
#include "resize_picks.h"
#include "resize_problem.h"

namespace {
namespace rows_first {

// A tile reads and writes at most about this many bytes of a row, which keeps its buffers in the cache.
constexpr int64_t kTileBytes = 4096;
// A byte that is moved alone costs about as much as this many that go through the passes.
constexpr int64_t kScalarCost = 4;
// Without antialiasing an output needs two pixels of a row. They are copied out if it steps over this many bytes.
constexpr int64_t kMinSkipped = 6;

// The choice can change a value by a level, so it depends neither on a crop nor on the build's vectors.
bool is_cheaper_transposed(const Problem& p) {
  constexpr int64_t kStrip = 16;
  // Rows are summed first, which is ruinous for a wide image that becomes a tall one.
  const Axis &vertical = p.vertical, &horizontal = p.horizontal;
  const int64_t inputs = vertical.inputs * horizontal.inputs, outputs = vertical.resized * horizontal.resized;
  const int64_t as_given = ceil_div(vertical.resized, kStrip) * kStrip * horizontal.inputs;
  const int64_t transposed = ceil_div(horizontal.resized, kStrip) * kStrip * vertical.inputs;
  if (as_given > kScalarCost * (transposed + inputs + outputs)) return true;
  if (transposed > kScalarCost * (as_given + inputs + outputs)) return false;
  // An image stored by columns is either read or written byte by byte, unless it has one channel.
  return !p.is_compact(p.in.pixel) && p.is_compact(p.in.row) && (p.channels == 1 || outputs < inputs);
}

// What all threads share. A piece of work is a tile.
template <class Math>
struct Plan : Problem {
  Filter<Math> down, across;
  bool in_place;             // whether rows are summed where they lie
  std::vector<Picks> picks;  // for each tile of a strip, if only the pixels that it needs are copied
  std::vector<uint16_t> left_weights, right_weights;  // those of `across`, if each pair of picked bytes is one output
  int64_t pixel_step, channel_step;
  int64_t tile_pixels, strips, tiles, max_bytes = kBlock;

  Plan(const Problem& problem, Method method)
      : Problem(problem), down(vertical, method, Math::kOne), across(horizontal, method, Math::kLastOne) {
    in_place = is_compact(in.pixel);
    pixel_step = in_place ? in.pixel : channels;
    channel_step = in_place ? in.channel : 1;
    const double step = horizontal.step();
    const bool picking = in_place && across.taps == 2 && step >= 4 && (step - 2) * pixel_step >= kMinSkipped &&
                         extent(2) <= std::min<int64_t>(8, 2 * pixel_step);
    const int64_t width = horizontal.outputs;
    const double bytes_per_pixel = std::max<double>(channels, pixel_step * (picking ? 2 : step));
    tiles = std::min<int64_t>(width, std::ceil(width * bytes_per_pixel / kTileBytes));
    tile_pixels = ceil_div(width, tiles);
    if (tile_pixels > 8) tile_pixels = ceil_div(tile_pixels, 16) * 16;  // to_rows takes 16 at a time
    tiles = ceil_div(width, tile_pixels);
    strips = ceil_div(vertical.outputs, kLanes);
    for (int64_t x = 0; x < width; x += tile_pixels) {
      if (picking) pick(x);
      max_bytes = std::max(max_bytes, extent(across.inputs_for(x, tile_end(x))));
    }
    if (picking && pixel_step == 1 && channels == 1 && out.pixel == 1) split_weights();
  }

  int64_t pieces() const { return images * planes * strips * tiles; }

  int64_t bytes_per_piece() const {
    return std::min<int64_t>(kLanes, vertical.outputs) * (down.taps * max_bytes + tile_pixels * channels);
  }

  int64_t pieces_to_start() const { return 0; }

  int64_t tile_end(int64_t x) const { return std::min(x + tile_pixels, horizontal.outputs); }

  int64_t extent(int64_t pixels) const { return (pixels - 1) * pixel_step + (channels - 1) * channel_step + 1; }

 private:
  // From here on, the tile's filter counts the pixels that are copied.
  void pick(int64_t x) {
    std::vector<int32_t> starts(tile_end(x) - x);
    for (int32_t& start : starts) start = std::exchange(across.first[x], 2 * x) * pixel_step, ++x;
    picks.emplace_back(std::move(starts), extent(2), 2 * pixel_step);
  }

  void split_weights() {
    left_weights.resize(horizontal.outputs + kLanes);
    right_weights.resize(horizontal.outputs + kLanes);
    for (int64_t x = 0; x < horizontal.outputs; ++x) {
      left_weights[x] = across.weights[2 * x], right_weights[x] = across.weights[2 * x + 1];
    }
  }
};

// One thread's buffers, and the tile that it is working on.
template <class Math>
class Worker {
 public:
  explicit Worker(const Plan<Math>& plan)
      : p(plan),
        // An odd number of cache lines, so that the rows do not compete for a set.
        pitch((ceil_div(2 * ceil_div(p.max_bytes, kBlock) * kBlock, kCacheLine) | 1) * kCacheLine / kBlock),
        memory(new Words[kLanes * pitch + p.max_bytes + (std::min(kRunPixels, p.tile_pixels) + 16) * p.channels]),
        rows(memory.get()),
        columns(rows + kLanes * pitch),
        sums(columns + p.max_bytes) {}

  void resize(int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) resize_tile(index);
  }

 private:
  // Pixels are summed and written this many at a time, so that the sums stay in the L1 cache.
  static constexpr int64_t kRunPixels = 64;

  const Plan<Math>& p;
  const int64_t pitch;
  const std::unique_ptr<Words[]> memory;
  Words *const rows, *const columns, *const sums;
  std::vector<Total<Math>> totals;
  std::vector<uint8_t> copies;
  std::vector<int64_t> copied_rows;

  const uint8_t* source;
  const Picks* picks;
  int64_t plane, source_pixels, bytes;
  bool copying;

  void resize_tile(int64_t index) {
    const int64_t x = index % p.tiles * p.tile_pixels, y = index / p.tiles % p.strips * kLanes, end = p.tile_end(x);
    const int64_t image = index / p.tiles / p.strips / p.planes;
    const int64_t height = std::min<int64_t>(kLanes, p.vertical.outputs - y);
    plane = index / p.tiles / p.strips % p.planes;
    source = p.input + image * p.in.image + plane * p.in.plane;
    picks = p.picks.empty() ? nullptr : &p.picks[index % p.tiles];
    if (!picks) source += p.across.first[x] * p.in.pixel;
    source_pixels = p.across.inputs_for(x, end);
    bytes = std::max<int64_t>(p.extent(source_pixels), kBlock);
    copying = picks || !p.in_place || p.extent(source_pixels) < kBlock;
    if (copying) {
      copied_rows.assign(p.down.group_taps(0), -1);
      copies.resize(copied_rows.size() * copy_pitch());
    }

    const int64_t target = image * p.out.image + plane * p.out.plane + y * p.out.row;
    if (!p.left_weights.empty()) {
      for (int64_t row = 0; row < height; ++row) write_pairs(y + row, x, end - x, target + row * p.out.row + x);
      return;
    }

    for (int64_t row = 0; row < height; ++row) make_row(y + row, rows + row * pitch);
    std::fill(rows + height * pitch, rows + kLanes * pitch, Words{});
    to_columns<Math>(rows, pitch, bytes, columns);

    const bool by_rows = p.has_packed_bytes(p.out.pixel);
    for (int64_t at = x; at < end; at += kRunPixels) {
      const int64_t pixels = std::min(kRunPixels, end - at), to = target + at * p.out.pixel;
      if (by_rows) prefetch_output(p.bytes_at(to), height, pixels * p.channels);
      make_pixels(at, pixels, columns + (p.across.first[at] - p.across.first[x]) * p.pixel_step);
      if (by_rows) {
        write_rows(p.bytes_at(to), height, pixels * p.channels);
      } else if (p.out.pixel == 1) {
        write_channels(to, height, pixels);
      } else {
        write_columns(to, height, pixels);
      }
    }
  }

  int64_t copy_pitch() const { return p.max_bytes + Picks::kSurplus; }

  // `bytes` readable bytes of an input row. A copy lasts for as long as a group of taps needs it.
  const uint8_t* input_row(int64_t y, int64_t ahead) {
    const uint8_t* const from = source + y * p.in.row;
    if (!copying) return from;
    const int64_t slot = y % copied_rows.size();
    uint8_t* const copy = &copies[slot * copy_pitch()];
    if (copied_rows[slot] == y) return copy;
    copied_rows[slot] = y;
    if (picks) {
      picks->copy(from, ahead, copy);
      return copy;
    }
    const int64_t pixels = source_pixels, from_step = p.in.pixel, to_step = p.pixel_step;
    for (int64_t c = 0; c < p.channels; ++c) {
      const uint8_t* const channel = from + c * p.in.channel;
      uint8_t* const to = copy + c * p.channel_step;
      _Pragma("GCC unroll 4") for (int64_t x = 0; x < pixels; ++x) to[x * to_step] = channel[x * from_step];
    }
    return copy;
  }

  void sum_group(int64_t y, int64_t group, Words* to) {
    const uint8_t* inputs[Math::kGroupTaps];
    Weight weights[Math::kGroupTaps];
    const int64_t ahead = y + 1 == p.vertical.outputs ? 0 : (p.down.first[y + 1] - p.down.first[y]) * p.in.row;
    int taps = 0;
    for (int64_t tap = group * Math::kGroupTaps, end = tap + p.down.group_taps(group); tap < end; ++tap) {
      weights[taps] = p.down.weights[y * p.down.taps + tap];
      if (weights[taps]) inputs[taps++] = input_row(p.down.first[y] + tap, ahead);
    }
    auto kernel = taps == 4 ? sum_rows<Math, 4> : sum_rows<Math, 0>;
    if constexpr (Math::kUsualTaps == 2) kernel = taps == 2 ? sum_rows<Math, 2> : taps == 3 ? sum_rows<Math, 3> : kernel;
    kernel(inputs, weights, taps, bytes, copying ? 0 : ahead, to);
  }

  void make_row(int64_t y, Words* to) {
    if (p.down.groups == 1) return sum_group(y, 0, to);
    totals.assign(2 * ceil_div(bytes, kBlock), {});
    for (int64_t group = 0; group < p.down.groups; ++group) {
      sum_group(y, group, to);
      for (size_t i = 0; i < totals.size(); ++i) totals[i].add(to[i], p.down.shares[y * p.down.groups + group]);
    }
    for (size_t i = 0; i < totals.size(); ++i) to[i] = totals[i].rounded();
  }

  Weight rounding() const { return Math::rounding(p.down.group_taps(0) + p.across.group_taps(0)); }

  // The sums of a row's even bytes are its outputs' left pixels, and the odd ones the right. Nothing is transposed.
  void write_pairs(int64_t y, int64_t x, int64_t pixels, int64_t to) {
    make_row(y, rows);
    const uint16_t *const left = &p.left_weights[x], *const right = &p.right_weights[x];
    const Words start = broadcast(rounding()), *from = rows;
    uint8_t* const levels = reinterpret_cast<uint8_t*>(columns);
    for (int64_t at = 0, end = bytes; at < end; at += kBlock, from += 2) {
      const int64_t i = block_start(at, end) / 2;
      const Words sum = start + Math::times(Math::between_passes(from[0]), load(left + i)) +
                        Math::times(Math::between_passes(from[1]), load(right + i));
      const Bytes block = __builtin_convertvector(Math::levels(sum) >> 8, Bytes);
      std::memcpy(levels + i, &block, sizeof block);
    }
    p.write(levels, pixels, plane, to, 1);
  }

  void make_pixels(int64_t x, int64_t pixels, const Words* from) {
    const Filter<Math>& f = p.across;
    const Run run = {from,   p.pixel_step, p.channel_step, p.channels, &f.first[x], &f.weights[x * f.taps],
                     f.taps, pixels,       rounding()};
    sum_run<Math>(run, &f.shares[x * f.groups], sums);
  }

  // The hardware does not foresee writes to this many rows at once.
  INLINE void prefetch_output(uint8_t* to, int64_t height, int64_t count) const {
    for (int64_t at = count - 1; at >= 0; at -= kCacheLine) {
      for (int64_t row = 0; row < height; ++row) __builtin_prefetch(to + row * p.out.row + at, 1);
    }
  }

  void write_rows(uint8_t* to, int64_t height, int64_t count) {
    const int64_t stride = p.out.row;
    const Words* const from = sums;
    if (height == kLanes && count >= 16) {
      for (int64_t at = 0; at < count; at += 16) {
        const int64_t start = std::min(at, count - 16);
        to_rows<Math>(from + start, 1, to + start, stride);
      }
      return;
    }
    std::fill_n(sums + count, -count & 15, Words{});
    for (int64_t at = 0; at < count; at += 16) {
      uint8_t block[kLanes][16];
      to_rows<Math>(from + at, 1, block[0], 16);
      if (at + 16 <= count) {
        for (int64_t row = 0; row < height; ++row) std::memcpy(to + row * stride + at, block[row], 16);
        continue;
      }
      for (int64_t i = at; i < std::min(at + 16, count); ++i) {
        for (int64_t row = 0; row < height; ++row) to[row * stride + i] = block[row][i - at];
      }
    }
  }

  // For floats, and for planar bytes from an interleaved image.
  void write_channels(int64_t to, int64_t height, int64_t pixels) {
    const int64_t channels = p.channels;
    std::fill_n(sums + pixels * channels, (-pixels & 15) * channels, Words{});
    for (int64_t c = 0; c < channels; ++c, to += p.out.channel) {
      uint8_t block[kLanes][kRunPixels];
      for (int64_t at = 0; at < pixels; at += 16) {
        to_rows<Math>(sums + at * channels + c, channels, block[0] + at, kRunPixels);
      }
      for (int64_t row = 0; row < height; ++row) p.write(block[row], pixels, plane + c, to + row * p.out.row, 1);
    }
  }

  // For a transposed problem, whose columns are the output's rows.
  void write_columns(int64_t to, int64_t height, int64_t pixels) {
    const int64_t channels = p.channels, stride = p.out.pixel;
    const bool whole_pixels = height == kLanes && p.has_packed_bytes(p.out.row);
    const Words* from = sums;
    for (int64_t pixel = 0; pixel < pixels; ++pixel, to += stride) {
      for (int64_t c = 0; c < channels; ++c) {
        const Bytes levels = __builtin_convertvector(Math::levels(*from++) >> 8, Bytes);
        if (!whole_pixels) {
          p.write((const uint8_t*)&levels, height, plane + c, to + c * p.out.channel, p.out.row);
        } else if (uint8_t* const target = p.bytes_at(to + c); channels > 1) {
          UNROLL for (int row = 0; row < kLanes; ++row) target[row * channels] = levels[row];
        } else {
          std::memcpy(target, &levels, sizeof levels);
        }
      }
    }
  }
};

}  // namespace rows_first
}  // namespace
