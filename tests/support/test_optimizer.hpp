#pragma once

// The engine with its policies chosen at run time, and tensors as floats on any test device.

#include <cstdint>
#include <functional>
#include <memory>
#include <shardopt/group.hpp>
#include <shardopt/lease.hpp>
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

using Offload = so::OffloadKind;

struct Policies {
  int stage = 1;
  so::DType precision = so::DType::fp32;
  Offload offload = Offload::none;
  /// Compiled for fp16 and Bf16Lean only.
  bool adam8bit = false;
  bool lean = false;
};

std::string to_string(const Policies& policies);

/// The nine pairs of stage and offload.
std::vector<Policies> all_policies(so::DType precision);
/// The same for Adam8bit.
std::vector<Policies> all_8bit_policies();
/// The same for Bf16Lean.
std::vector<Policies> all_lean_policies(bool adam8bit = false);
/// The four stages, with no offload.
std::vector<Policies> all_stages(so::DType precision = so::DType::fp32);

/// A tensor that is on its way from a device.
struct Readback {
  std::shared_ptr<Bytes> bytes;
  so::DType type;

  [[nodiscard]] Values values() const { return to_values(*bytes, type); }
};

class TestLease : public so::detail::UntypedLease {
 public:
  TestLease(const std::shared_ptr<so::detail::Engine>& engine, TestDevice& device, so::UnitId unit,
            const so::detail::OpenLease& wanted)
      : UntypedLease(engine, unit, wanted), engine_(*engine), device_(device) {}

  Readback read_weight(so::ParamId param);
  /// Asks for the gradient with its zero fill, and writes nothing.
  void ask_grad(so::ParamId param) { (void)grad_data(param, false); }
  void write_grad(so::ParamId param, const Values& values);

 private:
  const so::detail::Engine& engine_;
  TestDevice& device_;
};

class TestOptimizer {
 public:
  using Lease = std::unique_ptr<TestLease>;

  TestOptimizer(std::shared_ptr<so::detail::Engine> engine, std::shared_ptr<TestDevice> device)
      : device_(std::move(device)), engine_(std::move(engine)) {}

  void set_weight(so::ParamId param, const Values& values, bool keep_ema = false) {
    engine_->set_weight(param, {values.data(), so::DType::fp32, model().shape(param)}, keep_ema);
  }
  void initialize(so::ParamId param,
                  const std::function<void(std::int64_t, std::span<float>)>& fill) {
    engine_->initialize(param, fill);
  }
  Lease forward(so::UnitId unit, bool ema = false) { return open(unit, {.ema = ema}); }
  Lease backward(so::UnitId unit, bool last = false) {
    return open(unit, {.backward = true, .last = last});
  }
  /// Its gradients count as scaled.
  so::StepResult step(const so::StepOptions& options = {}) {
    return (void)loss_scale(), engine_->step(options);
  }
  void discard_gradients() { engine_->discard_gradients(); }
  void synchronize() { engine_->synchronize(); }
  Values master_weight(so::ParamId param) { return engine_->master_weight(param); }
  Values ema_weight(so::ParamId param) { return engine_->ema_weight(param); }
  Values moment(so::ParamId param, std::string_view name) { return engine_->moment(param, name); }
  /// Empty on all ranks but `root`.
  std::vector<Values> snapshot(int root, bool ema = false);

  [[nodiscard]] double loss_scale() const { return engine_->loss_scale(); }
  [[nodiscard]] std::int64_t step_count() const { return engine_->step_count(); }
  [[nodiscard]] const so::MemoryPlan& memory() const { return engine_->memory(); }
  [[nodiscard]] const so::Model& model() const { return engine_->model(); }
  [[nodiscard]] so::detail::Engine& engine() const { return *engine_; }
  [[nodiscard]] TestDevice& device() const { return *device_; }
  [[nodiscard]] const std::shared_ptr<so::detail::Engine>& untyped_engine() const {
    return engine_;
  }

  /// Sets every element of every parameter.
  void set_all(float value);
  /// One backward lease that gives every element of `param` this gradient.
  void contribute(so::ParamId param, float value);
  /// Through a forward lease.
  Values weight(so::ParamId param);

 private:
  [[nodiscard]] Lease open(so::UnitId unit, const so::detail::OpenLease& wanted) const {
    return std::make_unique<TestLease>(engine_, *device_, unit, wanted);
  }

  std::shared_ptr<TestDevice> device_;
  std::shared_ptr<so::detail::Engine> engine_;
};

std::unique_ptr<TestOptimizer> make_optimizer(const Policies& policies, so::Group& group,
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
           const std::function<void(TestOptimizer&, so::Group&)>& body);

}  // namespace test
