// The resize that changes the width first, for filters whose overshoot makes the order matter.
//
// A strip is as many input rows as a vector has lanes. It is transposed so that each column is one vector, the columns
// are summed, and the sums are clipped and transposed back into a ring of rows. Each output row is summed from the
// ring as soon as its inputs are there.
#pragma once

#include <memory>

#include "resize_passes.h"
#include "resize_problem.h"

namespace {
namespace columns_first {

// A row of the ring holds at most about this many values, so that those that an output needs stay in the L1 cache.
constexpr int64_t kTileValues = 2048;
// And the whole ring at most about this many, however long the filter is.
constexpr int64_t kRingValues = 1 << 20;
// A strip is transposed in runs of about this many columns, which stay in the L2 cache. Runs that fit the L1 cache
// are slower, since neighbours both transpose the columns that they share.
constexpr int64_t kRunColumns = 4096;

// One vector for each of `bytes` columns, of which there are at least 16. The hardware does not foresee reads from
// this many rows at once, so those `ahead` bytes on are prefetched, into the L2 cache.
void to_columns(const uint8_t* rows, int64_t stride, int64_t bytes, int64_t ahead, Words* columns) {
  constexpr int kRowsPerTurn = kLanes * 16 / kCacheLine;
  for (int64_t next = 0; next < bytes; next += 16) {
    const int64_t at = std::min(next, bytes - 16);
    const uint8_t* const coming = rows + ahead + next + next / 16 % (kCacheLine / 16) * kRowsPerTurn * stride;
    UNROLL for (int row = 0; row < kRowsPerTurn; ++row) __builtin_prefetch(coming + row * stride, 0, 2);
    Words words[8];
    UNROLL for (int i = 0; i < 8; ++i) words[i] = load_rows(rows + at + i * stride, stride);
    transpose<true>(words);
    UNROLL for (int i = 0; i < 8; ++i) {
      columns[at + 2 * i] = Signed::low_bytes(words[i]);
      columns[at + 2 * i + 1] = Signed::high_bytes(words[i]);
    }
  }
}

// From sums that lie `step` vectors apart, to clipped values in rows that lie `pitch` apart. It does 16 at a time.
void to_ring(const Words* sums, int64_t step, int64_t count, uint16_t* to, int64_t pitch) {
  const int64_t stride = pitch * sizeof *to;
  for (int64_t at = 0; at < count; at += 16, sums += 16 * step) {
    Words left[8], right[8];
    UNROLL for (int i = 0; i < 8; ++i) {
      left[i] = Signed::between_passes(sums[i * step]);
      right[i] = Signed::between_passes(sums[(8 + i) * step]);
    }
    transpose(left), transpose(right);
    UNROLL for (int i = 0; i < 8; ++i) store_rows((uint8_t*)(to + at) + i * stride, stride, left[i], right[i]);
  }
}

template <int Vectors>
INLINE void add_rows(const uint16_t* const* rows, const Weight* weights, int64_t taps, int64_t at, Words* sums) {
  _Pragma("GCC unroll 6") for (int64_t tap = 0; tap < taps; ++tap) {
    const Words weight = broadcast(weights[tap]);
    UNROLL for (int v = 0; v < Vectors; ++v) sums[v] += Signed::times(load(rows[tap] + at + v * kLanes), weight);
  }
}

template <int Vectors>
INLINE void store_levels(const Words* sums, uint8_t* to) {
  UNROLL for (int v = 0; v < Vectors; v += 2) {
    const Words bytes = Signed::bytes(sums[v], sums[std::min(v + 1, Vectors - 1)]);
    std::memcpy(to + v * kLanes, &bytes, v + 1 < Vectors ? kBlock : kLanes);
  }
}

template <int Vectors>
INLINE void finish_vectors(const uint16_t* const* rows, const Weight* weights, int64_t taps, int64_t at, uint8_t* to) {
  Words sums[Vectors] = {};
  add_rows<Vectors>(rows, weights, taps, at, sums);
  store_levels<Vectors>(sums, to);
}

// `count` levels, at least kLanes of them, from the values that begin at `offset` in the ring's rows.
template <int Taps>
void finish_row(const uint16_t* const* from, const Weight* from_weights, int64_t taps, int64_t offset, int64_t count,
                uint8_t* to) {
  // Locals, so that stores cannot alias them.
  const uint16_t* rows[Taps ? Taps : 1];
  Weight weights[Taps ? Taps : 1];
  if (Taps) {
    UNROLL for (int tap = 0; tap < Taps; ++tap) rows[tap] = from[tap], weights[tap] = from_weights[tap];
    from = rows, from_weights = weights, taps = Taps;
  }
  int64_t at = 0;
  for (; at + 4 * kLanes <= count; at += 4 * kLanes) finish_vectors<4>(from, from_weights, taps, offset + at, to + at);
  if (count - at == 3 * kLanes) return finish_vectors<3>(from, from_weights, taps, offset + at, to + at);
  for (; at < count; at += kLanes) {
    const int64_t start = std::min(at, count - kLanes);
    finish_vectors<1>(from, from_weights, taps, offset + start, to + start);
  }
}

// The same for a filter of several groups.
void finish_long_row(const uint16_t* const* rows, const Weight* weights, const double* shares, int64_t taps,
                     int64_t offset, int64_t count, uint8_t* to) {
  for (int64_t at = 0; at < count; at += kLanes) {
    const int64_t start = std::min(at, count - kLanes);
    Total<Signed> total;
    for (int64_t tap = 0; tap < taps; tap += Signed::kGroupTaps) {
      Words sum = {};
      add_rows<1>(rows + tap, weights + tap, std::min(Signed::kGroupTaps, taps - tap), offset + start, &sum);
      total.add(sum, shares[tap / Signed::kGroupTaps]);
    }
    const Words sum = total.rounded();
    store_levels<1>(&sum, to + start);
  }
}

// What all threads share. A tile is a range of output columns, and a piece of work is one row of a tile.
struct Plan : Problem {
  Filter<Signed> down, across;
  std::vector<int32_t> sources;  // the input rows that are needed; down.first counts these
  bool interleaved, in_place;    // whether the channels are transposed together, and from where they lie
  bool packed;                   // whether a row of the ring has whole pixels, or one segment for each channel
  int64_t pixel_step, run_pixels, tile_pixels, tiles, max_bytes = 16;

