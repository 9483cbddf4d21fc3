// The operators that need a kernel of their own, and the registration of all.
#pragma once

#include <torch/library.h>

#include "fallback.h"

namespace simcuda {

Tensor empty(
    at::IntArrayRef sizes,
    std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>,
    std::optional<Device> device,
    std::optional<bool> pin_memory,
    std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(with_index(device.value_or(c10::kCUDA)));
  return at::detail::empty_generic(
      sizes, &device_allocator, DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    at::IntArrayRef sizes,
    at::IntArrayRef strides,
    std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>,
    std::optional<Device> device,
    std::optional<bool>) {
  c10::DeviceGuard guard(with_index(device.value_or(c10::kCUDA)));
  return at::detail::empty_strided_generic(
      sizes, strides, &device_allocator, DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

// An alias has no Python object, so the queue's thread can drop it without the GIL.
Tensor alias_for_copy(const Tensor& tensor) {
  if (tensor.is_cuda()) {
    return host_alias(tensor);
  }
  return tensor.alias();
}

Tensor& copy(Tensor& self, const Tensor& source, bool non_blocking) {
  if (self.numel() == 0) {
    return self;
  }
  InKernel guard;
  Tensor to = alias_for_copy(self);
  Tensor from = alias_for_copy(source).expand(self.sizes());
  if (!self.is_cuda()) {
    bytes_to_host += self.nbytes();
    // Only a copy into pinned memory can be left to the device.
    if (!non_blocking || !PinnedAllocator::owns(self.storage().data())) {
      sync_stream("copy to host");
      to.copy_(from);
      return self;
    }
  } else if (!source.is_cuda()) {
    if (!non_blocking) {
      sync_stream("copy to device");
      to.copy_(from);
      return self;
    }
    // The driver stages pageable memory before it returns, but reads pinned memory only when the copy runs.
    if (!PinnedAllocator::owns(source.storage().data())) {
      from = from.clone();
    }
  }
  launch([to, from] { to.copy_(from); });
  return self;
}

// The CPU's kernel takes no generator, so it would draw from the host's.
std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double probability, std::optional<bool> train) {
  if (!train.value_or(true)) {
    return {input.clone(), at::ones_like(input, at::kBool)};
  }
  double scale = 0;
  if (probability < 1) {
    scale = 1 / (1 - probability);
  }
  Tensor mask = at::empty_like(input, at::kBool).bernoulli_(1 - probability);
  return {input.mul(mask).mul_(scale), mask};
}

// An operator that touches no values can use the CPU's kernel on the device's tensors as they are.
void run_on_metadata(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

bool touches_no_values(const c10::OperatorHandle& op) {
  if (starts_with_any(name_of(op), {"set_", "is_set_to"})) {
    return true;
  }
  const auto& returns = op.schema().returns();
  return !returns.empty() && returns[0].alias_info() != nullptr && !returns[0].alias_info()->isWrite();
}

// The storage grows first, since the CPU's kernel would copy its bytes ahead of the queue.
void resize(const c10::OperatorHandle& op, Stack* stack) {
  auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  Tensor self = arguments[0].toTensor();
  std::vector<int64_t> sizes = arguments[1].toIntVector();
  size_t needed = at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), self.storage_offset());
  if (self.sizes() != at::IntArrayRef(sizes) && needed > self.storage().nbytes()) {
    resize_storage(self.storage(), needed);
  }
  run_on_metadata(op, stack);
}

void register_kernels() {
  using torch::CppFunction;
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("native_dropout", native_dropout);
  library.impl("record_stream", [](Tensor&, at::Stream) {});
  library.impl("resize_", CppFunction::makeFromBoxedFunction<resize>());

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) {
      continue;
    }
    if (!op->hasKernelForDispatchKey(DispatchKey::CPU) || op->hasKernelForDispatchKey(DispatchKey::CUDA)) {
      continue;
    }
    if (touches_no_values(*op)) {
      library.impl(c10::toString(name).c_str(), CppFunction::makeFromBoxedFunction<run_on_metadata>());
    } else {
      library.impl(c10::toString(name).c_str(), CppFunction::makeFromBoxedFunction<run_cpu_kernel>());
    }
  }
}

}  // namespace simcuda
