// The "nccl" backend of c10d.
#pragma once

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "communicator.h"

namespace simcuda {

class Work : public c10d::Work {
 public:
  Work(std::shared_ptr<Completion> completion, const Collective& collective)
      : completion_(std::move(completion)), inputs_(collective.inputs), outputs_(collective.outputs) {}

  bool blocks_the_host = false;

  bool isCompleted() override {
    return completion_->has_ended();
  }

  // Makes the stream wait, and not the host.
  void synchronize() override {
    if (!completion_->has_ended()) {
      stream.push([completion = completion_] { wait_until([&] { return completion->has_ended(); }); });
    }
    inputs_.clear();
  }

  bool wait(std::chrono::milliseconds) override {
    synchronize();
    if (blocks_the_host) {
      sync_stream("barrier");
    }
    return true;
  }

  Tensors result() override {
    return outputs_;
  }

  // The future is complete at once, and what its callbacks launch is queued behind the collective.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    synchronize();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    future->markCompleted(outputs_);
    return future;
  }

 private:
  std::shared_ptr<Completion> completion_;
  Tensors inputs_;  // As under NCCL, their memory stays in use until the work has been waited for.
  Tensors outputs_;
};

Tensor reduce_rows(const Tensor& rows, const c10d::ReduceOp& reduction) {
  switch (reduction.op_) {
    case c10d::ReduceOp::SUM:
      return rows.sum(0, false, rows.scalar_type());
    case c10d::ReduceOp::AVG:
      return rows.sum(0).div(rows.size(0));
    case c10d::ReduceOp::MAX:
      return rows.amax(0);
    case c10d::ReduceOp::MIN:
      return rows.amin(0);
    case c10d::ReduceOp::PRODUCT:
      return rows.prod(0);
    default:
      TORCH_CHECK(false, "The simulated NCCL has no such reduction.");
  }
}

class Nccl : public c10d::Backend {
 public:
  using WorkPointer = c10::intrusive_ptr<c10d::Work>;
  using Lists = std::vector<Tensors>;

  // The Flight Recorder knows the gloo group beneath a backend by this description.
  static constexpr const char* kTransport = "simulated NCCL's transport";

  explicit Nccl(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), communicator_(*new Communicator(gloo)) {
    gloo->setGroupDesc(kTransport);
  }

