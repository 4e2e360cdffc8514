// The ops for batches of small matrices: baddbmm, matmul, and the gradients of either. Each checks its operands here,
// because a message raised inside a parallel region gets lost.

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "matmul_batches.h"
#include "matmul_ops.h"

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = torch::headeronly::HeaderOnlyArrayRef<int64_t>;

// With a grain of 0, each thread gets at least this much work, counted as vectors of eight multiply-adds.
constexpr int64_t kThreadWork = 16384;

// Dimensions are counted from the end, as broadcasting does: 1 is the columns, 2 the rows, and the rest are the batch.
int64_t size_at(Shape shape, size_t back) { return back <= shape.size() ? shape[shape.size() - back] : 1; }

struct Operand {
  const void* data = nullptr;
  Shape sizes, strides;
  bool transposed = false;

  Operand() = default;
  explicit Operand(const Tensor& tensor, bool transposed = false)
      : data(tensor.const_data_ptr()), sizes(tensor.sizes()), strides(tensor.strides()), transposed(transposed) {}

  size_t stored(size_t back) const { return transposed && back <= 2 ? 3 - back : back; }
  int64_t size(size_t back) const { return size_at(sizes, stored(back)); }

  // Missing and size-1 dimensions get stride 0, which is all that broadcasting is.
  int64_t stride(size_t back) const { return size(back) == 1 ? 0 : strides[sizes.size() - stored(back)]; }

  template <typename T>
  Matrices<T> matrices() const {
    return {static_cast<const T*>(data), stride(3), stride(2), stride(1)};
  }
};

// beta * input + alpha * (a @ b), summed over the dimensions of the batch that `shape` lacks or gives as 1.
struct Product {
  Operand input, a, b;
  Shape shape;
  double beta, alpha;
  int64_t grain;

  size_t rank() const { return std::max(a.sizes.size(), b.sizes.size()); }
  int64_t size(size_t back) const { return a.size(back) == 1 ? b.size(back) : a.size(back); }

  void check_operands() const {
    STD_TORCH_CHECK(a.sizes.size() >= 2 && b.sizes.size() >= 2, "the operands must have at least 2 dimensions");
    STD_TORCH_CHECK(a.size(1) == b.size(2), "the first operand must have a column for each row of the second");
    for (size_t back = 3; back <= rank(); ++back) {
      STD_TORCH_CHECK(b.size(back) == 1 || b.size(back) == size(back), "the batch dimensions must broadcast");
    }
    STD_TORCH_CHECK(grain >= 0, "grain must not be negative");
  }
};

// A product as the kernels take it, in which each matrix of `result` is the sum of `terms` neighbours in the batch.
template <typename T>
struct Job {
  Batch<T> batch;
  int64_t terms, grain, outputs;

  Job(const Product& product, const Tensor& result) : outputs(result.numel()) {
    const Operand &a = product.a, &b = product.b;
    const int64_t m = a.size(2), k = a.size(1), n = b.size(1);
    T* const out = static_cast<T*>(result.mutable_data_ptr());
    batch.first = {product.input.matrices<T>(), a.matrices<T>(), b.matrices<T>(), out, 1, m, k, n, T(product.beta),
                   T(product.alpha)};
    auto add_dimensions = [&](bool summed) {
      for (size_t back = 3; back <= product.rank(); ++back) {
        if ((size_at(product.shape, back) == 1) != summed) continue;
        batch.add({product.size(back), a.stride(back), b.stride(back)});
      }
    };
    add_dimensions(true);
    terms = batch.first.count;
    add_dimensions(false);
    const int64_t work = std::max<int64_t>(m * (k + 2) * divide_up(n, 8), 1);
    grain = product.grain ? product.grain : divide_up(kThreadWork, work);
  }

  bool is_plain() const { return outputs > 0 && terms == 1; }

  void run() const {
    if (is_plain()) {
      multiply_batch(batch, grain);
    } else if (outputs == 0 || terms == 0) {
      std::fill_n(batch.first.out, outputs, T(0));
    } else {
      sum_batch(batch, terms, grain);
    }
  }
};

// The shim's own allocation skips the dispatcher, which would cost as much as a tiny batch does.
Tensor allocate(Shape shape, ScalarType type) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t d = shape.size() - 1; d > 0; --d) strides[d - 1] = strides[d] * std::max<int64_t>(shape[d], 1);
  const int32_t dtype = type == ScalarType::Float ? aoti_torch_dtype_float32() : aoti_torch_dtype_float64();
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

template <typename... Tensors>
ScalarType common_type(const Tensor& first, const Tensors&... others) {
  const ScalarType type = first.scalar_type();
  STD_TORCH_CHECK(((others.scalar_type() == type) && ...), "the operands must have one dtype");
  STD_TORCH_CHECK(type == ScalarType::Float || type == ScalarType::Double, "the dtype must be float32 or float64");
  return type;
}

Tensor run(const Product& product, ScalarType type) {
  Tensor result = allocate(product.shape, type);
  type == ScalarType::Float ? Job<float>(product, result).run() : Job<double>(product, result).run();
  return result;
}

