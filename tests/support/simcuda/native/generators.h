// Each device's random numbers. As with CUDA's Philox, the state is a seed and an offset, in 16 bytes.
#pragma once

#include <ATen/core/Generator.h>

#include "devices.h"

namespace simcuda {

class DeviceGenerator : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(DeviceIndex index)
      : GeneratorImpl(Device(c10::kCUDA, index), DispatchKeySet(DispatchKey::CUDA)) {}

  // Advances the offset, and returns the seed of the CPU generator that one kernel draws from.
  uint64_t next_kernel_seed() {
    state_.offset += 4;
    // The CPU generator uses only 32 bits of a seed, so both numbers are mixed into those.
    return (state_.seed * 0x9E3779B97F4A7C15 + state_.offset * 0xBF58476D1CE4E5B9) >> 32;
  }

  uint64_t current_seed() const override {
    return state_.seed;
  }

  void set_current_seed(uint64_t seed) override {
    state_ = {seed, 0};
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_.seed;
  }

  uint64_t get_offset() const override {
    return state_.offset;
  }

  void set_offset(uint64_t offset) override {
    state_.offset = offset;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof(State));
  }

 private:
  struct State {
    uint64_t seed;
    uint64_t offset;
  };

  DeviceGenerator* clone_impl() const override {
    auto* clone = new DeviceGenerator(device().index());
    clone->state_ = state_;
    return clone;
  }

  State state_{c10::default_rng_seed_val, 0};
};

const at::Generator& default_generator(DeviceIndex index) {
  static const auto& generators = *[] {
    auto* made = new std::vector<at::Generator>;
    for (DeviceIndex each = 0; each < kMostDevices; ++each) {
      made->push_back(at::make_generator<DeviceGenerator>(each));
    }
    return made;
  }();
  return generators.at(with_index(Device(c10::kCUDA, index)).index());
}

}  // namespace simcuda
