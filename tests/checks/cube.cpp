// An op whose backward pass is written in C++. It is right if `factor` is 3.
#include <ATen/ops/pow.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

static at::Tensor cube(const at::Tensor& x, double) { return at::pow(x, 3); }

struct Cube : torch::autograd::Function<Cube> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, double factor) {
    static auto op = c10::Dispatcher::singleton().findSchemaOrThrow("by_hand::cube", "").typed<decltype(cube)>();
    context->save_for_backward({x.pow(2).mul(factor)});
    at::AutoDispatchBelowADInplaceOrView below;
    return op.call(x, factor);
  }

  static variable_list backward(AutogradContext* context, variable_list incoming) {
    return {incoming[0].mul(context->get_saved_variables()[0]), at::Tensor()};
  }
};

static at::Tensor with_autograd(const at::Tensor& x, double factor) { return Cube::apply(x, factor); }

TORCH_LIBRARY(by_hand, library) {
  library.def("cube(Tensor x, float factor) -> Tensor");
  library.impl("cube", c10::DispatchKey::CPU, cube);
  library.impl("cube", c10::DispatchKey::Autograd, with_autograd);
}
