// The device's order of work. All devices and streams of a process are one queue with one thread.
#pragma once

#include <ATen/ATen.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace simcuda {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using Lock = std::unique_lock<std::mutex>;
using Task = std::function<void()>;
using Tensors = std::vector<Tensor>;

// While it lives, operators run below autograd, autocast and any Python mode, as a kernel's own work does.
struct InKernel {
  c10::impl::ForceDispatchKeyGuard keys{
      DispatchKeySet(DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
  c10::AutoGradMode grad_mode{false};
};

// One mutex guards the progress of all queues and collectives, since the host may wait for several at once.
// Globals that threads use are never destroyed, because those threads still run while the process exits.
std::mutex& progress_mutex = *new std::mutex;
std::condition_variable& progress_changed = *new std::condition_variable;
std::string& first_kernel_error = *new std::string;
int64_t collectives_in_flight = 0;

// Both functions call their argument with the mutex held.
void wait_until(const std::function<bool()>& is_done) {
  Lock lock(progress_mutex);
  progress_changed.wait(lock, is_done);
}

void change_progress(const Task& change) {
  Lock lock(progress_mutex);
  change();
  progress_changed.notify_all();
}

void wait_forever() {
  wait_until([] { return false; });
}

// Runs tasks in order. A ticket is the number of tasks that had been pushed when it was taken.
class Queue {
 public:
  void push(Task task) {
    Lock lock(progress_mutex);
    progress_changed.wait(lock, [this] { return pushed_ - done_ < kDepth; });
    if (pushed_ == 0) {
      // The thread starts this late so that a process which has only loaded the device can still fork.
      std::thread([this] { work(); }).detach();
    }
    tasks_.push_back(std::move(task));
    ++pushed_;
    progress_changed.notify_all();
  }

  int64_t ticket() const {
    Lock lock(progress_mutex);
    return pushed_;
  }

  bool has_reached(int64_t ticket) const {
    Lock lock(progress_mutex);
    return done_ >= ticket;
  }

  bool is_idle() const {
    return has_reached(ticket());
  }

  void wait_for(int64_t ticket) const {
    wait_until([&] { return done_ >= ticket; });
  }

 private:
  // The driver too blocks a host that is about this many launches ahead.
  static constexpr int64_t kDepth = 1024;

  Task pop() {
    Lock lock(progress_mutex);
    progress_changed.wait(lock, [this] { return !tasks_.empty(); });
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  void work() {
    InKernel guard;
    while (true) {
      try {
        pop()();
      } catch (const std::exception& error) {
        Lock lock(progress_mutex);
        if (first_kernel_error.empty()) {
          first_kernel_error = error.what();
        }
      }
      change_progress([this] { ++done_; });
    }
  }

  std::deque<Task> tasks_;
  int64_t pushed_ = 0;
  int64_t done_ = 0;
};

Queue& stream = *new Queue;
std::atomic<int64_t> launches{0};
auto& on_sync = *new std::function<void(std::string)>;

// Runs the kernel at once if nothing is queued, which is faster and which the host cannot tell apart.
void launch(Task kernel) {
  ++launches;
  if (stream.is_idle()) {
    InKernel guard;
    kernel();
  } else {
    stream.push(std::move(kernel));
  }
}

// A device's assert is sticky: every later wait raises it again.
void raise_kernel_error() {
  Lock lock(progress_mutex);
  TORCH_CHECK(first_kernel_error.empty(), "CUDA error: device-side assert triggered: ", first_kernel_error);
}

void sync_ticket(const std::string& reason, int64_t ticket) {
  if (on_sync) {
    on_sync(reason);
  }
  stream.wait_for(ticket);
  raise_kernel_error();
}

void sync_stream(const std::string& reason) {
  sync_ticket(reason, stream.ticket());
}

// Unlike a stream, the whole device includes the collectives that nothing has waited for.
void sync_device(const std::string& reason) {
  sync_stream(reason);
  wait_until([] { return collectives_in_flight == 0; });
  raise_kernel_error();
}

}  // namespace simcuda
