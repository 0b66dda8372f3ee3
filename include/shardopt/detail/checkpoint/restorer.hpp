#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/loader.hpp"

namespace shardopt::detail::checkpoint {

/// A Loader of a checkpoint, with what only those have: the counts, and the trainer's own bytes.
class Restorer {
 public:
  /// Throws FileError if the checkpoint is of another model or rule.
  Restorer(StateDict& state, Path folder, Manifest manifest, const ResumeOptions& options)
      : state_(state),
        folder_(std::move(folder)),
        manifest_(std::move(manifest)),
        files_(folder_, manifest_),
        states_(manifest_.files.size() / static_cast<std::size_t>(manifest_.parts)),
        loader_(
            state, source(), {{.allow_missing = options.allow_missing}, options.skip},
            formatted("'{}' is a checkpoint of another model. To load what both have, pass "
                      ".allow_missing, and name in .skip the parameters whose shape has changed",
                      folder_.string())) {}
  Restorer(const Restorer&) = delete;
  Restorer& operator=(const Restorer&) = delete;

  /// Throws FileError if the checkpoint is damaged.
  void verify() {
    Reader reader(&files_);
    for (std::size_t file = 0; file < states_.size(); ++file) {
      if (reader_of(file) != state_.context.rank) continue;
      require_size(*files_.file(file), manifest_.files[file]);
      reader.want_arrays_verified(file);
      const Piece all{file, {0, manifest_.files[file].state_bytes}};
      states_[file].reserve(static_cast<std::size_t>(all.elements.size()));
      reader.want({std::string(state_tensor), "U8", {&all, 1}}, all.elements,
                  [file, this](std::int64_t /*first*/, std::span<const std::byte> bytes) {
                    states_[file].append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
                  });
    }
    loader_.verify(std::move(reader));
  }

  void require_fit() const { loader_.require_fit(); }

  /// Collective, once. What `load` will have done.
  Resumed result(const Call& call) {
    Resumed resumed{.step = manifest_.step,
                    .folder = folder_,
                    .missing = joined(loader_.match().missing, loader_.missing_buffers),
                    .unused = joined(loader_.match().unused, loader_.unused_buffers),
                    .parts = manifest_.parts * manifest_.joined};
    const Model& model = state_.context.model;
    for (const ParamId param : model.params()) {
      const SourceParam* saved = loader_.source_of(param.index());
      if (saved != nullptr && !saved->weight) resumed.left_out.push_back(model.name(param));
    }
    for (std::size_t file = 0; file < states_.size(); ++file) {
      if (manifest_.files[file].state_bytes == 0) continue;
      states_[file] =
          broadcast_text(state_.context.group(), call, std::move(states_[file]), reader_of(file));
    }
    resumed.state = std::move(states_);
    return resumed;
  }

  /// Collective.
  void load(const Call& call) {
    loader_.load(call);
    restore_counts();
    history_of(state_)->note_resumed(manifest_.order.sequence, state_.context.group().announced());
  }

 private:
  static std::vector<std::string> joined(std::vector<std::string> names,
                                         const std::vector<std::string>& more) {
    names.insert(names.end(), more.begin(), more.end());
    return names;
  }

  /// A rank past those that saved takes the buffers of an earlier one.
  Source source() {
    Source source = source_of(manifest_, folder_.string());
    source.files = &files_;
    source.read_buffers = [this](const auto& /*wanted*/) {
      return read_buffers(
          files_.open(static_cast<std::size_t>(state_.context.rank) % states_.size()));
    };
    return source;
  }

  [[nodiscard]] int reader_of(std::size_t file) const {
    return static_cast<int>(file) % state_.context.world_size;
  }

  void restore_counts() const {
    StepCounts& counts = state_.counts;
    counts.applied = manifest_.step;
    counts.skips = manifest_.skips;
    counts.averaged = state_.context.has_ema() ? manifest_.ema_steps : 0;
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
  FileSet files_;
  std::vector<std::string> states_;
  Loader loader_;
};

}  // namespace shardopt::detail::checkpoint
