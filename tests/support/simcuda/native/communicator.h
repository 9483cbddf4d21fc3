// The life of a collective under NCCL: it is issued at once, runs in its turn, and raises nothing if it cannot.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "memory.h"

namespace simcuda {

// Real collectives that differ hang or finish with garbage, depending on their sizes and algorithms.
std::atomic<bool> mismatches_finish{false};

enum class Kind : int64_t { AllReduce, Reduce, Broadcast, AllGather, Gather, Scatter, ReduceScatter };

// Every collective gathers all ranks' inputs, and then computes this rank's outputs from them.
struct Collective {
  Kind kind;
  Tensors inputs;
  Tensors outputs;
  std::function<Tensor(Tensor)> combine;  // It is given a row for each rank.
};

// Whether one collective has ended, by finishing or by an abort.
class Completion {
 public:
  Completion() {
    change_progress([] { ++collectives_in_flight; });
  }

  void end() {
    change_progress([this] {
      if (!has_ended_) {
        has_ended_ = true;
        --collectives_in_flight;
      }
    });
  }

  bool has_ended() const {
    return has_ended_;
  }

 private:
  std::atomic<bool> has_ended_{false};
};

// Runs one group's collectives over gloo, on a thread of its own, so that groups do not wait for each other.
class Communicator {
 public:
  explicit Communicator(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  // The collective's tensors are host aliases. It starts when the device has come to it.
  std::shared_ptr<Completion> issue(Collective collective) {
    TORCH_CHECK_WITH(
        DistBackendError, !is_aborted_, "NCCL communicator was aborted on rank ", gloo_->getRank(), ".");
    connect();
    auto completion = std::make_shared<Completion>();
    {
      Lock lock(mutex_);
      std::erase_if(unfinished_, [](const auto& each) { return each->has_ended(); });
      unfinished_.push_back(completion);
    }
    if (is_aborted_) {
      // Another thread's abort has come in between, and may have missed this collective.
      completion->end();
    }
    launch([this, collective, completion] {
      queue_.push([this, collective, completion] {
        if (!is_aborted_ && run(collective)) {
          completion->end();
        }
      });
    });
    return completion;
  }

  // Releases this group's collectives with their outputs unfinished. Freeing a real communicator then waits
  // for the device, so it does not return while the stream is stuck in another group's collective.
  void abort() {
    is_aborted_ = true;
    {
      Lock lock(mutex_);
      for (const auto& each : unfinished_) {
        each->end();
      }
    }
    stream.wait_for(stream.ticket());
  }

 private:
  // A communicator is made in its group's first collective, on the host, where no abort can release it.
  void connect() {
    if (!is_connected_.exchange(true)) {
      InKernel guard;
      gather_rows(at::zeros({1}));
    }
  }

  Tensor gather_rows(const Tensor& own) {
    Tensor rows = at::empty({gloo_->getSize(), own.numel()}, own.options());
    if (own.numel() == 0) {
      return rows;
    }
    // As bytes, since gloo does not know every dtype.
    Tensor from = own.view(at::kByte);
    Tensor to = rows.view({-1}).view(at::kByte);
    try {
      gloo_->_allgather_base(to, from)->wait();
    } catch (const std::exception&) {
      // A peer has died, and NCCL would not notice.
      wait_forever();
    }
    return rows;
  }

  // Returns whether the collective has finished.
  bool run(const Collective& collective) {
    Tensors pieces;
    for (const Tensor& input : collective.inputs) {
      pieces.push_back(input.reshape({-1}));
    }
    Tensor own = at::cat(pieces);

    // Dtypes, reductions and roots are not compared: ranks that differ only in those get garbage.
    Tensor headers = gather_rows(at::tensor({int64_t(collective.kind), int64_t(own.nbytes())}));
    if (!headers.eq(headers[0]).all().item<bool>()) {
      if (!mismatches_finish) {
        wait_forever();
      }
      return true;
    }
    Tensor rows = gather_rows(own);
    if (is_aborted_) {
      return false;
    }

    Tensor values = collective.combine(rows).reshape({-1});
    int64_t start = 0;
    for (const Tensor& output : collective.outputs) {
      output.copy_(values.narrow(0, start, output.numel()).view(output.sizes()));
      start += output.numel();
    }
    return true;
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  Queue queue_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Completion>> unfinished_;
  std::atomic<bool> is_connected_{false};
  std::atomic<bool> is_aborted_{false};
};

}  // namespace simcuda
