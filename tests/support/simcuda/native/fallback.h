// Runs any operator's CPU kernel as the device's.
//
// While the queue is empty, the kernel runs at once. Otherwise it runs on zeros, to learn the shapes of its
// results, and is then queued. So the host runs ahead of a collective that has not finished.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "generators.h"
#include "memory.h"

namespace simcuda {

using c10::IValue;
using Stack = std::vector<IValue>;

std::atomic<bool> uses_tf32{false};

// Applies `change` to a tensor, or to each of a list. Any other value stays as it is.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    list.set(i, map_tensors(list.get(i), change));
  }
  return list;
}

Tensors tensors_in(const IValue& value) {
  Tensors found;
  map_tensors(value, [&](const Tensor& tensor) {
    found.push_back(tensor);
    return tensor;
  });
  return found;
}

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return name.starts_with(prefix); });
}

// The operator's name without its namespace.
std::string_view name_of(const c10::OperatorHandle& op) {
  std::string_view name = op.schema().name();
  return name.substr(name.find("::") + 2);
}

// Whether it is a Python number, which takes part in type promotion as a copy of it would not.
bool is_wrapped_number(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

Tensor as_zeros(const Tensor& tensor) {
  if (is_wrapped_number(tensor)) {
    return tensor;
  }
  Tensor zeros = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options());
  if (zeros.storage().nbytes() > 0) {
    std::memset(zeros.mutable_data_ptr(), 0, zeros.storage().nbytes());
  }
  return zeros;
}

// Rounds away the last 13 of float32's 23 bits of mantissa.
Tensor as_tf32(const Tensor& tensor) {
  if (tensor.scalar_type() != at::kFloat) {
    return tensor;
  }
  return tensor.view(at::kInt).add(0x1000).bitwise_and(-0x2000).view(at::kFloat);
}

// One call of a CPU kernel. It holds all that it needs, so that it can run later on the queue's thread.
struct Kernel {
  c10::OperatorHandle op;
  Stack arguments;  // Their tensors are on the host.
  uint64_t seed = 0;

  bool is_out(size_t place) const {
    return op.schema().arguments()[place].is_out();
  }

  bool is_matrix_factor(size_t place) const {
    std::string_view name = name_of(op);
    if (name == "mm" || name == "bmm") {
      return place == 0 || place == 1;
    }
    if (starts_with_any(name, {"addmm", "baddbmm"})) {
      return place == 1 || place == 2;
    }
    return false;
  }

  // Returns the values of the `out=` arguments, and then the new results. The former are computed aside,
  // because the kernel may resize them, which an alias of the device's memory cannot do.
  Stack run(bool on_zeros) const {
    InKernel guard;
    Stack stack;
    Stack results;
    for (size_t place = 0; place < arguments.size(); ++place) {
      IValue value = arguments[place];
      if (op.schema().arguments()[place].name() == "generator") {
        value = at::detail::createCPUGenerator(seed);
      } else if (on_zeros || is_out(place)) {
        value = map_tensors(value, as_zeros);
      } else if (uses_tf32 && is_matrix_factor(place)) {
        value = map_tensors(value, as_tf32);
      }
      if (is_out(place)) {
        results.push_back(value);
      }
      stack.push_back(value);
    }
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
    for (size_t place = 0; place < stack.size(); ++place) {
      if (op.schema().returns()[place].alias_info() == nullptr) {
        results.push_back(stack[place]);
      }
    }
    return results;
  }
};

void store(const Stack& results, const Tensors& targets) {
  InKernel guard;
  auto target = targets.begin();
  for (const IValue& result : results) {
    for (const Tensor& values : tensors_in(result)) {
      (target++)->copy_(values);
    }
  }
}

