// Resize of uint8 images, in any layout: the ops, their checks, and the sharing of work among threads.
//
// Weights have 16 bits, and values keep their fractions between the passes. Nothing is rounded to a level until the end.

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "resize_columns_first.h"
#include "resize_rows_first.h"
#include "resize_shares.h"

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// A thread is worth waking for this many bytes read and written.
constexpr int64_t kBytesPerThread = 1 << 16;
// With this many images of a list for each thread, a thread takes whole images.
constexpr int64_t kImagesPerThread = 4;
// The Python module's MAX_SIDE.
constexpr int64_t kMaxSide = 1 << 24;

template <class Plan, class Worker>
void share_among_threads(const Problem& problem, Method method) {
  const Plan plan(problem, method);
  const int64_t pieces = plan.pieces(), grain = ceil_div(kBytesPerThread, plan.bytes_per_piece());
  const int64_t threads = std::min<int64_t>(torch::stable::get_num_threads(), ceil_div(pieces, grain));
  Shares shares(pieces, threads, ceil_div(grain, 2), plan.pieces_to_start());
  torch::stable::parallel_for(0, threads, 1, [&](int64_t first, int64_t end) {
    Worker worker(plan);
    if (end - first == threads) return worker.resize(0, pieces);
    for (int64_t thread = first; thread < end; ++thread) {
      for (Range range; (range = shares.next(thread)).size();) worker.resize(range.begin, range.end);
    }
  });
}

// Overshoot is clipped between the passes, so their order shows. This is the order that Pillow 13 takes.
bool changes_height_first(const Problem& p) {
  const int64_t rows_lost = p.vertical.inputs - p.vertical.resized;
  return rows_lost > 0 && rows_lost > 2 * (p.horizontal.inputs - p.horizontal.resized);
}

void run(Problem problem, Method method) {
  if (!method.overshoots()) {
    if (rows_first::is_cheaper_transposed(problem)) problem.transpose();
    share_among_threads<rows_first::Plan<Unsigned>, rows_first::Worker<Unsigned>>(problem, method);
  } else if (changes_height_first(problem)) {
    share_among_threads<rows_first::Plan<Signed>, rows_first::Worker<Signed>>(problem, method);
  } else {
    share_among_threads<columns_first::Plan, columns_first::Worker>(problem, method);
  }
}

// Checked before any work, because a message raised inside the parallel region gets lost.
void check_side(int64_t side) {
  STD_TORCH_CHECK(1 <= side && side <= kMaxSide, "heights and widths must be from 1 to 2**24");
}

// A tensor as (N, C, H, W).
struct Input {
  const uint8_t* data;
  int64_t rank, size[4] = {1}, stride[4] = {};

  explicit Input(const Tensor& image) {
    const auto sizes = image.sizes(), strides = image.strides();
    rank = sizes.size();
    STD_TORCH_CHECK(rank == 3 || rank == 4, "the image must have 3 or 4 dimensions");
    STD_TORCH_CHECK(image.scalar_type() == ScalarType::Byte, "the image must be uint8");
    for (int64_t d = 0; d < rank; ++d) {
      size[4 - rank + d] = sizes[d];
      stride[4 - rank + d] = sizes[d] > 1 ? strides[d] : 0;  // that of a dimension of size 1 can be anything
    }
    check_side(size[2]), check_side(size[3]);
    data = static_cast<const uint8_t*>(image.const_data_ptr());
  }

  bool is_interleaved() const { return 0 < stride[1] && stride[1] < stride[3] && (!stride[2] || stride[1] < stride[2]); }
};

// Absent for bytes. For floats it has each channel's mean and then each one's deviation, on the scale 0 to 1.
using Scaling = std::optional<std::vector<double>>;

// A batch of bytes or of floats. Either layout is right for any input, and the matching one is fast.
struct Output {
  int64_t channels, height, width, stride[4];
  bool interleaved;
  std::vector<Normal> normals;
  Tensor tensor;

  Output(int64_t rank, int64_t images, int64_t channels, int64_t height, int64_t width, bool interleaved,
         const Scaling& scaling)
      : channels(channels), height(height), width(width), interleaved(interleaved), normals(normals_for(scaling)),
        tensor(allocate(rank, images, scaling.has_value())) {}

  // The input is resized, and its centre fills this batch from its image `index` on.
  Problem problem(const Input& input, int64_t resized_height, int64_t resized_width, int64_t index) const {
    check_side(resized_height), check_side(resized_width);
    STD_TORCH_CHECK(height <= resized_height && width <= resized_width, "the crop must lie inside the resized image");
    STD_TORCH_CHECK(input.size[1] == channels, "the images must have equally many channels");
    const bool together = interleaved || input.is_interleaved();
    const auto by_name = [&](const int64_t* s) { return Strides{s[0], s[1], s[2], s[3], together ? s[1] : 0}; };
    const int64_t skipped_bytes = index * stride[0] * (normals.empty() ? 1 : sizeof(float));
    return {input.data,
            static_cast<uint8_t*>(tensor.mutable_data_ptr()) + skipped_bytes,
            normals.empty() ? nullptr : normals.data(),
            by_name(input.stride),
            by_name(stride),
            input.size[0],
            together ? 1 : channels,
            together ? channels : 1,
            {input.size[2], resized_height, height},
            {input.size[3], resized_width, width}};
  }

