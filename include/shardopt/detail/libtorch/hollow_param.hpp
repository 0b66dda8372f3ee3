#pragma once

#include <torch/types.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "shardopt/detail/formatted.hpp"
#include "shardopt/detail/libtorch/tensors.hpp"
#include "shardopt/model.hpp"

namespace shardopt::detail::libtorch {

/// A module's parameter that keeps its shape, but has values only while it is lent some. Reading it
/// at another time throws. It is the storage that is pointed elsewhere, and not the tensor, since
/// the views that autograd saved share the storage.
class HollowParam {
 public:
  /// Frees the tensor's values.
  HollowParam(torch::Tensor tensor, const Model& model, ParamId id, torch::TensorOptions options)
      : tensor_(std::move(tensor)),
        id_(id),
        name_(model.name(id)),
        frozen_(model.options(id).frozen),
        original_(tensor_.options()),
        outside_(formatted("shardopt: '{}' was used outside its unit '{}'. Reach the unit through "
                           "so::libtorch::call or within, and go backward with Sharded::backward",
                           name_, model.name(model.unit(id)))),
        storage_(c10::Storage::use_byte_size_t(),
                 static_cast<std::size_t>(tensor_.numel()) * options.dtype().itemsize(),
                 c10::DataPtr(nullptr, options.device())) {
    tensor_.mutable_grad().reset();
    tensor_.set_data(torch::empty({0}, options).set_(storage_, 0, sizes(model.shape(id))));
    withdraw();
    tensor_.set_requires_grad(!frozen_);
    if (frozen_) return;
    // Some gradients need no weight, and the optimizer would never see them.
    hook_ = tensor_.register_hook([this](const torch::Tensor& /*gradient*/) {
      if (!takes_gradient_) throw UsageError(outside_);
    });
  }
  HollowParam(const HollowParam&) = delete;
  HollowParam& operator=(const HollowParam&) = delete;

  ~HollowParam() {
    if (hook_) tensor_.remove_hook(*hook_);
    forbid(formatted("shardopt: '{}' has no values, since its Sharded is gone. Call unshard first",
                     name_));
  }

  [[nodiscard]] ParamId id() const { return id_; }
  [[nodiscard]] bool frozen() const { return frozen_; }

  /// `values` must stay until `withdraw`.
  void lend(const void* values, bool takes_gradient) {
    if (!tensor_.storage().is_alias_of(storage_))
      fail("'{}' was moved or replaced after it was sharded", name_);
    if (frozen_ && tensor_.requires_grad())
      fail("'{}' requires a gradient, but was frozen when the model was described", name_);
    storage_.unsafeGetStorageImpl()->clear_data_ptr_access_error_msg_();
    // NOLINTNEXTLINE(*-const-cast): LibTorch has no constant tensors. See require_unwritten.
    storage_.set_data_ptr_noswap({const_cast<void*>(values), storage_.device()});
    version_ = tensor_._version();
    takes_gradient_ = takes_gradient;
  }

  void require_unwritten() const {
    if (tensor_._version() == version_) return;
    fail("'{}' was written in place, which the optimizer does not see. Use set_weight", name_);
  }

  /// What autograd has left since `lend`. Undefined if nothing.
  [[nodiscard]] const torch::Tensor& gradient() const { return tensor_.grad(); }

  void withdraw() {
    tensor_.mutable_grad().reset();
    takes_gradient_ = false;
    forbid(outside_);
  }

  /// Makes it an ordinary parameter again, of the type and on the device that it came with.
  void fill(const torch::Tensor& values) {
    tensor_.set_data(values.to(original_, /*non_blocking=*/false, /*copy=*/true));
  }

 private:
  void forbid(const std::string& message) {
    storage_.set_data_ptr_noswap({nullptr, storage_.device()});
    storage_.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
  }

  torch::Tensor tensor_;
  ParamId id_;
  std::string name_;
  bool frozen_;
  torch::TensorOptions original_;
  std::string outside_;
  c10::Storage storage_;
  std::optional<unsigned> hook_;
  std::int64_t version_ = 0;
  bool takes_gradient_ = false;
};

}  // namespace shardopt::detail::libtorch
