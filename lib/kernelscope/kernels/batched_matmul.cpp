// out = beta * input + alpha * (batch1 @ batch2), for batches of small matrices.
//
// A row of the output is one vector, or a few. For each of them the rows of batch2 stay in registers and the elements
// of batch1 are broadcast. Loads are masked and never pass the end of a row. Stores are whole vectors that spill
// into rows yet to be written, since a masked store is slow on AMD.

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define UNROLL _Pragma("GCC unroll 8")

namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Up to this K, batch2's rows are held in registers and the loop over them is unrolled.
constexpr int kMaxHeldRows = 8;
// Above it, this many output rows are summed at once, which hides the latency of a multiply-add.
constexpr int kRowBlock = 4;
// Work that takes several passes, to copy strided rows or to cover wide ones, goes in blocks that fit the L1 cache.
constexpr int64_t kBlockElements = 2048;

// W values of T, and a way to load only the first few.
template <typename T, int W>
struct Lanes {
  typedef T Vector __attribute__((vector_size(W * sizeof(T))));
  using Integer = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  typedef Integer Mask __attribute__((vector_size(W * sizeof(T))));

  int count;
  Mask mask;

  explicit Lanes(int count) : count(count) {
    for (int lane = 0; lane < W; ++lane) mask[lane] = lane < count ? -1 : 0;
  }

  Vector load(const T* from) const {
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4 && W == 4) return _mm_maskload_ps(from, (__m128i)mask);
    if constexpr (sizeof(T) == 4 && W == 8) return _mm256_maskload_ps(from, (__m256i)mask);
    if constexpr (sizeof(T) == 8 && W == 2) return _mm_maskload_pd(from, (__m128i)mask);
    if constexpr (sizeof(T) == 8 && W == 4) return _mm256_maskload_pd(from, (__m256i)mask);
#else
    Vector values = {};
    if (count == W) {
      std::memcpy(&values, from, sizeof values);
    } else {
      UNROLL for (int lane = 0; lane < W - 1; ++lane) values[lane] = lane < count ? from[lane] : T(0);
    }
    return values;
#endif
  }

  // `end` is where another thread's output begins.
  void store(T* to, Vector values, const T* end) const {
    if (__builtin_expect(end - to >= W, 1)) {
      std::memcpy(to, &values, sizeof values);
      return;
    }
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4 && W == 4) _mm_maskstore_ps(to, (__m128i)mask, values);
    if constexpr (sizeof(T) == 4 && W == 8) _mm256_maskstore_ps(to, (__m256i)mask, values);
    if constexpr (sizeof(T) == 8 && W == 2) _mm_maskstore_pd(to, (__m128i)mask, values);
    if constexpr (sizeof(T) == 8 && W == 4) _mm256_maskstore_pd(to, (__m256i)mask, values);
#else
    UNROLL for (int lane = 0; lane < W - 1; ++lane) {
      if (lane < count) to[lane] = values[lane];
    }
#endif
  }
};

template <typename T>
struct Matrices {
  const T* data;
  int64_t batch_stride, row_stride, column_stride;

  Matrices from(int64_t index) const { return {data + index * batch_stride, batch_stride, row_stride, column_stride}; }
};

template <typename T>
struct Problem {
  Matrices<T> input, a, b;
  T* out;
  int64_t count, m, k, n;
  T beta, alpha;
};

// Up to W columns, from `column`, of every product. M and K are 0 when they are known only at run time.
template <typename T, int W, int M, int K>
void multiply(const Problem<T>& problem, int64_t column) {
  using Vector = typename Lanes<T, W>::Vector;
  const Problem<T> p = problem;  // a local, so that stores cannot alias it
  const int64_t m = M ? M : p.m;
  const Lanes<T, W> lanes(std::min<int64_t>(W, p.n - column));
  const T *input = p.input.data + column, *a = p.a.data, *b = p.b.data + column;
  T* out = p.out + column;
  const T* const end = p.out + p.count * m * p.n;

  auto finish_row = [&](Vector sum) __attribute__((always_inline)) {
    lanes.store(out, sum * p.alpha + lanes.load(input) * p.beta, end);
    input += p.input.row_stride, a += p.a.row_stride, out += p.n;
  };
  const int64_t input_skip = p.input.batch_stride - m * p.input.row_stride;
  const int64_t a_skip = p.a.batch_stride - m * p.a.row_stride;

  for (; out < end; input += input_skip, a += a_skip, b += p.b.batch_stride) {
    if constexpr (K > 0) {
      Vector rows[K];
      UNROLL for (int k = 0; k < K; ++k) rows[k] = lanes.load(b + k * p.b.row_stride);
      auto next_row = [&]() __attribute__((always_inline)) {
        Vector sum = rows[0] * a[0];
        UNROLL for (int k = 1; k < K; ++k) sum += rows[k] * a[k];
        finish_row(sum);
      };
      if constexpr (M > 0) {
        UNROLL for (int row = 0; row < M; ++row) next_row();
      } else {
        for (int64_t row = 0; row < m; ++row) next_row();
      }
    } else {
      for (int64_t row = 0; row < m; row += kRowBlock) {
        const int64_t height = std::min<int64_t>(kRowBlock, m - row);
        const T* a_rows[kRowBlock];
        Vector sums[kRowBlock] = {};
        UNROLL for (int r = 0; r < kRowBlock; ++r) a_rows[r] = a + std::min<int64_t>(r, height - 1) * p.a.row_stride;
        for (int64_t k = 0; k < p.k; ++k) {
          const Vector b_row = lanes.load(b + k * p.b.row_stride);
          UNROLL for (int r = 0; r < kRowBlock; ++r) sums[r] += b_row * a_rows[r][k];
        }
        UNROLL for (int r = 0; r < kRowBlock; ++r) {
          if (r < height) finish_row(sums[r]);
        }
      }
    }
  }
}