  const std::string getBackendName() const override {
    return "nccl";
  }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    return options_;
  }

  void setSequenceNumberForGroup() override {}

  uint64_t getSequenceNumberForGroup() override {
    return 0;
  }

  void abort() override {
    communicator_.abort();
  }

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    require_dense(tensors);
    return issue({Kind::AllReduce, tensors, tensors, reduced(options.reduceOp)}, options.asyncOp);
  }

  WorkPointer allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    require_dense(tensors);
    Tensors outputs;
    if (options.rootRank == rank_) {
      outputs = tensors;
    }
    return issue({Kind::Reduce, tensors, outputs, reduced(options.reduceOp)}, options.asyncOp);
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    require_dense(tensors);
    return issue({Kind::Broadcast, tensors, tensors, row_of(options.rootRank)}, options.asyncOp);
  }

  // NCCL copies these outputs from a flat buffer, so they may have any strides.
  WorkPointer allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return issue({Kind::AllGather, inputs, outputs[0], all_rows}, options.asyncOp);
  }

  WorkPointer _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    require_dense({input, output});
    TORCH_CHECK_WITH(
        ValueError, output.numel() == input.numel() * size_ && output.dtype() == input.dtype(),
        "output tensor size must be equal to world_size times input tensor size");
    return issue({Kind::AllGather, {input}, {output}, all_rows}, options.asyncOp);
  }

  // A group's collectives finish in order, so the last one's work stands for all.
  WorkPointer allgather_into_tensor_coalesced(
      Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    WorkPointer last;
    for (size_t i = 0; i < inputs.size(); ++i) {
      last = _allgather_base(outputs[i], inputs[i], options);
    }
    return last;
  }

  WorkPointer gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    require_dense(inputs);
    Tensors own_outputs;
    if (options.rootRank == rank_) {
      own_outputs = outputs[0];
    }
    return issue({Kind::Gather, inputs, own_outputs, all_rows}, options.asyncOp);
  }

  WorkPointer scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    require_dense(outputs);
    // Every rank must send as many bytes as the root, although only the root's are read.
    Tensors sent(size_, outputs[0]);
    if (options.rootRank == rank_) {
      sent = inputs[0];
    }
    return issue({Kind::Scatter, sent, outputs, own_share(row_of(options.rootRank))}, options.asyncOp);
  }

  WorkPointer reduce_scatter(
      Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) override {
    require_dense(outputs);
    require_dense(inputs[0]);
    Combine combine = own_share(reduced(options.reduceOp));
    return issue({Kind::ReduceScatter, inputs[0], outputs, combine}, options.asyncOp);
  }

  WorkPointer _reduce_scatter_base(
      Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Lists inputs{{input}};
    return reduce_scatter(outputs, inputs, options);
  }

  WorkPointer reduce_scatter_tensor_coalesced(
      Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) override {
    WorkPointer last;
    for (size_t i = 0; i < inputs.size(); ++i) {
      last = _reduce_scatter_base(outputs[i], inputs[i], options);
    }
    return last;
  }

  // NCCL's barrier is a reduction of one float, so a peer's reduction of four bytes matches it.
  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    Tensor token = at::zeros({1}, at::TensorOptions(c10::kCUDA).dtype(at::kFloat));
    auto work = start({Kind::AllReduce, {token}, {token}, row_of(0)});
    work->blocks_the_host = true;
    return hand_over(work, options.asyncOp);
  }

 private:
  using Combine = std::function<Tensor(Tensor)>;

  static Tensor all_rows(Tensor rows) {
    return rows;
  }

  static Combine row_of(int64_t rank) {
    return [rank](Tensor rows) { return rows[rank]; };
  }

  static Combine reduced(c10d::ReduceOp reduction) {
    return [reduction](Tensor rows) { return reduce_rows(rows, reduction); };
  }

  Combine own_share(Combine whole) const {
    return [whole, rank = rank_, size = size_](Tensor rows) {
      return whole(rows).view({size, rows.size(1) / size})[rank];
    };
  }

  static void require_dense(const Tensors& tensors) {
    for (const Tensor& tensor : tensors) {
      TORCH_CHECK_WITH(ValueError, tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
    }
  }

  static Tensors host_aliases(const Tensors& tensors) {
    Tensors aliases;
    for (const Tensor& tensor : tensors) {
      TORCH_CHECK_WITH(ValueError, tensor.is_cuda() && !tensor.is_sparse(), "Tensors must be CUDA and dense");
      aliases.push_back(host_alias(tensor));
    }
    return aliases;
  }

  c10::intrusive_ptr<Work> start(const Collective& collective) {
    Collective on_host = collective;
    on_host.inputs = host_aliases(collective.inputs);
    on_host.outputs = host_aliases(collective.outputs);
    return c10::make_intrusive<Work>(communicator_.issue(on_host), collective);
  }

  // With `async_op=False`, NCCL runs on the current stream and returns no work.
  static WorkPointer hand_over(WorkPointer work, bool is_async) {
    if (is_async) {
      return work;
    }
    work->wait(kNoTimeout);
    return nullptr;
  }

  WorkPointer issue(const Collective& collective, bool is_async) {
    return hand_over(start(collective), is_async);
  }

  Communicator& communicator_;  // It is never destroyed, because its thread may be stuck for good.
  c10::intrusive_ptr<Options> options_ = c10::make_intrusive<Options>("nccl");
};

// DDP's logger refuses a device that has no timer.
struct IdleTimer : c10d::Timer {
  explicit IdleTimer(Device) {}

  std::optional<int64_t> measureDifference(Event, Event) override {
    return 0;
  }
};

}  // namespace simcuda

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, simcuda::IdleTimer)
}  // namespace c10d
