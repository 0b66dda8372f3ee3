// Compiled only: a trainer may use the whole library from a .cu file.

#include <shardopt/cuda.hpp>

namespace so = shardopt;

so::StepResult take_a_step(so::Group& host, const so::Model& model, const so::Device& device) {
  so::cuda::Group group(host, device);
  so::Optimizer<so::Stage3, so::Bf16, so::CpuOffload> opt(group, model, {.device = device});
  const so::ParamId param = model.params().front();
  opt.initialize(param, [](std::int64_t, std::span<float>) {});
  auto lease = opt.backward(model.unit(param));
  (void)lease.grad(param);
  lease.end();
  return opt.step({.weight = opt.master_weight(param).size()});
}
