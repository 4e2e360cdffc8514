// What batched_matmul.cpp offers, as ops and to eager.cpp.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <tuple>
#include <vector>

#define EXPORT __attribute__((visibility("default")))

namespace KERNELSCOPE_NAMESPACE::products {

using torch::stable::Tensor;

EXPORT Tensor baddbmm(const Tensor& input, const Tensor& batch1, const Tensor& batch2, double beta, double alpha,
                      int64_t grain);

EXPORT Tensor matmul(const Tensor& a, const Tensor& b, int64_t grain);

// The gradient of alpha * (a @ b) by a, if `of_a`, or else by b. `shape` is that operand's, and `other` is the other.
EXPORT Tensor matmul_gradient(const Tensor& grad, const Tensor& other, std::vector<int64_t> shape, bool of_a,
                              double alpha, int64_t grain);

// Both gradients, for which the threads are woken once.
EXPORT std::tuple<Tensor, Tensor> matmul_gradients(const Tensor& grad, const Tensor& a, const Tensor& b, double alpha,
                                                   int64_t grain);

}  // namespace KERNELSCOPE_NAMESPACE::products
