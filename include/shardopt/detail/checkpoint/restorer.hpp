#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/collective.hpp"
#include "shardopt/detail/checkpoint/model_match.hpp"
#include "shardopt/detail/checkpoint/reader.hpp"
#include "shardopt/detail/checkpoint/saved_buffers.hpp"

namespace shardopt::detail::checkpoint {

/// One rank's share of loading a checkpoint. Call its members in order. Nothing changes before
/// `load`.
class Restorer {
 public:
  /// Throws FileError if the checkpoint is of another model or rule.
  Restorer(StateDict& state, Path folder, Manifest manifest, const ResumeOptions& options)
      : state_(state),
        folder_(std::move(folder)),
        manifest_(std::move(manifest)),
        match_(list_params(state.context.model), manifest_, options),
        files_(folder_, manifest_),
        reader_(files_),
        copier_(state.context.device()),
        states_(manifest_.files.size() / static_cast<std::size_t>(manifest_.parts)),
        module_(state.buffers.lock()),
        allow_missing_(options.allow_missing) {
    match_.mismatches.throw_if_any(formatted(
        "'{}' is a checkpoint of another model. To load what both have, pass .allow_missing, and "
        "name in .skip the parameters whose shape has changed",
        folder_.string()));
    for (std::size_t param = 0; param < match_.saved.size(); ++param) {
      if (match_.saved[param] != nullptr) want(param, *match_.saved[param]);
    }
    for (std::size_t file = 0; file < states_.size(); ++file) {
      if (reader_of(file) == state.context.rank) want_state(file);
    }
  }
  Restorer(const Restorer&) = delete;
  Restorer& operator=(const Restorer&) = delete;

  /// Throws FileError if the checkpoint is damaged.
  void verify() {
    // A rank past those that saved takes the buffers of an earlier one.
    const std::size_t own = static_cast<std::size_t>(state_.context.rank) % states_.size();
    if (module_) buffers_ = read_buffers(files_.open(own));
    for (std::size_t file = 0; file < states_.size(); ++file) {
      if (reader_of(file) != state_.context.rank) continue;
      require_size(*files_.file(file), manifest_.files[file]);
      reader_.want_arrays_verified(file);
      states_[file].reserve(static_cast<std::size_t>(manifest_.files[file].state_bytes));
    }
    reader_.verify();
  }

  /// Throws FileError if its values do not fit this job.
  void require_fit() {
    if (module_) require_same_buffers();
    Reader weights(files_);
    WeightCheck check = state_.weight_check();
    for (std::size_t param = 0; param < match_.saved.size(); ++param) {
      const DType type = state_.context.layout.segment_of(param).type;
      const bool may_not_fit =
          type == DType::fp16 && (manifest_.precision != type || manifest_.version > 2);
      if (match_.saved[param] == nullptr || !may_not_fit) continue;
      weights.want_values(manifest_.weight(*match_.saved[param]), state_.elements(param),
                          [&, param](const Values& values) {
                            if (const std::string fault = check(param, values); !fault.empty())
                              fail<FileError>("from '{}', {}", folder_.string(), fault);
                          });
    }
    weights.load();
  }

  /// Collective.
  Resumed load(const Call& call) {
    Resumed resumed{.step = manifest_.step,
                    .folder = folder_,
                    .missing = match_.missing,
                    .unused = match_.unused};
    state_.context.group().failing_together([&] {
      reader_.load();
      if (module_) module_->write(buffers_);
      for (std::size_t param = 0; param < match_.saved.size(); ++param) {
        if (!state_.is_frozen(param) && !has_moments(param)) start_training(param);
      }
    });
    state_.publish(call);
    for (std::size_t param = 0; param < match_.saved.size(); ++param) {
      const SavedParam* saved = match_.saved[param];
      if (saved == nullptr) continue;
      const Model& model = state_.context.model;
      saved->is_left_out() ? resumed.left_out.push_back(model.name(model.params()[param]))
                           : state_.mark_set(param);
    }
    restore_counts();
    for (std::size_t file = 0; file < states_.size(); ++file) {
      if (manifest_.files[file].state_bytes == 0) continue;
      states_[file] =
          broadcast_text(state_.context.group(), call, std::move(states_[file]), reader_of(file));
    }
    resumed.state = std::move(states_);
    history_of(state_)->note_resumed(manifest_.order.sequence);
    return resumed;
  }

 private:
  [[nodiscard]] int reader_of(std::size_t file) const {
    return static_cast<int>(file) % state_.context.world_size;
  }

  /// Whether the parameter is trained, and was when it was saved.
  [[nodiscard]] bool has_moments(std::size_t param) const {
    const SavedParam* saved = match_.saved[param];
    return !state_.is_frozen(param) && saved != nullptr && !saved->frozen;
  }

