#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/layout/layout.hpp"
#include "shardopt/model.hpp"
#include "shardopt/options.hpp"

namespace shardopt::detail {

/// A ParamGroup, with all that it falls back to.
struct ResolvedGroup {
  /// Throws UsageError for a number out of range, or one that the rule would not read.
  ResolvedGroup(std::string its_name, ParamGroup as_given, const Options& options,
                const AnyRule& default_rule)
      : name(std::move(its_name)),
        given(std::move(as_given)),
        rule(given.rule ? given.rule : default_rule),
        adam(options.adam),
        schedule(given.schedule.value_or(options.schedule)) {
    try {
      text = rule.checked_text();
      take("lr", given.lr, adam.lr);
      take("beta1", given.beta1, adam.beta1);
      take("beta2", given.beta2, adam.beta2);
      take("eps", given.eps, adam.eps);
      take("weight_decay", given.weight_decay, adam.weight_decay);
      require_fraction("beta1", adam.beta1);
      require_fraction("beta2", adam.beta2);
      require_at_least("eps", adam.eps, 1e-37);
    } catch (const UsageError& error) {
      fail("{}{}", error.what(), where());
    }
    text = formatted("group '{}' = {}{}\n", name, text, given.schedule ? ", its own schedule" : "");
  }

  /// For the end of a message.
  [[nodiscard]] std::string where() const {
    return name.empty() ? "" : formatted(", in the group '{}'", name);
  }

  /// Whether `StepOptions::lr` passes it by.
  [[nodiscard]] bool has_own_rate() const { return !name.empty() && (given.lr || given.schedule); }

  std::string name;
  ParamGroup given;
  AnyRule rule;
  AdamOptions adam;
  Schedule schedule;
  /// One line, with all that the ranks must agree on.
  std::string text;

 private:
  void take(std::string_view option, std::optional<double> value, double& target) {
    if (!value) return;
    if (std::ranges::count(rule.info().ignored_options, option) > 0)
      fail("{} is set, but {} has none", option, rule.name());
    require_at_least(option, target = *value, 0);
    text += formatted(", {} {}", option, target);
  }
};

/// Neighbouring parameters of a segment that have one type of rule, and so share a kernel launch.
struct RuleRun {
  std::size_t rule = 0;
  std::size_t first_param = 0;
  /// With the padding up to the next run.
  Range range;
};

/// Which group and which rule each parameter has.
class GroupTable {
 public:
  /// Throws UsageError for a bad group, or a parameter that fits none or two.
  GroupTable(const Model& model, const Options& options, const AnyRule& default_rule,
             const Layout& layout) {
    if (!options.groups.contains("")) groups_.emplace_back("", ParamGroup(), options, default_rule);
    for (const auto& [name, group] : options.groups)
      groups_.emplace_back(name, group, options, default_rule);
    is_trained_.resize(groups_.size());
    for (const ParamId param : model.params()) add(model, param);
    if (rules_.empty()) rules_.push_back(groups_.front().rule.info());
    for (const SegmentLayout& segment : layout.segments) add_runs(layout, segment);
  }

  /// By name, so the default one comes first.
  [[nodiscard]] const std::vector<ResolvedGroup>& all() const { return groups_; }
  [[nodiscard]] std::size_t index_of(std::size_t param) const { return group_of_[param]; }
  [[nodiscard]] const ResolvedGroup& of(std::size_t param) const {
    return groups_[index_of(param)];
  }
  /// Whether it has a parameter that is not frozen.
  [[nodiscard]] bool is_trained(std::size_t group) const { return is_trained_[group]; }

  /// The types of rule that are in use, and which of them updates a trainable parameter.
  [[nodiscard]] const std::vector<RuleInfo>& rules() const { return rules_; }
  [[nodiscard]] std::size_t rule_of(std::size_t param) const { return rule_of_[param]; }
  [[nodiscard]] const std::vector<RuleRun>& runs(std::size_t segment) const {
    return runs_[segment];
  }

  [[nodiscard]] bool needs_matrices() const {
    return std::ranges::any_of(rules_, &RuleInfo::needs_matrices);
  }

  /// Throws UsageError, which starts with `asker`, if there is no such group.
  [[nodiscard]] std::size_t find(std::string_view name, std::string_view asker) const {
    const auto found = std::ranges::lower_bound(
        groups_, name, {}, [](const ResolvedGroup& group) { return std::string_view(group.name); });
    if (found == groups_.end() || found->name != name)
      fail("{} names the group '{}', which is not in Options::groups", asker, name);
    return static_cast<std::size_t>(found - groups_.begin());
  }

  /// `changed` has the same type of rule.
  void replace(std::size_t group, ResolvedGroup changed) { groups_[group] = std::move(changed); }

  /// Its parameters have most likely been forgotten, and would train with other settings.
  void require_none_empty() const {
    std::vector<bool> is_used(groups_.size());
    for (const std::size_t group : group_of_) is_used[group] = true;
    for (std::size_t group = 1; group < groups_.size(); ++group) {
      if (!is_used[group]) {
        fail("the group '{}' has no parameter. Name it in ParamOptions::group, or remove it",
             groups_[group].name);
      }
    }
  }

 private:
  [[nodiscard]] std::size_t choose(const Model& model, ParamId param) const {
    const std::string& name = model.name(param);
    if (const auto& named = model.options(param).group; named && !named->empty())
      return find(*named, formatted("'{}'", name));
    std::optional<std::size_t> chosen;
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      const auto& match = groups_[group].given.match;
      if (!match || !match(name, model.shape(param))) continue;
      if (chosen) {
        fail("the groups '{}' and '{}' both match '{}'", groups_[*chosen].name, groups_[group].name,
             name);
      }
      chosen = group;
    }
    return chosen.value_or(0);
  }

  void add(const Model& model, ParamId param) {
    const ResolvedGroup& group = groups_[group_of_.emplace_back(choose(model, param))];
    std::size_t& index = rule_of_.emplace_back();
    if (model.options(param).frozen) return;
    is_trained_[group_of_.back()] = true;
    const RuleInfo& rule = group.rule.info();
    if (rule.needs_matrices() && model.shape(param).size() < 2) {
      fail("'{}' has shape {}, but {} is for matrices{}. Put it into a group with another rule",
           model.name(param), to_string(model.shape(param)), rule.name, group.where());
    }
    if (rule.needs_matrices() && model.options(param).slice) {
      fail(
          "'{}' is a slice, but {} needs the whole matrix{}. Put it into a group with another rule",
          model.name(param), rule.name, group.where());
    }
    while (index < rules_.size() && !rules_[index].is_same_type(rule)) ++index;
    if (index == rules_.size()) rules_.push_back(rule);
  }

  void add_runs(const Layout& layout, const SegmentLayout& segment) {
    std::vector<RuleRun>& runs = runs_.emplace_back();
    for (const std::size_t param : segment.trainable_params) {
      const Range range = layout.params[param].range;
      if (range.empty() || (!runs.empty() && runs.back().rule == rule_of_[param])) continue;
      if (!runs.empty()) runs.back().range.end = range.begin;
      runs.push_back(
          {rule_of_[param], param, {range.begin, layout.shards * segment.trainable_shard}});
    }
  }

  std::vector<ResolvedGroup> groups_;
  std::vector<bool> is_trained_;
  std::vector<RuleInfo> rules_;
  // By parameter.
  std::vector<std::size_t> group_of_;
  std::vector<std::size_t> rule_of_;
  std::vector<std::vector<RuleRun>> runs_;
};

}  // namespace shardopt::detail
