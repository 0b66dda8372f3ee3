#pragma once

#include <torch/types.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/detail/base/format.hpp"
#include "shardopt/detail/libtorch/storage_access.hpp"
#include "shardopt/detail/libtorch/tensors.hpp"
#include "shardopt/model.hpp"

namespace shardopt::detail::libtorch {

/// A module's parameter that keeps its shape, but has values only while it is unsharded. Reading it
/// at another time throws. It is the storage that is pointed elsewhere, and not the tensor, since
/// the views that autograd saved share the storage.
class ShardedParam {
 public:
  /// Frees the values. There is more than one tensor if they are tied.
  ShardedParam(std::vector<torch::Tensor> tensors, const Model& model, ParamId id,
               torch::TensorOptions options)
      : tensors_(std::move(tensors)),
        id_(id),
        name_(model.name(id)),
        frozen_(model.options(id).frozen),
        original_(tensors_.front().options()),
        outside_(
            formatted("shardopt: '{}' was used outside its unit '{}'. Enter the unit with "
                      "so::libtorch::call or within. Go backward with ShardedModule::backward, "
                      "whose options serve a second loss and a second sharded module",
                      name_, model.name(model.unit(id)))),
        storage_(c10::Storage::use_byte_size_t(),
                 static_cast<std::size_t>(model.shape(id).elements()) * options.dtype().itemsize(),
                 c10::DataPtr(nullptr, options.device())) {
    const torch::Tensor empty =
        torch::empty({0}, options).set_(storage_, 0, sizes(model.shape(id)));
    if (!frozen_) {
      absent_gradient_ =
          torch::empty({1}, options).expand({model.shape(id).elements()}).view(empty.sizes());
      forbid_access(absent_gradient_.storage(),
                    formatted("shardopt: the gradient of '{}' is sharded, so clip_grad_norm_ and "
                              "torch::optim cannot reach it. Set max_grad_norm, or call "
                              "ShardedModule::clip_grad_norm",
                              name_));
    }
    for (const torch::Tensor& tensor : tensors_) {
      tensor.set_data(empty);
      tensor.set_requires_grad(!frozen_);
      if (frozen_) continue;
      // Some gradients need no weight, and the optimizer would never see them.
      hooks_.push_back(tensor.register_hook([this](const torch::Tensor& /*gradient*/) {
        if (!takes_gradient_) throw UsageError(outside_);
      }));
    }
    reshard();
  }
  ShardedParam(const ShardedParam&) = delete;
  ShardedParam& operator=(const ShardedParam&) = delete;

  ~ShardedParam() {
    for (std::size_t i = 0; i < hooks_.size(); ++i) {
      tensors_[i].remove_hook(hooks_[i]);
      tensors_[i].mutable_grad().reset();
    }
    forbid_access(storage_, formatted("shardopt: '{}' has no values, since its ShardedModule is "
                                      "gone. Call restore_module first",
                                      name_));
  }

  [[nodiscard]] ParamId id() const { return id_; }
  [[nodiscard]] bool frozen() const { return frozen_; }

  /// `values` must stay until `reshard`.
  void unshard(const void* values, bool takes_gradient) {
    for (const torch::Tensor& tensor : tensors_) {
      if (!tensor.storage().is_alias_of(storage_))
        fail("'{}' was moved or replaced after it was sharded", name_);
      if (frozen_ && tensor.requires_grad())
        fail("'{}' requires a gradient, but was frozen when the model was described", name_);
      tensor.mutable_grad().reset();
    }
    // NOLINTNEXTLINE(*-const-cast): LibTorch has no constant tensors. See require_unwritten.
    allow_access(storage_, const_cast<void*>(values));
    writes_at_unshard_ = writes();
    takes_gradient_ = takes_gradient;
  }

  void require_unwritten() const {
    if (writes() == writes_at_unshard_) return;
    fail("'{}' was written in place, which the optimizer does not see. Use set_weight", name_);
  }

  /// What autograd has left since `unshard`, dense. Undefined if nothing.
  [[nodiscard]] torch::Tensor gradient() const {
    torch::Tensor sum;
    for (const torch::Tensor& tensor : tensors_) {
      if (tensor.grad().defined())
        sum = sum.defined() ? sum + tensor.grad().to_dense() : tensor.grad().to_dense();
    }
    return sum;
  }

  void reshard() {
    for (const torch::Tensor& tensor : tensors_) tensor.mutable_grad() = absent_gradient_;
    takes_gradient_ = false;
    forbid_access(storage_, outside_);
  }

  /// Makes it an ordinary parameter again, of the type and on the device that it came with.
  void fill(const torch::Tensor& values) {
    const torch::Tensor own = values.to(original_, /*non_blocking=*/false, /*copy=*/true);
    for (const torch::Tensor& tensor : tensors_) tensor.set_data(own);
  }

 private:
  [[nodiscard]] std::int64_t writes() const {
    std::int64_t count = 0;
    for (const torch::Tensor& tensor : tensors_) count += tensor._version();
    return count;
  }

  std::vector<torch::Tensor> tensors_;
  ParamId id_;
  std::string name_;
  bool frozen_;
  torch::TensorOptions original_;
  std::string outside_;
  c10::Storage storage_;
  /// Its `grad` outside its unit. Code that would clip or apply it throws, and does not skip it.
  torch::Tensor absent_gradient_;
  std::vector<unsigned> hooks_;
  std::int64_t writes_at_unshard_ = 0;
  bool takes_gradient_ = false;
};

}  // namespace shardopt::detail::libtorch
