#pragma once

// Every policy combination behind one interface, so that each is compiled once for all tests.

#include <cstdint>
#include <functional>
#include <memory>
#include <shardopt/detail/named_state.hpp>
#include <shardopt/group.hpp>
#include <shardopt/memory_plan.hpp>
#include <shardopt/model.hpp>
#include <shardopt/numbers.hpp>
#include <shardopt/options.hpp>
#include <shardopt/policy_choice.hpp>
#include <shardopt/step.hpp>
#include <shardopt/topology.hpp>
#include <span>
#include <string>
#include <vector>

#include "support/test_device.hpp"

namespace test {

using Values = std::vector<float>;

using Offload = so::OffloadKind;

struct Policies {
  int stage = 1;
  so::DType precision = so::DType::fp32;
  Offload offload = Offload::none;
  /// Compiled for fp16 only.
  bool adam8bit = false;
};

std::string to_string(const Policies& policies);

/// The nine pairs of stage and offload.
std::vector<Policies> all_policies(so::DType precision);
/// The same for Adam8bit.
std::vector<Policies> all_8bit_policies();
/// The four stages, with no offload.
std::vector<Policies> all_stages(so::DType precision = so::DType::fp32);

/// A tensor that is on its way from a device.
struct Readback {
  std::shared_ptr<Bytes> bytes;
  so::DType type;

  [[nodiscard]] Values values() const;
};

class AnyLease {
 public:
  virtual ~AnyLease() = default;

  virtual Readback read_weight(so::ParamId param) = 0;
  /// Asks for the gradient with its zero fill, and writes nothing.
  virtual void ask_grad(so::ParamId param) = 0;
  virtual void write_grad(so::ParamId param, const Values& values) = 0;
  virtual void end() = 0;
};

class AnyOptimizer {
 public:
  using Lease = std::unique_ptr<AnyLease>;

  virtual ~AnyOptimizer() = default;

  virtual void set_weight(so::ParamId param, const Values& values) = 0;
  virtual void initialize(so::ParamId param,
                          const std::function<void(std::int64_t, std::span<float>)>& fill) = 0;
  Lease forward(so::UnitId unit, bool ema = false) { return open_forward(unit, ema); }
  Lease backward(so::UnitId unit, bool last = false) { return open_backward(unit, last); }
  so::StepResult step(const so::StepOptions& options = {}) { return take_step(options); }
  virtual void discard_gradients() = 0;
  virtual void synchronize() = 0;
  virtual Values master_weight(so::ParamId param) = 0;
  virtual Values ema_weight(so::ParamId param) = 0;
  virtual Values moment(so::ParamId param, std::string_view name) = 0;
  /// Empty on all ranks but `root`.
  std::vector<Values> snapshot(int root, bool ema = false) { return take_snapshot(root, ema); }
  virtual so::detail::NamedState named_state() = 0;
  [[nodiscard]] virtual double loss_scale() const = 0;
  [[nodiscard]] virtual std::int64_t step_count() const = 0;
  [[nodiscard]] virtual const so::MemoryPlan& memory() const = 0;
  [[nodiscard]] virtual const so::Model& model() const = 0;
  [[nodiscard]] virtual TestDevice& device() const = 0;

  /// Sets every element of every parameter.
  void set_all(float value);
  /// One backward lease that gives every element of `param` this gradient.
  void contribute(so::ParamId param, float value);
  /// Through a forward lease.
  Values weight(so::ParamId param);

 private:
  virtual Lease open_forward(so::UnitId unit, bool ema) = 0;
  virtual std::vector<Values> take_snapshot(int root, bool ema) = 0;
  virtual Lease open_backward(so::UnitId unit, bool last) = 0;
  virtual so::StepResult take_step(const so::StepOptions& options) = 0;
};

std::unique_ptr<AnyOptimizer> make_optimizer(const Policies& policies, so::Group& group,
                                             const so::Model& model, so::Options options = {},
                                             std::shared_ptr<TestDevice> device = nullptr);

so::MemoryPlan plan(const Policies& policies, const so::Model& model, const so::Options& options,
                    int ranks, const so::Topology& topology = {});

/// `so::run_ranks` with a timeout that a broken test does not take long to reach.
void run_ranks(int ranks, const std::function<void(so::Group&)>& body);

struct Job {
  int ranks = 2;
  Policies policies{};
  so::Options options{};
  Machine machine = cpu_machine();
};

/// Runs `body` on each rank with a new optimizer.
void train(const Job& job, const so::Model& model,
           const std::function<void(AnyOptimizer&, so::Group&)>& body);

/// `value` as it is after a trip through `type`.
float rounded(float value, so::DType type);

}  // namespace test
