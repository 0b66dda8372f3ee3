#include "support/any_optimizer.hpp"

#include <doctest/doctest.h>

#include <chrono>
#include <cstring>
#include <shardopt/run_ranks.hpp>

namespace test {

std::string to_string(const Policies& policies) {
  return fmt::format("stage {}, {}, offload {}{}", policies.stage, to_string(policies.precision),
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

float rounded(float value, so::DType type) {
  return with_element_type(type, [&]<class T>(T) { return static_cast<float>(T(value)); });
}

Values Readback::values() const {
  return with_element_type(type, [&]<class T>(T) {
    Values result(bytes->size() / sizeof(T));
    for (std::size_t i = 0; i < result.size(); ++i) {
      T element{};
      std::memcpy(&element, bytes->data() + (i * sizeof(T)), sizeof(T));
      result[i] = static_cast<float>(element);
    }
    return result;
  });
}

void AnyOptimizer::set_all(float value) {
  for (const so::ParamId param : model().params()) {
    set_weight(param, Values(static_cast<std::size_t>(model().shape(param).elements()), value));
  }
}

void AnyOptimizer::contribute(so::ParamId param, float value) {
  backward(model().unit(param))
      ->write_grad(param, Values(static_cast<std::size_t>(model().shape(param).elements()), value));
}

Values AnyOptimizer::weight(so::ParamId param) {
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
           const std::function<void(AnyOptimizer&, so::Group&)>& body) {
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
