// LIBXSMM as a peer: one of its generated kernels, called for each product of a batch, on torch's threads.

#include <libxsmm.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdlib>
#include <cstring>
#include <optional>

namespace {

using torch::stable::Tensor;

bool holds(const Tensor& tensor, int64_t count, int64_t rows, int64_t columns) {
  return tensor.scalar_type() == torch::headeronly::ScalarType::Float && tensor.is_contiguous() &&
         tensor.size(0) == count && tensor.size(1) == rows && tensor.size(2) == columns;
}

// LIBXSMM sets OMP_PROC_BIND as it starts, which would hold every process that is started later to one core.
[[maybe_unused]] const bool started = [] {
  const bool was_set = std::getenv("OMP_PROC_BIND");
  libxsmm_init();
  return was_set || unsetenv("OMP_PROC_BIND") == 0;
}();

// a @ b, plus the input if there is one, in a new tensor.
Tensor product(std::optional<Tensor> input, const Tensor& a, const Tensor& b, bool prefetch, int64_t grain) {
  const int64_t count = a.size(0), m = a.size(1), k = a.size(2), n = b.size(2);
  STD_TORCH_CHECK(holds(a, count, m, k) && holds(b, count, k, n) && (!input || holds(*input, count, m, n)),
                  "the operands must be contiguous float32 batches of matching shapes");

  // LIBXSMM stores matrices by columns, so it is asked for the transpose: b's times a's.
  const float alpha = 1, beta = input ? 1 : 0;
  const int flags = LIBXSMM_GEMM_FLAG_NONE;
  const int strategy = prefetch ? LIBXSMM_GEMM_PREFETCH_AL2BL2_VIA_C : LIBXSMM_GEMM_PREFETCH_NONE;
  const auto kernel = libxsmm_smmdispatch(n, m, k, nullptr, nullptr, nullptr, &alpha, &beta, &flags, &strategy);
  STD_TORCH_CHECK(kernel, "LIBXSMM generates no kernel for this shape on this processor");

  const int64_t shape[3] = {count, m, n}, strides[3] = {m * n, n, 1};
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(3, shape, strides, aoti_torch_dtype_float32(),
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  Tensor result(handle);
  const float* const added = input ? static_cast<const float*>(input->const_data_ptr()) : nullptr;
  const float* const first = static_cast<const float*>(a.const_data_ptr());
  const float* const second = static_cast<const float*>(b.const_data_ptr());
  float* const sums = static_cast<float*>(result.mutable_data_ptr());
  torch::stable::parallel_for(0, count, grain, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float *const left = first + i * m * k, *const right = second + i * k * n;
      float* const out = sums + i * m * n;
      // It can only add to its output. Copying one matrix at a time keeps that in the L1 cache.
      if (added) std::memcpy(out, added + i * m * n, m * n * sizeof(float));
      kernel(right, left, out, right + k * n, left + m * k, out + m * n);
    }
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(KERNELSCOPE_NAMESPACE, m) {
  m.def("libxsmm_product(Tensor? input, Tensor a, Tensor b, bool prefetch, int grain) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(KERNELSCOPE_NAMESPACE, CPU, m) { m.impl("libxsmm_product", TORCH_BOX(&product)); }
