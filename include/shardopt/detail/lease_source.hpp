#pragma once

#include <cstddef>

#include "shardopt/model.hpp"
#include "shardopt/options.hpp"

namespace shardopt::detail {

/// One open lease.
struct OpenLease {
  std::size_t unit = 0;
  const std::byte* weights = nullptr;
  bool backward = false;
  bool last = false;
  std::byte* gradients = nullptr;
  bool ema = false;
  /// With `ema`, this stands in for the trainable range of `weights`.
  const std::byte* averages = nullptr;
};

/// What a lease holds on to, whatever the policies.
class LeaseSource {
 public:
  [[nodiscard]] virtual const Model& model() const = 0;
  [[nodiscard]] virtual const Options& options() const = 0;

  [[nodiscard]] virtual const std::byte* weight(const OpenLease& lease, ParamId param) const = 0;
  virtual std::byte* gradient(const OpenLease& lease, ParamId param, bool overwrite) = 0;
  virtual void close(const OpenLease& lease, bool cut_short) noexcept = 0;
  virtual void throw_if_failed() = 0;

 protected:
  ~LeaseSource() = default;
};

}  // namespace shardopt::detail
