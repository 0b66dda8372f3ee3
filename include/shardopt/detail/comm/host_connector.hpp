#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/base/leak.hpp"
#include "shardopt/detail/comm/process_group.hpp"
#include "shardopt/group.hpp"

namespace shardopt::detail {

/// Owns a group and those that were split from it, and ends them. A rank stays until all have
/// departed, since another may yet read its state.
class HostConnector final : public Connector {
 public:
  /// `ended` is what a use of the group says after its end.
  explicit HostConnector(std::shared_ptr<ProcessGroup> group,
                         std::string_view ended = "this group has ended")
      : group_(std::move(group)), ended_(ended) {}

  ~HostConnector() override {
    group_->fork_guard.is_forked() ? leak(std::move(group_)) : leave_quietly();
  }

  static Group make_group(const std::shared_ptr<ProcessGroup>& group,
                          std::string_view ended = "this group has ended") {
    std::shared_ptr<HostConnector> connector;
    group->failing_together([&] { connector = std::make_shared<HostConnector>(group, ended); });
    return {group, connector};
  }
  /// Of a group that this class has made.
  static HostConnector& of(const Group& group) {
    return static_cast<HostConnector&>(*group.connector());
  }

  [[nodiscard]] Topology topology(const Options& options) const override {
    const Placement& placement = group_->transport().placement;
    if (options.device.kind() != DeviceKind::cpu && placement.kind != TransportKind::threads) {
      fail("Options::device is {}, but this group moves only host memory. Use cuda::Group over it",
           to_string(options.device));
    }
    return {options.device.kind(), placement.kind, placement.peers};
  }

  std::shared_ptr<Collectives> connect(const Call& call, DeviceContext& device,
                                       const CollectivesSpec& spec) override {
    return group_->transport().connect(*group_, call, device, spec);
  }

  /// It first ends the earlier ones that no rank uses any more.
  GroupParts split(const Call& call, const std::vector<int>& members) override {
    for (auto child = children_.begin(); child != children_.end();) {
      const bool is_used =
          std::ranges::count(group_->all_values<char>(call, child->use_count() > 1 ? 1 : 0), 1) > 0;
      if (!is_used) (*child)->leave();
      child = is_used ? std::next(child) : children_.erase(child);
    }
    children_.reserve(children_.size() + 1);
    const auto& child = children_.emplace_back(
        std::make_shared<HostConnector>(group_->transport().split(*group_, call, members), ended_));
    return {child->group_, child};
  }

  /// In all groups before it waits in any, so that a rank that is still at work in one hears of it.
  void announce_departure() {  // NOLINT(misc-no-recursion)
    if (!std::exchange(has_departed_, true)) group_->announce_departure();
    for (const auto& child : children_) child->announce_departure();
  }

  /// Collective, and the group's last call.
  void leave() {  // NOLINT(misc-no-recursion)
    if (group_->has_ended()) return;
    try {
      announce_departure();
      group_->throw_if_failed();
      group_->note(Call::departure());
      for (const auto& child : children_) child->leave();
      group_->await_agreement(group_->announced());
      group_->transport().finish(*group_);
    } catch (...) {
      group_->fail_with_current_exception();
      end();
      throw;
    }
    end();
  }

  /// For destructors. If an exception is passing, the other ranks hear of it.
  void leave_quietly() noexcept {
    try {
      if (!group_->has_ended() && std::uncaught_exceptions() > exceptions_) {
        group_->fail_with([&] {
          return formatted("rank {} {} and then threw an exception", group_->world_rank(),
                           group_->last_call().describe());
        });
      }
      leave();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the other ranks have been told
    }
  }

  /// Local.
  void end() noexcept {  // NOLINT(misc-no-recursion)
    for (const auto& child : children_) child->end();
    group_->end(ended_);
  }

 private:
  std::shared_ptr<ProcessGroup> group_;
  std::string_view ended_;
  std::vector<std::shared_ptr<HostConnector>> children_;
  int exceptions_ = std::uncaught_exceptions();
  bool has_departed_ = false;
};

}  // namespace shardopt::detail
