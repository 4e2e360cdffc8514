// out = beta * input + alpha * (batch1 @ batch2), for batches of small matrices.

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "matmul_packed.h"
#include "matmul_rows.h"

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Missing and size-1 dimensions get stride 0, which is all that broadcasting is.
template <typename T>
Matrices<T> broadcast(const Tensor& tensor) {
  int64_t strides[3] = {};
  const auto sizes = tensor.sizes(), own = tensor.strides();
  for (size_t d = 0; d < sizes.size(); ++d) strides[3 - sizes.size() + d] = sizes[d] == 1 ? 0 : own[d];
  return {static_cast<const T*>(tensor.const_data_ptr()), strides[0], strides[1], strides[2]};
}

template <typename T>
void run(const Tensor& input, const Tensor& a, const Tensor& b, const Tensor& out, T beta, T alpha, int64_t grain) {
  const auto shape = out.sizes();
  Problem<T> p = {broadcast<T>(input), broadcast<T>(a), broadcast<T>(b), static_cast<T*>(out.mutable_data_ptr()),
                  shape[0], shape[1], a.size(2), shape[2], beta, alpha};
  // With beta = 0 the input is ignored, NaN included: a row of zeros stands in for it.
  std::vector<T> zeros(beta == 0 ? p.n : 0);
  if (beta == 0) p.input = {zeros.data(), 0, 0, 1};
  if (p.k == 0) p.alpha = 0;  // an empty sum times an infinite alpha is still nothing
  torch::stable::parallel_for(0, p.count, grain, [&](int64_t begin, int64_t end) {
    begin += multiply_packed(p, begin, end);
    if (begin < end) multiply_by_rows(p, begin, end);
  });
}

Tensor baddbmm(const Tensor& input, const Tensor& a, const Tensor& b, double beta, double alpha, int64_t grain) {
  // Checked here, because a message raised inside the parallel region gets lost.
  const auto a_shape = a.sizes(), b_shape = b.sizes(), input_shape = input.sizes();
  STD_TORCH_CHECK(a_shape.size() == 3 && b_shape.size() == 3, "batch1 and batch2 must have 3 dimensions");
  STD_TORCH_CHECK(a_shape[0] == b_shape[0] && a_shape[2] == b_shape[1], "batch2 must be (B, K, N) for (B, M, K)");
  const int64_t shape[3] = {a_shape[0], a_shape[1], b_shape[2]};
  bool broadcasts = input_shape.size() <= 3;
  for (size_t d = 0; broadcasts && d < input_shape.size(); ++d) {
    broadcasts = input_shape[d] == 1 || input_shape[d] == shape[3 - input_shape.size() + d];
  }
  STD_TORCH_CHECK(broadcasts, "input must broadcast to (B, M, N)");
  const ScalarType type = a.scalar_type();
  STD_TORCH_CHECK(type == b.scalar_type() && type == input.scalar_type(), "the operands must have one dtype");
  STD_TORCH_CHECK(type == ScalarType::Float || type == ScalarType::Double, "the dtype must be float32 or float64");
  STD_TORCH_CHECK(grain >= 1, "grain must be at least 1");

  // The shim's own allocation skips the dispatcher, which would cost as much as a tiny batch does.
  const int64_t columns = std::max<int64_t>(shape[2], 1);
  const int64_t strides[3] = {std::max<int64_t>(shape[1], 1) * columns, columns, 1};
  const int32_t dtype = type == ScalarType::Float ? aoti_torch_dtype_float32() : aoti_torch_dtype_float64();
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(3, shape, strides, dtype, aoti_torch_device_type_cpu(), 0, &handle));
  Tensor out(handle);
  if (out.numel() == 0) return out;
  if (type == ScalarType::Float) {
    run<float>(input, a, b, out, beta, alpha, grain);
  } else {
    run<double>(input, a, b, out, beta, alpha, grain);
  }
  return out;
}

}  // namespace

// One kernel under two names. Python gives the first a gradient, at a cost on every call that the second avoids.
#define SCHEMA "(Tensor input, Tensor batch1, Tensor batch2, float beta, float alpha, int grain) -> Tensor"

STABLE_TORCH_LIBRARY_FRAGMENT(KERNELSCOPE_NAMESPACE, m) {
  m.def("baddbmm" SCHEMA);
  m.def("baddbmm_no_grad" SCHEMA);
}

STABLE_TORCH_LIBRARY_IMPL(KERNELSCOPE_NAMESPACE, CPU, m) {
  m.impl("baddbmm", TORCH_BOX(&baddbmm));
  m.impl("baddbmm_no_grad", TORCH_BOX(&baddbmm));
}
