// A Python module that runs eager calls of baddbmm and matmul, with their backward pass. Choosing a route in Python and
// calling an op from there, costs more than a tiny batch does.
//
// It decides nothing. It repeats what Python chose for the same sizes, and only for plain tensors under no mode.
// Any other call gets None.

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <map>

#include "matmul_ops.h"

namespace {

namespace products = kernelscope::products;
using at::Tensor;
using c10::DispatchKey;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Sizes may be new in every call, so the routes are forgotten when there are this many.
constexpr size_t kMostRoutes = 1024;

// The kernels add a product's terms one after another. torch adds a longer sum in blocks, and so more exactly.
constexpr int64_t kMaxTerms = 128;

using Sizes = c10::SmallVector<int64_t, 24>;
std::map<Sizes, int64_t> grains;

bool no_mode_is_on() {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return c10::default_included_set.isSupersetOf(keys.included_) && keys.excluded_.has(DispatchKey::AutocastCPU) &&
         !at::impl::torch_function_mode_enabled();
}

bool is_plain(const Tensor& tensor) {
  constexpr c10::DispatchKeySet plain(
      {DispatchKey::CPU, DispatchKey::ADInplaceOrView, DispatchKey::AutogradCPU, DispatchKey::AutocastCPU});
  return tensor.defined() && plain.isSupersetOf(tensor.key_set()) && !tensor._fw_grad(0).defined();
}

// All that a route depends on. It is empty if an argument or the modes are not plain.
Sizes describe(PyObject* asked_grain, PyObject* const* tensors, Py_ssize_t count) {
  if (!no_mode_is_on() || at::hasCallbacks()) return {};  // the profiler sees only ops
  int overflow;
  const int64_t asked = PyLong_CheckExact(asked_grain) ? PyLong_AsLongLongAndOverflow(asked_grain, &overflow) : 0;
  if (asked < 1 && asked_grain != Py_None) return {};
  Sizes sizes = {asked, at::get_num_threads()};
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!THPVariable_CheckExact(tensors[i])) return {};
    const Tensor& tensor = THPVariable_Unpack(tensors[i]);
    if (!is_plain(tensor)) return {};
    sizes.append({int64_t(tensor.scalar_type()), tensor.dim()});
    sizes.append(tensor.sizes().begin(), tensor.sizes().end());
  }
  return sizes;
}

// The kernels are built against torch's stable ABI, whose tensors are pointers to torch's own.
torch::stable::Tensor to_stable(const Tensor& tensor) {
  return torch::stable::Tensor(reinterpret_cast<AtenTensorHandle>(new Tensor(tensor)));
}

Tensor from_stable(const torch::stable::Tensor& tensor) { return *reinterpret_cast<Tensor*>(tensor.get()); }

// beta * input + alpha * (a @ b). matmul has no input.
Tensor multiply(const std::optional<Tensor>& input, const Tensor& a, const Tensor& b, double beta, double alpha,
                int64_t grain) {
  if (!input) return from_stable(products::matmul(to_stable(a), to_stable(b), grain));
  return from_stable(products::baddbmm(to_stable(*input), to_stable(a), to_stable(b), beta, alpha, grain));
}

}  // namespace

