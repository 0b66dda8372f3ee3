#include "support/test_optimizer.hpp"

#include <doctest/doctest.h>

#include <chrono>
#include <cstring>
#include <filesystem>
#include <shardopt/shardopt.hpp>

namespace test {
namespace {

Readback read(TestDevice& device, const so::detail::Engine& engine, so::ParamId param,
              const void* data) {
  const std::int64_t bytes = engine.model().shape(param).elements() * size_of(engine.type(param));
  return {device.read(data, static_cast<std::size_t>(bytes)), engine.type(param)};
}

template <class Visitor>
auto with_type(const Policies& policies, const Visitor& visitor) {
  const so::PolicyChoice choice{policies.stage, policies.precision, policies.offload,
                                policies.lean};
  if (policies.adam8bit && policies.lean)
    return so::with_optimizer_type<so::Bf16Lean, so::Adam8bit>(choice, visitor);
  return policies.adam8bit ? so::with_optimizer_type<so::Fp16, so::Adam8bit>(choice, visitor)
                           : so::with_optimizer_type(choice, visitor);
}

}  // namespace

std::unique_ptr<TestOptimizer> make_optimizer(const Policies& policies, so::Group& group,
                                              const so::Model& model, so::Options options,
                                              std::shared_ptr<TestDevice> device) {
  if (!device) device = cpu_machine().devices(1).front();
  options.device = device->device();
  if (uses_disk(policies.offload) && options.offload_path.empty())
    options.offload_path = std::filesystem::temp_directory_path();
  return with_type(policies, [&]<class O>(std::type_identity<O>) {
    return std::make_unique<TestOptimizer>(O(group, model, options).untyped_engine(),
                                           std::move(device));
  });
}

so::MemoryPlan plan(const Policies& policies, const so::Model& model, const so::Options& options,
                    int ranks, const so::Topology& topology) {
  return with_type(policies, [&]<class O>(std::type_identity<O>) {
    return O::plan(model, options, ranks, topology);
  });
}

std::string to_string(const Policies& policies) {
  return fmt::format("stage {}, {}, offload {}{}", policies.stage,
                     policies.lean ? "bf16-lean" : to_string(policies.precision),
                     to_string(policies.offload), policies.adam8bit ? ", 8-bit" : "");
}

std::vector<Policies> all_stages(so::DType precision) {
  return {{0, precision}, {1, precision}, {2, precision}, {3, precision}};
}

std::vector<Policies> all_policies(so::DType precision) {
  std::vector<Policies> all = all_stages(precision);
  for (int stage = 0; stage <= 3; ++stage) all.push_back({stage, precision, Offload::cpu});
  all.push_back({3, precision, Offload::cpu_all});
  return all;
}

std::vector<Policies> all_8bit_policies() {
  std::vector<Policies> all = all_policies(so::DType::fp16);
  for (Policies& policies : all) policies.adam8bit = true;
  return all;
}

std::vector<Policies> all_lean_policies(bool adam8bit) {
  std::vector<Policies> all = all_policies(so::DType::bf16);
  for (Policies& policies : all) policies.adam8bit = adam8bit, policies.lean = true;
  return all;
}

Readback TestLease::read_weight(so::ParamId param) {
  return read(device_, engine_, param, weight_data(param));
}

void TestLease::write_grad(so::ParamId param, const Values& values) {
  device_.write(grad_data(param, true), to_bytes(values, engine_.type(param)));
}

std::vector<Values> TestOptimizer::snapshot(int root, bool ema) {
  const so::Snapshot<float> copy(engine_->snapshot({.root = root, .ema = ema}));
  std::vector<Values> all;
  if (!copy) return all;
  for (const so::ParamId param : model().params()) {
    const Readback readback = read(*device_, *engine_, param, copy.weight_data(param));
    device_->finish();
    all.push_back(readback.values());
  }
  return all;
}

void TestOptimizer::set_all(float value) {
  for (const so::ParamId param : model().params()) {
    set_weight(param, Values(static_cast<std::size_t>(model().shape(param).elements()), value));
  }
}

void TestOptimizer::contribute(so::ParamId param, float value) {
  backward(model().unit(param))
      ->write_grad(param, Values(static_cast<std::size_t>(model().shape(param).elements()), value));
}

Values TestOptimizer::weight(so::ParamId param) {
  const Readback readback = forward(model().unit(param))->read_weight(param);
  device().finish();
  return readback.values();
}

void run_ranks(int ranks, const std::function<void(so::Group&)>& body) {
  so::run_ranks(ranks, [&](so::Group& group) {
    group.set_timeout(std::chrono::minutes(1));
    body(group);
  });
}

void train(const Job& job, const so::Model& model,
           const std::function<void(TestOptimizer&, so::Group&)>& body) {
  const auto devices = job.machine.devices(job.ranks);
  run_ranks(job.ranks, [&](so::Group& threads) {
    std::exception_ptr thrown;
    {
      // Unwinding an INFO writes to a global of doctest's, and ranks would race for it.
      INFO(to_string(job.policies), " on ", job.machine.name, ", rank ", threads.rank(), " of ",
           job.ranks);
      try {
        const auto& device = devices[static_cast<std::size_t>(threads.rank())];
        so::Group group = device->join(threads);
        body(*make_optimizer(job.policies, group, model, job.options, device), group);
      } catch (...) {
        thrown = std::current_exception();
      }
    }
    if (thrown) std::rethrow_exception(thrown);
  });
}

}  // namespace test