 private:
  std::vector<Normal> normals_for(const Scaling& scaling) const {
    if (!scaling) return {};
    STD_TORCH_CHECK(int64_t(scaling->size()) == 2 * channels && !interleaved,
                    "floats must be planar, with a mean and a deviation for each channel");
    std::vector<Normal> made(channels);
    for (int64_t c = 0; c < channels; ++c) {
      made[c] = {float(255 * (*scaling)[c]), float(1 / (255 * (*scaling)[channels + c]))};
    }
    return made;
  }

  Tensor allocate(int64_t rank, int64_t images, bool floats) {
    check_side(height), check_side(width);
    const int64_t depth = std::max<int64_t>(channels, 1), plane = height * width;
    STD_TORCH_CHECK(depth <= INT64_MAX / plane, "the output must have fewer than 2**63 elements");
    const int64_t shape[4] = {images, channels, height, width};
    const int64_t planar[4] = {depth * plane, plane, width, 1}, packed[4] = {depth * plane, 1, width * depth, depth};
    std::copy_n(interleaved ? packed : planar, 4, stride);
    const int32_t dtype = floats ? aoti_torch_dtype_float32() : aoti_torch_dtype_uint8();
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(rank, shape + 4 - rank, stride + 4 - rank, dtype,
                                                    aoti_torch_device_type_cpu(), 0, &handle));
    return Tensor(handle);
  }
};

Method method_for(int64_t filter, bool antialias) {
  STD_TORCH_CHECK(0 <= filter && filter <= int64_t(Shape::kLanczos), "the filter must be from 0 to 3");
  return {Shape(filter), antialias};
}

// A crop's side of 0 keeps all of that axis.
Tensor resize(Tensor image, int64_t height, int64_t width, bool antialias, bool interleaved, int64_t filter,
              int64_t crop_height, int64_t crop_width, Scaling scaling) {
  const Method method = method_for(filter, antialias);
  const Input input(image);
  const Output out(input.rank, input.size[0], input.size[1], crop_height ? crop_height : height,
                   crop_width ? crop_width : width, interleaved, scaling);
  if (out.tensor.numel()) run(out.problem(input, height, width, 0), method);
  return out.tensor;
}

void run_all(const std::vector<Problem>& problems, Method method) {
  const int64_t count = problems.size();
  if (count < kImagesPerThread || count < kImagesPerThread * torch::stable::get_num_threads()) {
    for (const Problem& problem : problems) run(problem, method);
    return;
  }
  // The images differ in size, so each thread takes the next that is left. torch runs nested loops on one thread.
  std::atomic<int64_t> next = 0;
  torch::stable::parallel_for(0, count, 1, [&](int64_t, int64_t) {
    for (int64_t index = next++; index < count; index = next++) run(problems[index], method);
  });
}

// `sides` has each image's height and width once resized. It is an op apart, since lists take microseconds to pass.
Tensor resize_list(std::vector<Tensor> images, std::vector<int64_t> sides, bool antialias, bool interleaved,
                   int64_t filter, int64_t crop_height, int64_t crop_width, Scaling scaling) {
  STD_TORCH_CHECK(!images.empty() && sides.size() == 2 * images.size(), "each image must have a size");
  const Method method = method_for(filter, antialias);
  const std::vector<Input> inputs(images.begin(), images.end());
  int64_t count = 0;
  for (const Input& input : inputs) count += input.size[0];
  const Output out(4, count, inputs[0].size[1], crop_height, crop_width, interleaved, scaling);
  if (out.tensor.numel() == 0) return out.tensor;
  std::vector<Problem> problems;
  for (int64_t i = 0, index = 0; i < int64_t(inputs.size()); index += inputs[i++].size[0]) {
    if (inputs[i].size[0]) problems.push_back(out.problem(inputs[i], sides[2 * i], sides[2 * i + 1], index));
  }
  run_all(problems, method);
  return out.tensor;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(KERNELSCOPE_NAMESPACE, m) {
  m.def("resize(Tensor image, SymInt height, SymInt width, bool antialias, bool interleaved, int filter=1, "
        "SymInt crop_height=0, SymInt crop_width=0, float[]? scaling=None) -> Tensor");
  m.def("resize_list(Tensor[] images, SymInt[] sides, bool antialias, bool interleaved, int filter, "
        "SymInt crop_height, SymInt crop_width, float[]? scaling) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(KERNELSCOPE_NAMESPACE, CPU, m) {
  m.impl("resize", TORCH_BOX(&resize));
  m.impl("resize_list", TORCH_BOX(&resize_list));
}
