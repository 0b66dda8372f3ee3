#include <cstring>
#include <shardopt/shardopt.hpp>

#include "support/any_optimizer.hpp"

namespace test {
namespace {

template <class T>
Readback read(TestDevice& device, const so::TensorView<const T>& view) {
  return {device.read(view.data(), static_cast<std::size_t>(view.size()) * sizeof(T)),
          so::dtype_of<T>};
}

template <class T, class Lease>
class TypedLease final : public AnyLease {
 public:
  TypedLease(Lease lease, TestDevice& device) : lease_(std::move(lease)), device_(device) {}

  Readback read_weight(so::ParamId param) override { return read(device_, lease_.weight(param)); }

  void ask_grad(so::ParamId param) override { (void)backward().grad(param); }

  void write_grad(so::ParamId param, const Values& values) override {
    Bytes bytes(values.size() * sizeof(T));
    for (std::size_t i = 0; i < values.size(); ++i) {
      const T element(values[i]);
      std::memcpy(bytes.data() + (i * sizeof(T)), &element, sizeof(T));
    }
    device_.write(backward().grad(param, so::overwrite).data(), bytes);
  }

  void end() override { lease_.end(); }

 private:
  so::BackwardLease<T>& backward() {
    if constexpr (std::same_as<Lease, so::BackwardLease<T>>) return lease_;
    throw std::logic_error("the test asked a forward lease for a gradient");
  }

  Lease lease_;
  TestDevice& device_;
};

template <class Optimizer>
class TypedOptimizer final : public AnyOptimizer {
 public:
  using T = typename Optimizer::compute_type;

  TypedOptimizer(Optimizer optimizer, std::shared_ptr<TestDevice> device)
      : device_(std::move(device)), opt_(std::move(optimizer)) {}

  void set_weight(so::ParamId param, const Values& values) override {
    opt_.set_weight(param, {values.data(), model().shape(param)});
  }
  void initialize(so::ParamId param, const so::Initializer& fill) override {
    opt_.initialize(param, fill);
  }
  Lease forward(so::UnitId unit) override { return wrap(opt_.forward(unit)); }
  void discard_gradients() override { opt_.discard_gradients(); }
  Values master_weight(so::ParamId param) override { return opt_.master_weight(param); }
  Values moment(so::ParamId param, std::string_view name) override {
    return opt_.moment(param, name);
  }

  std::vector<Values> snapshot(int root) override {
    const so::Snapshot<T> copy = opt_.snapshot({.root = root});
    std::vector<Values> all;
    if (!copy) return all;
    for (const so::ParamId param : model().params()) {
      const Readback readback = read(*device_, copy.weight(param));
      device_->finish();
      all.push_back(readback.values());
    }
    return all;
  }

  [[nodiscard]] double loss_scale() const override { return opt_.loss_scale(); }
  [[nodiscard]] std::int64_t step_count() const override { return opt_.step_count(); }
  [[nodiscard]] const so::MemoryPlan& memory() const override { return opt_.memory(); }
  [[nodiscard]] const so::Model& model() const override { return opt_.model(); }
  [[nodiscard]] TestDevice& device() const override { return *device_; }

 private:
  Lease open_backward(so::UnitId unit, bool last) override {
    return wrap(opt_.backward(unit, {.last = last}));
  }
  so::StepResult take_step(const so::StepOptions& options) override { return opt_.step(options); }

  template <class Kind>
  Lease wrap(Kind lease) {
    return std::make_unique<TypedLease<T, Kind>>(std::move(lease), *device_);
  }

  std::shared_ptr<TestDevice> device_;
  Optimizer opt_;
};

struct Factory {
  decltype(&so::Optimizer<so::Stage1>::plan) plan;
  std::unique_ptr<AnyOptimizer> (*make)(so::Group&, const so::Model&, const so::Options&,
                                        std::shared_ptr<TestDevice>);
};

template <class Optimizer>
std::unique_ptr<AnyOptimizer> make(so::Group& group, const so::Model& model,
                                   const so::Options& options, std::shared_ptr<TestDevice> device) {
  return std::make_unique<TypedOptimizer<Optimizer>>(Optimizer(group, model, options),
                                                     std::move(device));
}

template <class... Chosen>
constexpr Factory factory{so::Optimizer<Chosen...>::plan, make<so::Optimizer<Chosen...>>};

template <class Stage, class Offload>
Factory by_precision(so::DType precision) {
  if (precision == so::DType::fp32) return factory<Stage, so::Fp32, Offload>;
  if (precision == so::DType::fp16) return factory<Stage, so::Fp16, Offload>;
  return factory<Stage, so::Bf16, Offload>;
}

template <class Offload>
Factory by_stage(const Policies& policies) {
  if (policies.stage == 0) return by_precision<so::Stage0, Offload>(policies.precision);
  if (policies.stage == 1) return by_precision<so::Stage1, Offload>(policies.precision);
  if (policies.stage == 2) return by_precision<so::Stage2, Offload>(policies.precision);
  return by_precision<so::Stage3, Offload>(policies.precision);
}

Factory factory_for(const Policies& policies) {
  if (policies.offload == Offload::none) return by_stage<so::NoOffload>(policies);
  if (policies.offload == Offload::cpu) return by_stage<so::CpuOffload>(policies);
  return by_precision<so::Stage3, so::CpuOffloadAll>(policies.precision);
}

}  // namespace

std::unique_ptr<AnyOptimizer> make_optimizer(const Policies& policies, so::Group& group,
                                             const so::Model& model, so::Options options,
                                             std::shared_ptr<TestDevice> device) {
  if (!device) device = cpu_machine().devices(1).front();
  options.device = device->device();
  return factory_for(policies).make(group, model, options, std::move(device));
}

so::MemoryPlan plan(const Policies& policies, const so::Model& model, const so::Options& options,
                    int ranks, const so::Topology& topology) {
  return factory_for(policies).plan(model, options, ranks, topology);
}

}  // namespace test