  void want(std::size_t param, const SavedParam& saved) {
    const Range elements = state_.elements(param);
    bool has_own_ema = has_moments(param) && manifest_.has_ema && state_.context.has_ema();
    if (has_moments(param)) {
      const SavedRule& rule = manifest_.rules[saved.rule];
      std::vector<SlotArray> unread = rule.slots;
      for (const Slot::Array* array : moment_arrays(state_, param)) {
        const auto found = std::ranges::find(unread, static_cast<const SlotArray&>(*array));
        if (rule.name != state_.rule(param) || found == unread.end()) {
          fail<FileError>(
              "'{}' has the moments of the rule {}, not those of this optimizer's {}, for '{}'. To "
              "take only its weights, give it to load_weights",
              folder_.string(), shortened(rule.name), state_.rule(param), shortened(saved.name));
        }
        if (manifest_.version == 1 && array->name == slot::ema) has_own_ema = false;
        found->span = 0;  // Two moments may have one name.
        want(param, manifest_.moment(saved, static_cast<std::size_t>(found - unread.begin())),
             *array);
      }
    }
    if (has_own_ema) {
      want(param, manifest_.weight(saved, true),
           state_.slots(param)[Slot::Role::ema].arrays.front());
    }
    reader_.want_values(manifest_.weight(saved), elements, [=, this](const Values& values) {
      state_.assign(copier_, param, values, !has_own_ema);
    });
  }

  void want(std::size_t param, const StoredArray& stored, const Slot::Array& array) {
    reader_.want(stored, state_.elements(param),
                 [param, &array, this](std::int64_t first, std::span<const std::byte> bytes) {
                   copier_.copy(state_.slots(param).address(array, param, first * array.span),
                                bytes.data(), std::ssize(bytes));
                 });
  }

  void want_state(std::size_t file) {
    const Piece all{file, {0, manifest_.files[file].state_bytes}};
    reader_.want({std::string(state_tensor), "U8", {&all, 1}}, all.elements,
                 [file, this](std::int64_t /*first*/, std::span<const std::byte> bytes) {
                   states_[file].append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
                 });
  }

  /// Drops those that `allow_missing` passes over.
  void require_same_buffers() {
    Mismatches mismatches;
    const auto differs = [&](const std::string& name, std::string_view how) {
      if (!allow_missing_) mismatches.add(formatted("'{}' {}", shortened(name), how));
    };
    BufferMap fitting;
    for (const auto& [name, own] : module_->read()) {
      auto saved = buffers_.extract(name);
      // Before format 3, no parameter was saved as a buffer.
      if (!saved) {
        if (!own.is_parameter || manifest_.version > 2) differs(name, "is not in the checkpoint");
      } else if (saved.mapped().shape != own.shape || saved.mapped().dtype != own.dtype) {
        differs(name, "was saved with another shape or type");
      } else {
        fitting.insert(std::move(saved));
        continue;
      }
      match_.missing.push_back(name);
    }
    for (const auto& [name, saved] : std::exchange(buffers_, std::move(fitting))) {
      differs(name, "is not in the module");
      match_.unused.push_back(name);
    }
    mismatches.throw_if_any(
        formatted("the buffers differ from those in '{}'. To load the others, pass .allow_missing",
                  folder_.string()));
  }

  /// The moments start at 0, and the EMA from the master weight.
  void start_training(std::size_t param) {
    const Range elements = state_.elements(param);
    if (elements.empty()) return;
    const SlotTable& slots = state_.slots(param);
    for (const Slot::Array* array : moment_arrays(state_, param))
      copier_.zero(slots.address(*array, param, elements.begin), array->bytes(elements.size()));
    if (!state_.context.has_ema()) return;
    const ChunkFunction read_master = state_.reader(slots[Slot::Role::master], param);
    for_each_chunk(elements, [&](std::int64_t first, std::span<float> values) {
      read_master(first, values);
      copier_.store(slots.local(slots[Slot::Role::ema].arrays.front(), param),
                    Values::of(first, values));
    });
  }

  void restore_counts() const {
    StepCounts& counts = state_.counts;
    counts.applied = manifest_.step;
    counts.skips = manifest_.skips;
    counts.averaged = state_.context.has_ema() ? manifest_.ema_steps : 0;
    for (std::size_t param = 0; param < match_.saved.size(); ++param)
      counts.by_param[param] = has_moments(param) ? match_.saved[param]->steps : 0;
    if (!counts.loss_scale) return;
    const LossScaleOptions& options = state_.context.options.loss_scale;
    DynamicLossScale& scale = *counts.loss_scale;
    scale = manifest_.loss_scale.value_or(DynamicLossScale{options.initial, options.hysteresis});
    scale.scale = std::max(scale.scale, options.minimum);
    scale.overflows_left = std::min(scale.overflows_left, options.hysteresis);
  }

  StateDict& state_;
  Path folder_;
  Manifest manifest_;
  ModelMatch match_;
  FileSet files_;
  Reader reader_;
  HostCopier copier_;
  std::vector<std::string> states_;
  std::shared_ptr<ModuleBuffers> module_;
  BufferMap buffers_;
  bool allow_missing_;
};

}  // namespace shardopt::detail::checkpoint
