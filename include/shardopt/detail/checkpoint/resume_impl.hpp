#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/collective.hpp"
#include "shardopt/detail/checkpoint/find_checkpoint.hpp"
#include "shardopt/detail/checkpoint/manifest_parts.hpp"
#include "shardopt/detail/checkpoint/restorer.hpp"

namespace shardopt::detail::checkpoint {

/// Tries checkpoints until one is whole. Its members are collective. Rank 0 chooses, so that all
/// take the same checkpoint whatever their view of the folder.
class Resumer {
 public:
  Resumer(StateDict& state, const Call& call, const Path& dir, const ResumeOptions& options)
      : state_(state),
        parts_(state.parts),
        call_(call),
        dir_(dir),
        options_(options),
        elsewhere_(names_of_other_parts()) {}

  std::optional<Resumed> run() {
    for (int replaced = 0; choose();) {
      const std::optional<std::string> damage = open();
      if (!damage) {
        parts_.together<FileError>(call_, [&] { restorer_->require_fit(); });
        Resumed resumed = restorer_->result(call_);
        resumed.damaged = std::move(damaged_);
        parts_.together<FileError>(call_, [&] {
          if (options_.check) options_.check(resumed);
        });
        restorer_->load(call_);
        return resumed;
      }
      if (was_replaced()) {
        if (++replaced < max_replacements) continue;
        fail<FileError>("another job keeps replacing the checkpoints in '{}' before they are read",
                        dir_.string());
      }
      if (leads() && !chosen_.damaged) history_of(state_)->damaged.insert(chosen_.order->sequence);
      if (!options_.fall_back) fail_with_advice(*damage);
      damaged_.push_back(chosen_.folder);
      faults_ += "\n  " + *damage;
    }
    if (damaged_.empty()) return std::nullopt;
    fail<FileError>("'{}' has no whole checkpoint to fall back to, and nothing was loaded:{}",
                    dir_.string(), shortened(faults_, 2000));
  }

 private:
  static constexpr int max_replacements = 8;

  [[nodiscard]] bool leads() const { return parts_.rank() == 0; }

  [[nodiscard]] std::set<std::string> names_of_other_parts() const {
    if (parts_.count() == 1) return {};
    const Model& model = state_.context.model;
    std::vector<std::string> mine;
    for (const SavedParam& param : list_params(model)) {
      mine.push_back(param.name);
      mine.insert(mine.end(), param.aliases.begin(), param.aliases.end());
    }
    std::set<std::string> names;
    for (int part = 0; part < parts_.count(); ++part) {
      for (const std::string& name : parts_.names_of(part, call_, mine)) {
        if (!model.find(name)) names.insert(name);
      }
    }
    return names;
  }

  [[nodiscard]] bool is_for_other_parts(const SavedParam& param) const {
    const auto is_own = [&](const std::string& name) {
      return state_.context.model.find(name).has_value();
    };
    return elsewhere_.contains(param.name) && std::ranges::none_of(param.aliases, is_own);
  }

  /// False if there is none left.
  bool choose() {
    chosen_ = {};
    parts_.together<FileError>(call_, [&] {
      if (!leads()) return;
      for (const ListedCheckpoint& each : find_lineage(dir_, options_.step)) {
        if (chosen_.folder.empty() && std::ranges::count(damaged_, each.folder) == 0)
          chosen_ = each;
      }
    });
    chosen_.folder = parts_.broadcast(call_, chosen_.folder.string());
    return !chosen_.folder.empty();
  }

  /// Returns the damage that it finds, and throws for what an older checkpoint would not mend.
  std::optional<std::string> open() {
    const Path path = chosen_.folder / manifest_name;
    std::string text;
    auto damage = parts_.try_together<FileError>(call_, [&] {
      if (!leads()) return;
      text = read_whole_file(path, max_manifest_bytes);
      if (!is_sealed(text)) parsing(path, [&] { return parse_manifest(text); });  // It says why.
    });
    if (damage) return damage;
    text = parts_.broadcast(call_, std::move(text));
    std::optional<Manifest> manifest;
    if (const auto unknown = parts_.try_together<FileError>(call_, [&] {
          manifest = parsing(path, [&] { return parse_manifest(std::exchange(text, {})); });
        })) {
      fail_with_advice(*unknown);
    }
    parts_.together<FileError>(call_, [&] {
      Manifest own = parsing(
          path, [&] { return manifest_for(std::move(*manifest), parts_.own(), parts_.count()); });
      std::erase_if(own.params, [&](const SavedParam& param) { return is_for_other_parts(param); });
      restorer_.emplace(state_, chosen_.folder, std::move(own), options_);
    });
    return parts_.try_together<FileError>(call_, [&] { restorer_->verify(); });
  }

  /// Whether a job that saves has removed the chosen checkpoint since, or saved its step again.
  bool was_replaced() {
    bool replaced = false;
    parts_.together<FileError>(call_, [&] {
      if (!leads()) return;
      const ListedCheckpoint now = look_at(chosen_.folder, chosen_.step);
      const bool is_another =
          now.order && chosen_.order && now.order->sequence != chosen_.order->sequence;
      std::error_code ignored;
      replaced = is_another || !exists(symlink_status(chosen_.folder, ignored));
    });
    return !parts_.broadcast(call_, replaced ? "replaced" : "").empty();
  }

  void fail_with_advice(const std::string& message) {
    parts_.together<FileError>(call_, [&] {
      if (!leads()) return;
      fail<FileError>(
          "{}\nNothing was loaded. To resume from an older checkpoint, pass its number as .step, "
          "or "
          "pass .fall_back to skip those that are damaged. Older steps: {}",
          message, list_steps(older_steps(chosen_.folder)));
    });
  }

  StateDict& state_;
  const ModelParts& parts_;
  const Call& call_;
  const Path& dir_;
  const ResumeOptions& options_;
  /// The names that other parts of the model have, and this one does not.
  std::set<std::string> elsewhere_;
  /// The other ranks know only its folder.
  ListedCheckpoint chosen_;
  std::optional<Restorer> restorer_;
  std::vector<Path> damaged_;
  std::string faults_;
};

SHARDOPT_FUNC std::optional<Resumed> resume(StateDict& state, const Path& dir,
                                            const ResumeOptions& options) {
  std::string given = formatted("{}{}{}", options.step ? formatted(", step {}", *options.step) : "",
                                options.fall_back ? ", fall_back" : "",
                                options.allow_missing ? ", allow_missing" : "");
  for (const std::string& name : options.skip) {
    if (!state.context.model.find(name))
      fail("resume: skip names '{}', and the model has no such parameter", name);
    given += formatted(", skip '{}'", name);
  }
  const Call call = file_call(state, "resume", dir, given);
  state.context.synchronize(call);
  finish_background(state, call);
  require_no_gradients(state, call, "resume");
  return Resumer(state, call, dir, options).run();
}

}  // namespace shardopt::detail::checkpoint
