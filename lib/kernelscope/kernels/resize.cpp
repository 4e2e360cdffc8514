// Bilinear resize of uint8 images, in any layout.
//
// A weighted sum of rows needs no shuffles and cares nothing for channels, so both passes are made into one. A tile
// is as many output rows as a vector has lanes. Its rows are summed from the input's, and transposed so that each
// column is one vector. The columns are summed in turn, and transposed back into the output.
//
// Weights are 16-bit fractions and sums have 8 bits after the point. Nothing is rounded to a level until the end.

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "resize_passes.h"

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// A tile reads and writes at most about this many bytes of a row, which keeps its buffers in the cache.
constexpr int64_t kTileBytes = 8192;
// A row is summed where it lies, gaps and all, if it is at most this many times its dense size. If not, it is copied.
constexpr int64_t kMaxSpread = 8;
// A byte that is moved alone costs about as much as this many that go through the passes.
constexpr int64_t kScalarCost = 4;
// A thread is worth waking for this many bytes read and written.
constexpr int64_t kBytesPerThread = 1 << 16;
// Without antialiasing an output needs two pixels of a row. They are copied out if it steps over this many bytes.
constexpr int64_t kMinSkipped = 6;
// The Python module's MAX_SIDE.
constexpr int64_t kMaxSide = 1 << 24;

// A plane is what is resized in one piece: an interleaved image, or one channel of a planar one.
struct Strides {
  int64_t image, plane, row, pixel, channel;
};

struct Problem {
  const uint8_t* input;
  uint8_t* output;
  Strides in, out;
  int64_t images, planes, channels, height, width, out_height, out_width;

  // Whether a row with this step between its pixels is summed where it lies.
  bool is_compact(int64_t step) const { return std::max(step, (channels - 1) * in.channel) <= kMaxSpread * channels; }

  bool is_cheaper_transposed() const {
    // Rows are summed first, which is ruinous for a wide image that becomes a tall one.
    const int64_t inputs = height * width, outputs = out_height * out_width;
    const int64_t as_given = ceil_div(out_height, kLanes) * kLanes * width;
    const int64_t transposed = ceil_div(out_width, kLanes) * kLanes * height;
    if (as_given > kScalarCost * (transposed + inputs + outputs)) return true;
    if (transposed > kScalarCost * (as_given + inputs + outputs)) return false;
    // An image stored by columns is either read or written byte by byte, unless it has one channel.
    return !is_compact(in.pixel) && is_compact(in.row) && (channels == 1 || outputs < inputs);
  }

  void transpose() {
    std::swap(in.row, in.pixel), std::swap(out.row, out.pixel);
    std::swap(height, width), std::swap(out_height, out_width);
  }
};

// What all threads share.
struct Plan : Problem {
  Filter down, across;
  bool in_place;  // whether rows are summed where they lie
  std::vector<int32_t> picks;  // where each output's two pixels lie in a row, if only those are copied
  int64_t pixel_step, channel_step;
  int64_t tile_pixels, strips, tiles, max_bytes = kBlock;

  Plan(const Problem& problem, bool antialias)
      : Problem(problem), down(height, out_height, antialias), across(width, out_width, antialias) {
    in_place = is_compact(in.pixel);
    pixel_step = in_place ? in.pixel : channels;
    channel_step = in_place ? in.channel : 1;
    double step = double(width) / out_width;
    if (in_place && across.taps == 2 && step >= 4 && (step - 2) * pixel_step >= kMinSkipped &&
        extent(2) <= std::min<int64_t>(8, 2 * pixel_step)) {
      for (int64_t x = 0; x < out_width; ++x) picks.push_back(std::exchange(across.first[x], 2 * x) * pixel_step);
      step = 2;
    }
    const double bytes_per_pixel = std::max<double>(channels, pixel_step * step);
    tiles = std::min<int64_t>(out_width, std::ceil(out_width * bytes_per_pixel / kTileBytes));
    tile_pixels = ceil_div(out_width, tiles);
    if (tile_pixels > 8) tile_pixels = ceil_div(tile_pixels, 16) * 16;  // to_rows takes 16 at a time
    tiles = ceil_div(out_width, tile_pixels);
    strips = ceil_div(out_height, kLanes);
    for (int64_t x = 0; x < out_width; x += tile_pixels) max_bytes = std::max(max_bytes, extent(inputs_for(x)));
  }

