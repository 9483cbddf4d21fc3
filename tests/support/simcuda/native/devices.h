// Which devices there are, and how torch selects them, their streams and their events.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/autograd/engine.h>
#include <unistd.h>

#include "queue.h"

namespace simcuda {

using c10::Device;
using c10::DeviceIndex;

constexpr DeviceIndex kMostDevices = 8;
thread_local DeviceIndex current_index = 0;

DeviceIndex device_count() {
  const char* wanted = std::getenv("SIMCUDA_DEVICES");
  if (wanted == nullptr) {
    return kMostDevices;
  }
  return std::clamp<int>(std::atoi(wanted), 0, kMostDevices);
}

// A device with no index stands for the thread's current one.
Device with_index(Device device) {
  if (device.index() < 0) {
    return Device(c10::kCUDA, current_index);
  }
  return Device(c10::kCUDA, device.index());
}

// Autograd starts a thread for each device in its first backward, and then refuses to work in a fork.
// So a process that will fork makes its first backward with the devices hidden, and each fork starts them.
class AutogradThreads {
 public:
  static inline bool are_devices_hidden = false;

  static void leave_to_forks(const Task& backward) {
    are_devices_hidden = true;
    backward();
    are_devices_hidden = false;
    parent_ = getpid();
  }

  static void start_if_forked() {
    if (parent_ != 0 && parent_ != getpid() && parent_.exchange(0) != 0) {
      auto start = &OpenEngine::start_device_threads;
      (torch::autograd::Engine::get_default_engine().*start)();
    }
  }

 private:
  struct OpenEngine : torch::autograd::Engine {
    using Engine::start_device_threads;
  };
  static inline std::atomic<pid_t> parent_{0};
};

class DeviceGuardImpl : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override {
    return c10::kCUDA;
  }

  DeviceIndex deviceCount() const noexcept override {
    if (AutogradThreads::are_devices_hidden) {
      return 0;
    }
    return device_count();
  }

  Device getDevice() const override {
    return Device(c10::kCUDA, current_index);
  }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    current_index = with_index(device).index();
  }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  void synchronizeDevice(DeviceIndex) const override {
    sync_device("device");
  }

  // A stream is only a name, since all are one queue.

  c10::Stream getStream(Device device) const override {
    return named(device, current_streams_[with_index(device).index()]);
  }

  c10::Stream getDefaultStream(Device device) const override {
    return named(device, 0);
  }

  c10::Stream getNewStream(Device device, int) const override {
    return named(device, ++last_stream_);
  }

  c10::Stream getStreamFromGlobalPool(Device device, bool) const override {
    return named(device, ++last_stream_);
  }

  c10::Stream exchangeStream(c10::Stream next) const override {
    return named(next.device(), std::exchange(current_streams_[next.device_index()], next.id()));
  }

  bool queryStream(const c10::Stream&) const override {
    return stream.is_idle();
  }

  void synchronizeStream(const c10::Stream&) const override {
    sync_stream("stream");
  }

  // An event's handle is its ticket plus one, because a null handle means that it was never recorded.

  void record(void** event, const c10::Stream&, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(stream.ticket() + 1);
  }

  void block(void*, const c10::Stream&) const override {}

  bool queryEvent(void* event) const override {
    return stream.has_reached(ticket_of(event));
  }

  void synchronizeEvent(void* event) const override {
    sync_ticket("event", ticket_of(event));
  }

  // DeepSpeed's timers divide by it, so it is not zero.
  double elapsedTime(void*, void*, DeviceIndex) const override {
    return 1;
  }

 private:
  static c10::Stream named(Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, with_index(device), id);
  }

  static int64_t ticket_of(void* event) {
    return reinterpret_cast<int64_t>(event) - 1;
  }

  static inline thread_local c10::StreamId current_streams_[kMostDevices] = {};
  static inline std::atomic<c10::StreamId> last_stream_{0};
};

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuardImpl);

}  // namespace simcuda