Product gradient_product(const Tensor& grad, const Tensor& other, Shape shape, bool of_a, double alpha, int64_t grain) {
  const Operand incoming(grad), transposed(other, true);
  const Product product = {{}, of_a ? incoming : transposed, of_a ? transposed : incoming, shape, 0, alpha, grain};
  product.check_operands();
  bool fits = shape.size() >= 2 && size_at(shape, 2) == product.a.size(2) && size_at(shape, 1) == product.b.size(1);
  for (size_t back = 3; back <= shape.size(); ++back) {
    fits &= size_at(shape, back) == 1 || size_at(shape, back) == product.size(back);
  }
  STD_TORCH_CHECK(fits, "shape must be that of an operand of the product");
  return product;
}

template <typename T>
void run_both(const Job<T>& first, const Job<T>& second) {
  if (first.is_plain() && second.is_plain() && first.batch.first.count == second.batch.first.count) {
    multiply_batches(first.batch, second.batch, first.grain);
  } else {
    first.run(), second.run();
  }
}

}  // namespace

namespace KERNELSCOPE_NAMESPACE::products {

Tensor baddbmm(const Tensor& input, const Tensor& batch1, const Tensor& batch2, double beta, double alpha,
               int64_t grain) {
  const Operand added(input), a(batch1), b(batch2);
  STD_TORCH_CHECK(a.sizes.size() == 3 && b.sizes.size() == 3, "batch1 and batch2 must have 3 dimensions");
  STD_TORCH_CHECK(a.size(3) == b.size(3), "batch1 and batch2 must have as many matrices");
  const int64_t shape[3] = {a.size(3), a.size(2), b.size(1)};
  bool broadcasts = added.sizes.size() <= 3;
  for (size_t back = 1; back <= 3; ++back) broadcasts &= added.size(back) == 1 || added.size(back) == shape[3 - back];
  STD_TORCH_CHECK(broadcasts, "input must broadcast to (B, M, N)");
  // With beta = 0 the input is ignored, NaN included.
  const Product product = {beta == 0 ? Operand() : added, a, b, shape, beta, alpha, grain};
  product.check_operands();
  return run(product, common_type(input, batch1, batch2));
}

Tensor matmul(const Tensor& a, const Tensor& b, int64_t grain) {
  Product product = {{}, Operand(a), Operand(b), {}, 0, 1, grain};
  product.check_operands();
  const size_t rank = product.rank();
  std::vector<int64_t> shape(rank);
  for (size_t back = 3; back <= rank; ++back) shape[rank - back] = product.size(back);
  shape[rank - 2] = product.a.size(2), shape[rank - 1] = product.b.size(1);
  product.shape = shape;
  return run(product, common_type(a, b));
}

Tensor matmul_gradient(const Tensor& grad, const Tensor& other, std::vector<int64_t> shape, bool of_a, double alpha,
                       int64_t grain) {
  return run(gradient_product(grad, other, shape, of_a, alpha, grain), common_type(grad, other));
}

std::tuple<Tensor, Tensor> matmul_gradients(const Tensor& grad, const Tensor& a, const Tensor& b, double alpha,
                                            int64_t grain) {
  const Product by_a = gradient_product(grad, b, a.sizes(), true, alpha, grain);
  const Product by_b = gradient_product(grad, a, b.sizes(), false, alpha, grain);
  const ScalarType type = common_type(grad, a, b);
  Tensor of_a = allocate(a.sizes(), type), of_b = allocate(b.sizes(), type);
  if (type == ScalarType::Float) {
    run_both<float>({by_a, of_a}, {by_b, of_b});
  } else {
    run_both<double>({by_a, of_a}, {by_b, of_b});
  }
  return {of_a, of_b};
}

}  // namespace KERNELSCOPE_NAMESPACE::products

// Each product has two names. Python gives the first a gradient, at a cost on every call that the second avoids.
#define BADDBMM "(Tensor input, Tensor batch1, Tensor batch2, float beta, float alpha, int grain) -> Tensor"
#define MATMUL "(Tensor a, Tensor b, int grain) -> Tensor"

STABLE_TORCH_LIBRARY_FRAGMENT(KERNELSCOPE_NAMESPACE, m) {
  m.def("baddbmm" BADDBMM);
  m.def("baddbmm_no_grad" BADDBMM);
  m.def("matmul" MATMUL);
  m.def("matmul_no_grad" MATMUL);
  m.def("matmul_gradient(Tensor grad, Tensor other, SymInt[] shape, bool of_a, float alpha, int grain) -> Tensor");
  m.def("matmul_gradients(Tensor grad, Tensor a, Tensor b, float alpha, int grain) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(KERNELSCOPE_NAMESPACE, CPU, m) {
  using namespace KERNELSCOPE_NAMESPACE::products;
  m.impl("baddbmm", TORCH_BOX(&baddbmm));
  m.impl("baddbmm_no_grad", TORCH_BOX(&baddbmm));
  m.impl("matmul", TORCH_BOX(&matmul));
  m.impl("matmul_no_grad", TORCH_BOX(&matmul));
  m.impl("matmul_gradient", TORCH_BOX(&matmul_gradient));
  m.impl("matmul_gradients", TORCH_BOX(&matmul_gradients));
}