template <typename T>
struct Kernel {
  void (*multiply)(const Problem<T>&, int64_t);
  int64_t width;
};

template <typename T, int W, int M, int K>
Kernel<T> for_depth(int64_t k) {
  if constexpr (K == 0) {
    return {multiply<T, W, 0, 0>, W};
  } else {
    return k == K ? Kernel<T>{multiply<T, W, M, K>, W} : for_depth<T, W, M, K - 1>(k);
  }
}

template <typename T>
Kernel<T> for_shape(int64_t m, int64_t k, [[maybe_unused]] int64_t n) {
  constexpr int kNarrow = 16 / sizeof(T);
#ifdef __AVX2__
  if (n > kNarrow) return for_depth<T, 2 * kNarrow, 0, kMaxHeldRows>(k);
#endif
  // In the smallest products, the loop over the rows would cost as much as the rows do.
  if (m == 2 && k <= 4) return for_depth<T, kNarrow, 2, 4>(k);
  if (m == 3 && k <= 4) return for_depth<T, kNarrow, 3, 4>(k);
  return for_depth<T, kNarrow, 0, kMaxHeldRows>(k);
}

template <typename T>
bool has_dense_rows(const Matrices<T>& matrices, int64_t columns) {
  return matrices.column_stride == 1 || columns <= 1;
}

// The same matrices with dense rows, copied into `buffer` if they lack them.
template <typename T>
Matrices<T> with_dense_rows(Matrices<T> from, int64_t count, int64_t rows, int64_t columns, std::vector<T>& buffer) {
  if (has_dense_rows(from, columns)) return from;
  if (from.batch_stride == 0) count = 1;
  buffer.resize(count * rows * columns);
  // The batch is the inner loop, being the only long one.
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const T* source = from.data + row * from.row_stride + column * from.column_stride;
      T* target = buffer.data() + row * columns + column;
      for (int64_t i = 0; i < count; ++i) target[i * rows * columns] = source[i * from.batch_stride];
    }
  }
  return {buffer.data(), from.batch_stride ? rows * columns : 0, columns, 1};
}

template <typename T>
void multiply_range(const Problem<T>& whole, int64_t begin, int64_t end) {
  const int64_t m = whole.m, k = whole.k, n = whole.n;
  const bool dense = has_dense_rows(whole.input, n) && has_dense_rows(whole.a, k) && has_dense_rows(whole.b, n);
  const Kernel<T> kernel = for_shape<T>(m, k, n);
  const int64_t block = dense && n <= kernel.width ? end - begin : 1 + kBlockElements / (m * k + k * n + m * n);
  std::vector<T> buffers[3];
  for (int64_t first = begin; first < end; first += block) {
    Problem<T> part = whole;
    part.count = std::min(block, end - first);
    part.input = with_dense_rows(whole.input.from(first), part.count, m, n, buffers[0]);
    part.a = with_dense_rows(whole.a.from(first), part.count, m, k, buffers[1]);
    part.b = with_dense_rows(whole.b.from(first), part.count, k, n, buffers[2]);
    part.out += first * m * n;
    // The last columns go first: they spill into the start of the next row, which the first columns then write.
    for (int64_t column = (n - 1) / kernel.width * kernel.width; column >= 0; column -= kernel.width) {
      kernel.multiply(part, column);
    }
  }
}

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
  torch::stable::parallel_for(0, p.count, grain, [&](int64_t begin, int64_t end) { multiply_range(p, begin, end); });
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