  // The input pixels in a row of the tile that starts at output pixel x.
  int64_t inputs_for(int64_t x) const {
    return across.first[std::min(x + tile_pixels, out_width) - 1] + across.taps - across.first[x];
  }

  int64_t extent(int64_t pixels) const { return (pixels - 1) * pixel_step + (channels - 1) * channel_step + 1; }
};

// One thread's buffers, and the tile that it is working on.
class Worker {
 public:
  explicit Worker(const Plan& plan)
      : p(plan),
        // An odd number of cache lines, so that the rows do not compete for a set.
        pitch((ceil_div(2 * ceil_div(p.max_bytes, kBlock) * kBlock, kCacheLine) | 1) * kCacheLine / kBlock),
        memory(new Words[kLanes * pitch + p.max_bytes + std::min(kRunPixels, p.tile_pixels) * p.channels + 16]),
        rows(memory.get()),
        columns(rows + kLanes * pitch),
        sums(columns + p.max_bytes) {}

  void resize_tile(int64_t index) {
    const int64_t x = index % p.tiles * p.tile_pixels, y = index / p.tiles % p.strips * kLanes;
    const int64_t plane = index / p.tiles / p.strips % p.planes, image = index / p.tiles / p.strips / p.planes;
    const int64_t height = std::min<int64_t>(kLanes, p.out_height - y);
    source = p.input + image * p.in.image + plane * p.in.plane;
    picks = p.picks.empty() ? nullptr : &p.picks[x];
    if (!picks) source += p.across.first[x] * p.in.pixel;
    source_pixels = p.inputs_for(x);
    bytes = std::max<int64_t>(p.extent(source_pixels), kBlock);
    copying = picks || !p.in_place || p.extent(source_pixels) < kBlock;
    if (copying) {
      copied_rows.assign(p.down.group_taps(0), -1);
      copies.resize(copied_rows.size() * p.max_bytes);
    }

    for (int64_t row = 0; row < height; ++row) make_row(y + row, rows + row * pitch);
    std::fill(rows + height * pitch, rows + kLanes * pitch, Words{});
    to_columns(rows, pitch, bytes, columns);

    const bool by_rows = p.out.pixel == p.channels;
    uint8_t* const target = p.output + image * p.out.image + plane * p.out.plane + y * p.out.row;
    for (int64_t at = x, end = std::min(x + p.tile_pixels, p.out_width); at < end; at += kRunPixels) {
      const int64_t pixels = std::min(kRunPixels, end - at);
      uint8_t* const to = target + at * p.out.pixel;
      if (by_rows) prefetch_output(to, height, pixels * p.channels);
      make_pixels(at, pixels, columns + (p.across.first[at] - p.across.first[x]) * p.pixel_step);
      by_rows ? write_rows(to, height, pixels * p.channels) : write_columns(to, height, pixels);
    }
  }

 private:
  // Pixels are summed and written this many at a time, so that the sums stay in the L1 cache.
  static constexpr int64_t kRunPixels = 64;

  const Plan& p;
  const int64_t pitch;
  const std::unique_ptr<Words[]> memory;
  Words *const rows, *const columns, *const sums;
  std::vector<Total> totals;
  std::vector<uint8_t> copies;
  std::vector<int64_t> copied_rows;

  const uint8_t* source;
  const int32_t* picks;
  int64_t source_pixels, bytes;
  bool copying;