  Plan(const Problem& problem, Method method)
      : Problem(problem), down(vertical, method, Signed::kLastOne), across(horizontal, method, Signed::kOne) {
    if (planes == 3) {  // colours share the loads of their weights
      std::swap(planes, channels), std::swap(in.plane, in.channel), std::swap(out.plane, out.channel);
    }
    interleaved = is_compact(in.pixel);
    in_place = interleaved || in.pixel <= kMaxSpread;
    packed = has_packed_bytes(out.pixel);
    pixel_step = in_place ? in.pixel : 1;
    list_sources();

    const int64_t width = horizontal.outputs;
    const int64_t values = std::min(kTileValues, ceil_div(kRingValues, down.taps));
    tile_pixels = ceil_div(ceil_div(width, ceil_div(width * channels, values)), 32) * 32;  // whole vectors
    tiles = ceil_div(width, tile_pixels);
    const double columns_per_pixel = std::max<double>(channels, lines() * pixel_step * horizontal.step());
    run_pixels = std::min(tile_pixels, std::max<int64_t>(kRunColumns / columns_per_pixel / 16, 1) * 16);
    for (int64_t x = 0; x < width; x += 16) {
      max_bytes = std::max(max_bytes, extent(across.inputs_for(x, std::min(x + run_pixels, width))));
    }
  }

  int64_t pieces() const { return images * planes * tiles * vertical.outputs; }

  int64_t bytes_per_piece() const {
    const double inputs = horizontal.step() * sources.size() / vertical.outputs;
    return std::min(tile_pixels, horizontal.outputs) * channels * (1 + 4 * inputs);
  }

  // A thread that starts in the middle of a tile first fills the ring, which takes about as long as this many pieces.
  int64_t pieces_to_start() const { return (down.taps + kLanes / 2) * vertical.outputs / sources.size(); }

  // How many stretches of memory make up a row.
  int64_t lines() const { return interleaved ? 1 : channels; }

  int64_t extent(int64_t pixels) const {
    return (pixels - 1) * pixel_step + (interleaved ? (channels - 1) * in.channel : 0) + 1;
  }

 private:
  void list_sources() {
    int64_t next = 0;
    for (int32_t& first : down.first) {
      for (next = std::max<int64_t>(next, first); next < first + down.taps; ++next) sources.push_back(next);
      first = sources.size() - down.taps;
    }
  }
};

// One thread's buffers, and the tile that it is working on.
class Worker {
 public:
  explicit Worker(const Plan& plan)
      : p(plan),
        // An odd number of cache lines, so that the rows do not compete for a set.
        pitch((ceil_div(p.tile_pixels * p.channels, kValuesPerLine) | 1) * kValuesPerLine),
        ring_rows(ceil_div(p.down.taps - 1, kLanes) * kLanes + kLanes),
        memory(new Words[ring_rows * pitch / kLanes + p.lines() * p.max_bytes + p.run_pixels * p.channels]),
        ring((uint16_t*)memory.get()),
        columns(memory.get() + ring_rows * pitch / kLanes),
        sums(columns + p.lines() * p.max_bytes),
        slots(2 * ring_rows),
        levels(p.tile_pixels * p.channels) {
    for (int64_t slot = 0; slot < 2 * ring_rows; ++slot) slots[slot] = ring + slot % ring_rows * pitch;
  }

  // Where one call goes on from the last, the ring is kept.
  void resize(int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece, ++y, next_piece = piece) {
      if (piece != next_piece || y == p.vertical.outputs) start_at(piece);
      for (; done < p.down.first[y] + p.down.taps; done += kLanes, slot = (slot + kLanes) % ring_rows) {
        make_strip(done, ring + slot * pitch);
      }
      const int64_t first = slot - (done - p.down.first[y]);
      write_row(&slots[first < 0 ? first + ring_rows : first], target + y * p.out.row);
    }
  }

