#pragma once

#include <cstddef>
#include <optional>

#include "shardopt/detail/kernels/host.hpp"
#include "shardopt/detail/kernels/jobs.hpp"
#include "shardopt/options.hpp"
#include "shardopt/rule/rule.hpp"

namespace shardopt::detail {

/// Borrows an update rule, and hides its type from the engine.
class AnyRule {
 public:
  template <RulePolicy Rule>
  explicit AnyRule(const Rule& rule)
      : kernel_(update_kernel<Rule>()), rule_(&rule), write_(write_as<Rule>) {}

  [[nodiscard]] const UpdateKernel& kernel() const { return kernel_; }

  /// Writes the ParamSetting of a parameter that takes `step`, or none.
  void write_setting(const AdamOptions& adam, const std::optional<ParamStep>& step,
                     std::byte* setting) const {
    write_(rule_, adam, step, setting);
  }

 private:
  template <class Rule>
  static void write_as(const void* rule, const AdamOptions& adam,
                       const std::optional<ParamStep>& step, std::byte* setting) {
    auto& typed = *reinterpret_cast<ParamSetting<Rule>*>(setting);
    typed.active = step.has_value();
    if (step) typed.coefficients = static_cast<const Rule*>(rule)->coefficients(adam, *step);
  }

  UpdateKernel kernel_;
  const void* rule_;
  void (*write_)(const void*, const AdamOptions&, const std::optional<ParamStep>&, std::byte*);
};

}  // namespace shardopt::detail