  // `bytes` readable bytes of an input row. A copy lasts for as long as a group of taps needs it.
  const uint8_t* input_row(int64_t y, int64_t ahead) {
    const uint8_t* const from = source + y * p.in.row;
    if (!copying) return from;
    const int64_t slot = y % copied_rows.size();
    uint8_t* const copy = &copies[slot * p.max_bytes];
    if (copied_rows[slot] == y) return copy;
    copied_rows[slot] = y;
    if (picks) {
      const int64_t span = p.extent(2);
      for (int64_t at = picks[0], end = picks[source_pixels / 2 - 1]; at < end; at += kCacheLine) {
        __builtin_prefetch(from + ahead + at);
      }
      const auto kernel = span <= 2 ? copy_pairs<2> : span <= 4 ? copy_pairs<4> : copy_pairs<8>;
      kernel(from, picks, source_pixels / 2, span, 2 * p.pixel_step, copy);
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
    const uint8_t* inputs[kGroupTaps];
    Weight weights[kGroupTaps];
    const int64_t ahead = y + 1 == p.out_height ? 0 : (p.down.first[y + 1] - p.down.first[y]) * p.in.row;
    int taps = 0;
    for (int64_t tap = group * kGroupTaps, end = tap + p.down.group_taps(group); tap < end; ++tap) {
      weights[taps] = p.down.weights[y * p.down.taps + tap];
      if (weights[taps]) inputs[taps++] = input_row(p.down.first[y] + tap, ahead);
    }
    const auto kernel = taps == 2 ? sum_rows<2> : taps == 3 ? sum_rows<3> : taps == 4 ? sum_rows<4> : sum_rows<0>;
    kernel(inputs, weights, taps, bytes, copying ? 0 : ahead, to);
  }

  void make_row(int64_t y, Words* to) {
    if (p.down.groups == 1) return sum_group(y, 0, to);
    totals.assign(2 * ceil_div(bytes, kBlock), Total{});
    for (int64_t group = 0; group < p.down.groups; ++group) {
      sum_group(y, group, to);
      for (size_t i = 0; i < totals.size(); ++i) totals[i].add(to[i], p.down.shares[y * p.down.groups + group]);
    }
    for (size_t i = 0; i < totals.size(); ++i) to[i] = totals[i].rounded();
  }

  void make_pixels(int64_t x, int64_t pixels, const Words* from) {
    const Filter& f = p.across;
    // Half a level, and the half unit that each truncated product loses on average.
    const Weight rounding = (128 + (p.down.group_taps(0) + f.group_taps(0)) / 2) * 0x10001u;
    Run run = {from, p.pixel_step, p.channel_step, p.channels, &f.first[x], &f.weights[x * f.taps], f.taps, pixels,
               rounding};
    if (f.groups == 1) return column_kernel(f.taps, p.channels)(run, sums);
    run.pixels = 1;
    for (int64_t i = x; i < x + pixels; ++i) {
      Words* const to = sums + (i - x) * p.channels;
      totals.assign(p.channels, Total{});
      for (int64_t group = 0; group < f.groups; ++group) {
        run.columns = from + (f.first[i] - f.first[x] + group * kGroupTaps) * p.pixel_step;
        run.weights = &f.weights[i * f.taps + group * kGroupTaps];
        run.taps = f.group_taps(group);
        column_kernel(run.taps, p.channels)(run, to);
        for (int64_t c = 0; c < p.channels; ++c) totals[c].add(to[c], f.shares[i * f.groups + group]);
      }
      for (int64_t c = 0; c < p.channels; ++c) to[c] = totals[c].rounded();
    }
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
        to_rows(from + start, to + start, stride);
      }
      return;
    }
    std::fill_n(sums + count, -count & 15, Words{});
    for (int64_t at = 0; at < count; at += 16) {
      uint8_t block[kLanes][16];
      to_rows(from + at, block[0], 16);
      if (at + 16 <= count) {
        for (int64_t row = 0; row < height; ++row) std::memcpy(to + row * stride + at, block[row], 16);
        continue;
      }
      for (int64_t i = at; i < std::min(at + 16, count); ++i) {
        for (int64_t row = 0; row < height; ++row) to[row * stride + i] = block[row][i - at];
      }
    }
  }

  // For a transposed problem, whose columns are the output's rows.
  void write_columns(uint8_t* to, int64_t height, int64_t pixels) {
    const int64_t channels = p.channels, stride = p.out.pixel;
    const Words* from = sums;
    for (int64_t pixel = 0; pixel < pixels; ++pixel, to += stride) {
      for (int64_t c = 0; c < channels; ++c) {
        const Bytes levels = __builtin_convertvector(*from++ >> 8, Bytes);
        if (height < kLanes) {
          for (int64_t row = 0; row < height; ++row) to[row * channels + c] = levels[row];
        } else if (channels > 1) {
          UNROLL for (int row = 0; row < kLanes; ++row) to[row * channels + c] = levels[row];
        } else {
          std::memcpy(to, &levels, sizeof levels);
        }
      }
    }
  }
};

