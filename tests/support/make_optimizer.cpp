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
  void discard_gradients() override { opt_.discard_gradients(); }
  void synchronize() override { opt_.synchronize(); }
  Values master_weight(so::ParamId param) override { return opt_.master_weight(param); }
  Values ema_weight(so::ParamId param) override { return opt_.ema_weight(param); }
  so::detail::NamedState named_state() override { return opt_.named_state(); }
  Values moment(so::ParamId param, std::string_view name) override {
    return opt_.moment(param, name);
  }

  [[nodiscard]] double loss_scale() const override { return opt_.loss_scale(); }
  [[nodiscard]] std::int64_t step_count() const override { return opt_.step_count(); }
  [[nodiscard]] const so::MemoryPlan& memory() const override { return opt_.memory(); }
  [[nodiscard]] const so::Model& model() const override { return opt_.model(); }
  [[nodiscard]] TestDevice& device() const override { return *device_; }

 private:
  std::vector<Values> take_snapshot(int root, bool ema) override {
    const so::Snapshot<T> copy = opt_.snapshot({.root = root, .ema = ema});
    std::vector<Values> all;
    if (!copy) return all;
    for (const so::ParamId param : model().params()) {
      const Readback readback = read(*device_, copy.weight(param));
      device_->finish();
      all.push_back(readback.values());
    }
    return all;
  }

  Lease open_forward(so::UnitId unit, bool ema) override {
    return wrap(opt_.forward(unit, {.ema = ema}));
  }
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

template <class Precision, class Rule>
std::unique_ptr<AnyOptimizer> wrap(so::DynamicOptimizer<Precision, Rule>&& opt,
                                   std::shared_ptr<TestDevice> device) {
  return std::make_unique<TypedOptimizer<so::DynamicOptimizer<Precision, Rule>>>(std::move(opt),
                                                                                 std::move(device));
}

template <class Visitor>
auto with_type(const Policies& policies, const Visitor& visitor) {
  const so::PolicyChoice choice{policies.stage, policies.precision, policies.offload};
  return policies.adam8bit ? so::with_optimizer_type<so::Fp16, so::Adam8bit>(choice, visitor)
                           : so::with_optimizer_type(choice, visitor);
}

}  // namespace

std::unique_ptr<AnyOptimizer> make_optimizer(const Policies& policies, so::Group& group,
                                             const so::Model& model, so::Options options,
                                             std::shared_ptr<TestDevice> device) {
  if (!device) device = cpu_machine().devices(1).front();
  options.device = device->device();
  return with_type(policies, [&]<class O>(std::type_identity<O>) -> std::unique_ptr<AnyOptimizer> {
    return wrap(O(group, model, options), std::move(device));
  });
}

so::MemoryPlan plan(const Policies& policies, const so::Model& model, const so::Options& options,
                    int ranks, const so::Topology& topology) {
  return with_type(policies, [&]<class O>(std::type_identity<O>) {
    return O::plan(model, options, ranks, topology);
  });
}

}  // namespace test