// The host's side of one call: it checks the devices, allocates the results, and runs or queues the kernel.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack given)
      : op_(op), name_(name_of(op)), given_(std::move(given)), device_(find_device()) {}

  // Returns what the operator returns.
  Stack run() {
    check_devices();
    c10::DeviceGuard guard(device_);
    Kernel kernel{op_, arguments_on_host(), draw_seed()};
    ++launches;
    if (makes_the_host_wait()) {
      sync_stream(std::string(name_));
    }
    if (std::optional<Stack> shapes = shapes_if_queued(kernel)) {
      Stack returned = allocate_results(*shapes);
      stream.push([kernel, targets = targets_] { store(kernel.run(false), targets); });
      return returned;
    }
    Stack results = kernel.run(false);
    Stack returned = allocate_results(results);
    store(results, targets_);
    return returned;
  }

 private:
  static constexpr size_t kIndices = 1;
  static constexpr size_t kValuesToPut = 2;

  bool is_indexing() const {
    return name_ == "index" || name_ == "_index_put_impl_";
  }

  // Whether CUDA's kernel accepts a CPU tensor of no dimensions as a number. Not all of them are tagged.
  bool takes_numbers() const {
    return is_indexing() || op_.hasTag(at::Tag::pointwise) ||
        starts_with_any(name_, {"eq", "ne", "lt", "le", "gt", "ge", "logical_", "bitwise_", "__"}) ||
        starts_with_any(name_, {"fill", "masked_fill", "index_fill", "where", "floor_divide", "_fused"});
  }

  Device find_device() const {
    for (const IValue& value : given_) {
      if (value.isDevice()) {
        return with_index(value.toDevice());
      }
    }
    for (const IValue& value : given_) {
      for (const Tensor& tensor : tensors_in(value)) {
        if (tensor.is_cuda()) {
          return tensor.device();
        }
      }
    }
    return Device(c10::kCUDA, current_index);
  }

  bool may_be_on_host(const Tensor& tensor, size_t place) const {
    const c10::AliasInfo* alias = op_.schema().arguments()[place].alias_info();
    if (!tensor.is_cpu() || (alias != nullptr && alias->isWrite())) {
      return false;
    }
    return (is_indexing() && place == kIndices) || (tensor.dim() == 0 && takes_numbers());
  }

  void check_devices() const {
    for (size_t place = 0; place < given_.size(); ++place) {
      for (const Tensor& tensor : tensors_in(given_[place])) {
        TORCH_CHECK(
            tensor.device() == device_ || may_be_on_host(tensor, place),
            "Expected all tensors to be on the same device, but found at least two devices, ", device_,
            " and ", tensor.device(), "! (in ", name_, ")");
      }
    }
  }

  bool makes_the_host_wait() const {
    if (!is_indexing()) {
      return op_.hasTag(at::Tag::dynamic_output_shape) || op_.hasTag(at::Tag::data_dependent_output);
    }
    // Indices on the host are copied, and a mask's entries are counted, unless it is only filled with a number.
    bool fills = given_.size() > kValuesToPut && given_[kValuesToPut].toTensor().is_cpu();
    return std::ranges::any_of(tensors_in(given_[kIndices]), [&](const Tensor& index) {
      return index.is_cpu() || (index.scalar_type() == at::kBool && !fills);
    });
  }

  Stack arguments_on_host() const {
    InKernel guard;
    Stack arguments;
    for (const IValue& value : given_) {
      if (value.isDevice()) {
        arguments.push_back(Device(c10::kCPU));
        continue;
      }
      arguments.push_back(map_tensors(value, [](const Tensor& tensor) {
        if (tensor.is_cuda()) {
          return host_alias(tensor);
        }
        if (is_wrapped_number(tensor)) {
          return tensor;
        }
        // A launch takes a host's value as it is now, whatever the host does to it later.
        return tensor.clone();
      }));
    }
    return arguments;
  }

  uint64_t draw_seed() const {
    std::optional<int> place = op_.schema().argumentIndexWithName("generator");
    if (!place) {
      return 0;
    }
    at::Generator generator = default_generator(device_.index());
    if (given_[*place].isGenerator()) {
      generator = given_[*place].toGenerator();
    }
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    return static_cast<DeviceGenerator*>(generator.unsafeGetGeneratorImpl())->next_kernel_seed();
  }

  // Returns results of the right shapes if the kernel is to be queued, and nothing if it can run now.
  static std::optional<Stack> shapes_if_queued(const Kernel& kernel) {
    if (stream.is_idle()) {
      return std::nullopt;
    }
    try {
      return kernel.run(true);
    } catch (const std::exception&) {
      // Zeros may be no valid input. The host then waits, which is not counted, since a real one would not.
      stream.wait_for(stream.ticket());
      return std::nullopt;
    }
  }

  // Gives each of the kernel's results a target on the device, and returns what the operator returns.
  Stack allocate_results(const Stack& results) {
    auto result = results.begin();
    for (size_t place = 0; place < given_.size(); ++place) {
      if (op_.schema().arguments()[place].is_out()) {
        resize_outs(tensors_in(given_[place]), tensors_in(*result++));
      }
    }
    Stack returned;
    for (const c10::Argument& each : op_.schema().returns()) {
      if (each.alias_info() != nullptr) {
        returned.push_back(argument_with(*each.alias_info()));
      } else {
        returned.push_back(map_tensors(*result++, [this](const Tensor& like) { return new_target(like); }));
      }
    }
    return returned;
  }

  void resize_outs(const Tensors& outs, const Tensors& results) {
    InKernel guard;
    for (size_t i = 0; i < outs.size(); ++i) {
      if (outs[i].sizes() != results[i].sizes()) {
        outs[i].resize_(results[i].sizes());
      }
      targets_.push_back(host_alias(outs[i]));
    }
  }

  Tensor new_target(const Tensor& like) {
    Tensor made = at::detail::empty_strided_generic(
        like.sizes(), like.strides(), &device_allocator, DispatchKeySet(DispatchKey::CUDA), like.scalar_type());
    targets_.push_back(host_alias(made));
    return made;
  }

  const IValue& argument_with(const c10::AliasInfo& alias) const {
    for (size_t place = 0; place < given_.size(); ++place) {
      const c10::AliasInfo* own = op_.schema().arguments()[place].alias_info();
      if (own != nullptr && *own == alias) {
        return given_[place];
      }
    }
    TORCH_CHECK(false, "The simulated CUDA device cannot tell which argument ", name_, " returns.");
  }

  const c10::OperatorHandle& op_;
  std::string_view name_;
  Stack given_;
  Device device_;
  Tensors targets_;  // These are host aliases, in the order of the kernel's results.
};

void run_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  Call call(op, torch::jit::pop(*stack, op.schema().arguments().size()));
  for (IValue& value : call.run()) {
    stack->push_back(std::move(value));
  }
}

}  // namespace simcuda