void run(Problem problem, bool antialias) {
  if (problem.is_cheaper_transposed()) problem.transpose();
  const Plan p(problem, antialias);
  const int64_t row_bytes = p.down.taps * p.max_bytes + p.tile_pixels * p.channels;
  const int64_t tile_bytes = std::min<int64_t>(kLanes, p.out_height) * row_bytes;
  const int64_t count = p.images * p.planes * p.strips * p.tiles;
  torch::stable::parallel_for(0, count, ceil_div(kBytesPerThread, tile_bytes), [&](int64_t begin, int64_t end) {
    Worker worker(p);
    for (int64_t index = begin; index < end; ++index) worker.resize_tile(index);
  });
}

// `interleaved` chooses the output's layout. Either choice is right for any input, and the matching one is fast.
Tensor resize_bilinear(const Tensor& image, int64_t height, int64_t width, bool antialias, bool interleaved) {
  // Checked here, because a message raised inside the parallel region gets lost.
  const auto sizes = image.sizes(), strides = image.strides();
  const int64_t rank = sizes.size();
  STD_TORCH_CHECK(rank == 3 || rank == 4, "the image must have 3 or 4 dimensions");
  STD_TORCH_CHECK(image.scalar_type() == ScalarType::Byte, "the image must be uint8");
  // The stride of a dimension of size 1 means nothing, and can be anything.
  int64_t size[4] = {1}, stride[4] = {};
  for (int64_t d = 0; d < rank; ++d) {
    size[4 - rank + d] = sizes[d];
    stride[4 - rank + d] = sizes[d] > 1 ? strides[d] : 0;
  }
  for (const int64_t side : {size[2], size[3], height, width}) {
    STD_TORCH_CHECK(1 <= side && side <= kMaxSide, "heights and widths must be from 1 to 2**24");
  }
  const int64_t channels = std::max<int64_t>(size[1], 1);
  STD_TORCH_CHECK(channels <= INT64_MAX / (height * width), "the output must have fewer than 2**63 elements");

  const int64_t shape[4] = {size[0], size[1], height, width}, plane = height * width;
  const int64_t planar[4] = {channels * plane, plane, width, 1};
  const int64_t packed[4] = {channels * plane, 1, width * channels, channels};
  const int64_t* const out_stride = interleaved ? packed : planar;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(rank, shape + 4 - rank, out_stride + 4 - rank,
                                                  aoti_torch_dtype_uint8(), aoti_torch_device_type_cpu(), 0, &handle));
  Tensor out(handle);
  if (out.numel() == 0) return out;

  const auto by_name = [&](const int64_t* s) { return Strides{s[0], s[1], s[2], s[3], interleaved ? s[1] : 0}; };
  run({static_cast<const uint8_t*>(image.const_data_ptr()), static_cast<uint8_t*>(out.mutable_data_ptr()),
       by_name(stride), by_name(out_stride), size[0], interleaved ? 1 : channels, interleaved ? channels : 1, size[2],
       size[3], height, width},
      antialias);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(KERNELSCOPE_NAMESPACE, m) {
  m.def("resize_bilinear(Tensor image, int height, int width, bool antialias, bool interleaved) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(KERNELSCOPE_NAMESPACE, CPU, m) { m.impl("resize_bilinear", TORCH_BOX(&resize_bilinear)); }