namespace kernelscope {

struct Product : torch::autograd::Function<Product> {
  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b, const std::optional<Tensor>& input,
                        double beta, double alpha, int64_t grain) {
    // Each factor is needed only for the other's gradient.
    context->save_for_backward({b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor()});
    const bool of_input = input && input->requires_grad();
    context->saved_data["call"] =
        c10::ivalue::Tuple::create({a.sizes(), b.sizes(), of_input ? c10::IValue(input->sizes()) : c10::IValue(), beta,
                                    alpha, grain});
    return multiply(input, a, b, beta, alpha, grain);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const variable_list factors = context->get_saved_variables();
    const Tensor &grad = grads[0], &a = factors[0], &b = factors[1];
    const auto& saved = context->saved_data["call"].toTupleRef().elements();
    const auto a_shape = saved[0].toDimVector(), b_shape = saved[1].toDimVector();
    const double beta = saved[3].toDouble(), alpha = saved[4].toDouble();
    const int64_t grain = saved[5].toInt();

    // torch's form serves every mode, and can be differentiated again.
    const bool by_torch = at::GradMode::is_enabled() || !no_mode_is_on() || !is_plain(grad);
    const bool a_is_ours = is_plain(b) && !by_torch && b_shape.back() <= kMaxTerms;
    const bool b_is_ours = is_plain(a) && !by_torch && a_shape[a_shape.size() - 2] <= kMaxTerms;
    auto scaled = [](const Tensor& tensor, double factor) { return factor == 1 ? tensor : tensor.mul(factor); };
    auto gradient = [&](const Tensor& other, at::IntArrayRef shape, bool of_a, bool ours) {
      if (!ours) return scaled((of_a ? grad.matmul(other.mT()) : other.mT().matmul(grad)).sum_to_size(shape), alpha);
      return from_stable(products::matmul_gradient(to_stable(grad), to_stable(other), shape.vec(), of_a, alpha, grain));
    };

    variable_list found(6);
    if (a_is_ours && b_is_ours) {
      const auto [of_a, of_b] = products::matmul_gradients(to_stable(grad), to_stable(a), to_stable(b), alpha, grain);
      found[0] = from_stable(of_a), found[1] = from_stable(of_b);
    } else {
      if (b.defined()) found[0] = gradient(b, a_shape, true, a_is_ours);
      if (a.defined()) found[1] = gradient(a, b_shape, false, b_is_ours);
    }
    if (!saved[2].isNone()) found[2] = scaled(at::sum_to(grad, at::IntArrayRef(saved[2].toDimVector())), beta);
    return found;
  }
};

}  // namespace kernelscope

namespace {

// A call of a few microseconds keeps the GIL. To let go of it costs more than a tiny batch does, since torch takes it
// back for each tensor whose count of references moves.
bool is_brief(const Tensor& a, const Tensor& b) { return a.numel() <= 1024 && b.numel() <= 1024; }

bool is_number(PyObject* value) { return PyFloat_CheckExact(value) || PyLong_CheckExact(value); }

// Takes beta, alpha, the grain that was asked for or None, a and b. baddbmm adds its input.
PyObject* repeat(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const auto route = grains.find(describe(arguments[2], arguments + 3, count - 3));
  if (route == grains.end() || !is_number(arguments[0]) || !is_number(arguments[1])) Py_RETURN_NONE;
  const double beta = PyFloat_AsDouble(arguments[0]), alpha = PyFloat_AsDouble(arguments[1]);
  if (PyErr_Occurred()) return nullptr;
  const int64_t grain = route->second;
  const Tensor &a = THPVariable_Unpack(arguments[3]), &b = THPVariable_Unpack(arguments[4]);
  const auto input = count == 6 ? std::optional(THPVariable_Unpack(arguments[5])) : std::nullopt;
  const bool needs_gradient = a.requires_grad() || b.requires_grad() || (input && input->requires_grad());
  const bool records = needs_gradient && at::GradMode::is_enabled();
  Tensor output;
  {
    std::optional<pybind11::gil_scoped_release> other_threads_may_run;
    if (!is_brief(a, b)) other_threads_may_run.emplace();
    output = records ? kernelscope::Product::apply(a, b, input, beta, alpha, grain)
                     : multiply(input, a, b, beta, alpha, grain);
  }
  return THPVariable_Wrap(std::move(output));
  END_HANDLE_TH_ERRORS
}

// Takes the grain to use, and then what `repeat` takes after alpha.
PyObject* remember(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  if (grains.size() >= kMostRoutes) grains.clear();
  const Sizes sizes = describe(arguments[1], arguments + 2, count - 2);
  if (!sizes.empty()) grains[sizes] = PyLong_AsLongLong(arguments[0]);
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

PyMethodDef methods[] = {
    {"repeat", PyCFunction(repeat), METH_FASTCALL}, {"remember", PyCFunction(remember), METH_FASTCALL}, {}};
PyModuleDef module = {PyModuleDef_HEAD_INIT, "eager", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_eager() { return PyModule_Create(&module); }