 private:
  static constexpr int64_t kValuesPerLine = kCacheLine / sizeof(uint16_t);

  const Plan& p;
  const int64_t pitch, ring_rows;
  const std::unique_ptr<Words[]> memory;
  uint16_t* const ring;
  Words *const columns, *const sums;
  std::vector<const uint16_t*> slots;  // the ring's rows twice over, so that any filter's are next to each other
  std::vector<uint8_t> levels, copies;

  const uint8_t* source;
  int64_t next_piece = -1, plane, left, right, target, y;
  int64_t done, slot;  // the ring has the sources before `done`, and the next goes into `slot`

  void start_at(int64_t piece) {
    const int64_t tile = piece / p.vertical.outputs, image = tile / p.tiles / p.planes;
    y = piece % p.vertical.outputs;
    plane = tile / p.tiles % p.planes;
    left = tile % p.tiles * p.tile_pixels, right = std::min(left + p.tile_pixels, p.horizontal.outputs);
    source = p.input + image * p.in.image + plane * p.in.plane;
    target = image * p.out.image + plane * p.out.plane + left * p.out.pixel;
    done = p.down.first[y], slot = 0;
  }

  void make_strip(int64_t first, uint16_t* to) {
    const Filter<Signed>& f = p.across;
    const int64_t channels = p.channels, channel_step = p.interleaved ? p.in.channel : p.max_bytes;
    for (int64_t x = left; x < right; x += p.run_pixels) {
      const int64_t pixels = std::min(p.run_pixels, right - x), bytes = p.extent(f.inputs_for(x, x + pixels));
      for (int64_t line = 0; line < p.lines(); ++line) {
        read_columns(first, f.first[x] * p.in.pixel + line * p.in.channel, bytes, columns + line * p.max_bytes);
      }
      const Run run = {columns, p.pixel_step, channel_step, channels, &f.first[x], &f.weights[x * f.taps], f.taps, pixels};
      sum_run<Signed>(run, &f.shares[x * f.groups], sums);
      std::fill_n(sums + pixels * channels, (-pixels & 15) * channels, Words{});
      if (p.packed) {
        to_ring(sums, 1, pixels * channels, to + (x - left) * channels, pitch);
        continue;
      }
      for (int64_t c = 0; c < channels; ++c) to_ring(sums + c, channels, pixels, to + c * p.tile_pixels + x - left, pitch);
    }
  }

  // The strip of sources from `first` on. It is copied unless its rows follow each other and can be read as they lie.
  void read_columns(int64_t first, int64_t offset, int64_t bytes, Words* to) {
    const int32_t* const rows = &p.sources[first];
    const int64_t height = std::min<int64_t>(kLanes, p.sources.size() - first);
    if (p.in_place && bytes >= 16 && height == kLanes && rows[kLanes - 1] - rows[0] == kLanes - 1) {
      return to_columns(source + rows[0] * p.in.row + offset, p.in.row, bytes, kLanes * p.in.row, to);
    }
    const int64_t step = p.in.pixel, stride = p.max_bytes;
    copies.resize(kLanes * stride);
    for (int64_t row = 0; row < height; ++row) {
      uint8_t* const copy = &copies[row * stride];
      const uint8_t* const from = source + rows[row] * p.in.row + offset;
      if (p.in_place) {
        std::memcpy(copy, from, bytes);
      } else {
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < bytes; ++i) copy[i] = from[i * step];
      }
    }
    to_columns(copies.data(), stride, std::max<int64_t>(bytes, 16), 0, to);
  }

  // A row shorter than a vector is summed as a whole one, whose surplus is dropped.
  void write_row(const uint16_t* const* rows, int64_t to) {
    const int64_t pixels = right - left;
    const int64_t segments = p.packed ? 1 : p.channels, count = p.packed ? pixels * p.channels : pixels;
    for (int64_t c = 0; c < segments; ++c, to += p.out.channel) {
      if (!p.normals) prefetch_output(p.bytes_at(to), count);
      const bool directly = !p.normals && count >= kLanes;
      sum_row(rows, c * p.tile_pixels, std::max<int64_t>(count, kLanes), directly ? p.bytes_at(to) : levels.data());
      if (!directly) p.write(levels.data(), count, plane + c, to, 1);
    }
  }

  // Rows come in bursts, too short for the hardware to foresee.
  INLINE void prefetch_output(uint8_t* row, int64_t count) const {
    for (int64_t at = 0; at < count; at += kCacheLine) __builtin_prefetch(row + 2 * p.out.row + at, 1);
  }

  void sum_row(const uint16_t* const* rows, int64_t offset, int64_t count, uint8_t* to) const {
    const Filter<Signed>& f = p.down;
    const Weight* const weights = &f.weights[y * f.taps];
    if (f.groups > 1) return finish_long_row(rows, weights, &f.shares[y * f.groups], f.taps, offset, count, to);
    const auto kernel = f.taps == 4 ? finish_row<4> : f.taps == 5 ? finish_row<5> : f.taps == 6 ? finish_row<6> : finish_row<0>;
    kernel(rows, weights, f.taps, offset, count, to);
  }
};

}  // namespace columns_first
}  // namespace
