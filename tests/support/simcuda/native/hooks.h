// The hooks through which ATen learns that there is a CUDA. It looks for them once, when torch is imported.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>

#include "generators.h"
#include "memory.h"

namespace simcuda {

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}

  void init() const override {}

  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return true;
  }

  bool hasCUDA() const override {
    return true;
  }

  bool hasPrimaryContext(DeviceIndex index) const override {
    return (contexts >> index) & 1;
  }

  int getNumGPUs() const override {
    return device_count();
  }

  DeviceIndex deviceCount() const override {
    return device_count();
  }

  DeviceIndex current_device() const override {
    return current_index;
  }

  DeviceIndex getCurrentDevice() const override {
    return current_index;
  }

  void deviceSynchronize(DeviceIndex) const override {
    sync_device("device");
  }

  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::owns(data);
  }

  at::Allocator* getPinnedMemoryAllocator() const override {
    return &pinned_allocator;
  }

  at::Allocator* getCUDADeviceAllocator() const override {
    return &device_allocator;
  }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }

  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index);
  }
};

at::RegistererCUDAHooksRegistry hooks_registration(
    "CUDAHooks", at::CUDAHooksRegistry(), at::RegistererCUDAHooksRegistry::DefaultCreator<Hooks>);

}  // namespace simcuda
