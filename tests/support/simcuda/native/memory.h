// Device memory, which is host memory with a limit, and pinned memory. Both are counted.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>
#include <map>

#include "devices.h"

namespace simcuda {

constexpr int64_t kTotalMemory = int64_t(1) << 36;

struct Usage {
  std::atomic<int64_t> now{0};
  std::atomic<int64_t> peak{0};

  void add(int64_t bytes) {
    peak = std::max(peak.load(), now += bytes);
  }

  void reset_peak() {
    peak = now.load();
  }
};

Usage device_usage;
Usage pinned_usage;
std::atomic<int64_t> memory_limit{kTotalMemory};
std::atomic<int64_t> failed_allocations{0};
std::atomic<int64_t> bytes_to_host{0};
std::atomic<int64_t> contexts{0};  // This has a bit for each device that has allocated.

// New memory holds NaN, so that a value which is read too early shows. Very large blocks are left
// untouched, since they are workspaces that only have to fit, and the host then never maps them.
void* allocate_as_nan(size_t bytes) {
  constexpr size_t kLargestFilled = 1 << 24;
  void* data = c10::alloc_cpu(bytes);
  if (bytes <= kLargestFilled) {
    std::memset(data, 0xff, bytes);
  }
  return data;
}

// A queued kernel keeps its blocks alive although they count as free, as stream-ordered reuse would have it.
using Block = std::shared_ptr<void>;

struct Allocation {
  Block block;
  int64_t counted_bytes;

  static void release(void* context) {
    auto* allocation = static_cast<Allocation*>(context);
    device_usage.now -= allocation->counted_bytes;
    delete allocation;
  }
};

class DeviceAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    // Nothing can run backward on a device before it has allocated there.
    AutogradThreads::start_if_forked();
    Device device(c10::kCUDA, current_index);
    if (bytes == 0) {
      return {nullptr, device};
    }
    int64_t counted = (bytes + kGranule - 1) / kGranule * kGranule;
    if (device_usage.now + counted > memory_limit) {
      // The caching allocator gives its blocks back before it gives up, and that waits for the device.
      sync_device("cudaFree");
      ++failed_allocations;
      TORCH_CHECK_WITH(
          OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", counted, " bytes. ",
          device_usage.now.load(), " of ", memory_limit.load(), " are in use.");
    }
    void* data = allocate_as_nan(bytes);
    contexts |= 1 << current_index;
    device_usage.add(counted);
    return {data, new Allocation{Block(data, c10::free_cpu), counted}, Allocation::release, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

 private:
  static constexpr size_t kGranule = 512;
};

class PinnedAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) {
      return {nullptr, Device(c10::kCPU)};
    }
    void* data = allocate_as_nan(bytes);
    // Torch's own allocator rounds pinned blocks up to powers of two.
    size_t counted = std::bit_ceil(bytes);
    Lock lock(mutex_);
    blocks_[data] = counted;
    pinned_usage.add(counted);
    return {data, data, release, Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

  static bool owns(const void* data) {
    Lock lock(mutex_);
    return blocks_.contains(data);
  }

 private:
  static void release(void* data) {
    Lock lock(mutex_);
    pinned_usage.now -= blocks_.extract(data).mapped();
    c10::free_cpu(data);
  }

  static inline std::mutex& mutex_ = *new std::mutex;
  static inline auto& blocks_ = *new std::map<const void*, size_t>;
};

DeviceAllocator device_allocator;
PinnedAllocator pinned_allocator;

Block block_of(const c10::Storage& storage) {
  auto* allocation = storage.data_ptr().cast_context<Allocation>(Allocation::release);
  if (allocation == nullptr) {
    return nullptr;
  }
  return allocation->block;
}

// A CPU tensor over the bytes of a device's tensor. Kernels and collectives work on these.
Tensor host_alias(const Tensor& tensor) {
  InKernel guard;
  auto options = at::TensorOptions(c10::kCPU).dtype(tensor.dtype());
  if (tensor.numel() == 0) {
    return at::empty_strided(tensor.sizes(), tensor.strides(), options);
  }
  // FSDP frees a parameter by shrinking its storage, and a later use of that parameter must fail.
  size_t end = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(end <= tensor.storage().nbytes(), "CUDA error: an illegal memory access was encountered");

  Block block = block_of(tensor.storage());
  char* data = static_cast<char*>(block.get()) + tensor.storage_offset() * tensor.itemsize();
  Tensor alias = at::from_blob(data, tensor.sizes(), tensor.strides(), [block](void*) {}, options);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard guard(storage.device());
  Block before = block_of(storage);
  size_t kept = std::min(bytes, storage.nbytes());
  storage.set_data_ptr_noswap(device_allocator.allocate(bytes));
  storage.set_nbytes(bytes);
  if (kept > 0) {
    launch([before, kept, after = block_of(storage)] { std::memcpy(after.get(), before.get(), kept); });
  }
}

}  // namespace simcuda
