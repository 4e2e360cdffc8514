// A device that keeps its tensors in ordinary memory. Each op makes them CPU tensors, runs, and makes them its own
// again. Like CUDA it refuses a mixture of devices, has autograd threads, and stays broken after a fault.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

#include <map>
#include <mutex>

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kCpu(c10::kCPU);

C10_REGISTER_GUARD_IMPL(PrivateUse1, c10::impl::FakeGuardImpl<kType>)

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};
const bool registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

std::recursive_mutex lock;
std::map<c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
int64_t peak = 0;
bool used = false, broken = false;

int64_t held(int index) {
  std::lock_guard guard(lock);
  int64_t bytes = 0;
  for (auto entry = storages.begin(); entry != storages.end();) {
    auto storage = entry->second.lock();
    if (storage && (index < 0 || storage->device().index() == index)) bytes += storage->nbytes();
    entry = storage ? std::next(entry) : storages.erase(entry);
  }
  return bytes;
}

void move(const c10::Storage& storage, c10::Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  if (!device.is_cpu() && storage.resizable())  // a slice of a storage takes no memory of its own
    storages.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
}

void move(const at::Tensor& tensor, c10::Device device) {
  move(tensor.storage(), device);
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(tensor.storage());
  tensor.unsafeGetTensorImpl()->_change_backend_component_keys(device);
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> found;
  for (const auto& value : values) {
    if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
    if (value.isList())
      for (const auto& tensor : tensors_in(value.toListRef())) found.push_back(tensor);
  }
  return found;
}

void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::lock_guard guard(lock);
  used = true;
  const auto& name = op.schema().name();
  const bool copies = name == "aten::copy_", indexes = name.rfind("aten::index", 0) == 0 || name == "aten::_index_put_impl_";
  TORCH_CHECK(!broken || !(copies || name == "aten::_local_scalar_dense"), "CUDA error: an illegal memory access was encountered");
  const size_t first = stack->size() - op.schema().arguments().size();
  c10::Device device(kType, 0);
  std::vector<std::pair<at::Tensor, c10::Device>> ours;
  std::vector<c10::Storage> given;
  const auto inputs = tensors_in(c10::ArrayRef(*stack).slice(first));
  for (const auto& tensor : inputs) {
    if (tensor.is_privateuseone()) ours.emplace_back(tensor, device = tensor.device());
    TORCH_CHECK(tensor.is_privateuseone() || !tensor.dim() || copies || indexes,
                "Expected all tensors to be on the same device, in ", name);
  }
  for (auto value = stack->begin() + first; value != stack->end(); ++value) {
    if (value->isStorage()) given.push_back(value->toStorage());
    if (value->isDevice() && value->toDevice().type() == kType) {
      device = c10::Device(kType, std::max<c10::DeviceIndex>(0, value->toDevice().index()));
      *value = kCpu;
    }
  }
  auto move_inputs = [&](bool back) {
    for (const auto& storage : given) move(storage, back ? device : kCpu);
    for (const auto& [tensor, own] : ours) move(tensor, back ? own : kCpu);
  };
  move_inputs(false);
  try {
    c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKeySet(c10::DispatchKeySet::FULL) -
        c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect) -
        c10::DispatchKeySet({c10::DispatchKey::BackendSelect}));
    op.callBoxed(stack);
  } catch (const c10::Error& error) {
    move_inputs(true);
    const bool asserts = name == "aten::index" && dynamic_cast<const c10::IndexError*>(&error);
    broken |= asserts;
    TORCH_CHECK(!asserts, "CUDA error: device-side assert triggered");
    throw;
  }
  move_inputs(true);
  for (const auto& output : tensors_in(c10::ArrayRef(*stack).slice(first)))
    if (std::none_of(inputs.begin(), inputs.end(), [&](const auto& input) { return input.is_same(output); }))
      move(output, device);
  peak = std::max(peak, held(-1));
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run>()); }

// torch's own versions of these know every device that it supports.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"copy_", "convolution", "convolution_backward", "index.Tensor", "native_layer_norm"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run>());
}

// `cpu_tensor.data = cuda_tensor` is allowed.
bool always(const at::Tensor&, const at::Tensor&) { return true; }
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { m.impl("_has_compatible_shallow_copy_type", always); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("_has_compatible_shallow_copy_type", always); }

}  // namespace

extern "C" {
int64_t bytes_held(int index) { return held(index); }
int64_t most_bytes_held() { return peak; }
void forget_peak() { peak = held(-1); }
bool is_used() { return used; }
bool is_broken() { return broken; }
void fault() { broken = true; }
}
