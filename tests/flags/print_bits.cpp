// Trains for a few steps, and prints a hash of the master weights and the norms.
// All inputs are exact in any floating-point mode, so only the library can make the hash differ.

#include <shardopt/shardopt.hpp>

namespace so = shardopt;

namespace {

float input(std::int64_t index, std::int64_t salt) {
  const auto bits = static_cast<std::uint32_t>((index + (salt * 7919)) * 2654435761);
  // Some are so small that their squares are subnormal.
  const std::uint32_t exponent = index % 5 == 0 ? 70 : 126;
  return std::bit_cast<float>((bits & 0x807F'FFFFU) | (exponent << 23U));
}

void train(so::Group& group, const so::Model& model) {
  const so::ParamId param = model.params().front();
  so::Optimizer<so::Stage2, so::Bf16> opt(group, model, {.max_grad_norm = 1, .threads = 2});
  opt.initialize(param, [](std::int64_t first, std::span<float> values) {
    for (float& value : values) value = input(first++, 0);
  });
  std::uint64_t hash = 0;
  const auto absorb = [&](std::uint64_t bits) { hash = (hash * 1099511628211U) ^ bits; };
  for (int step = 0; step < 6; ++step) {
    auto lease = opt.backward(model.unit(param));
    const auto gradient = lease.grad(param);
    for (std::int64_t i = 0; i < gradient.size(); ++i) {
      gradient[i] = so::bfloat16(input(i, (step * 3) + group.rank() + 1));
    }
    if (step == 2) gradient[7].bits = 0x7FFF;
    lease.end();
    const so::StepResult result = opt.step();
    absorb(result.applied ? std::bit_cast<std::uint64_t>(result.grad_norm) : 1);
  }
  for (const float value : opt.master_weight(param)) absorb(std::bit_cast<std::uint32_t>(value));
  for (const float value : opt.moment(param, "exp_avg_sq"))
    absorb(std::bit_cast<std::uint32_t>(value));
  if (group.rank() == 0) fmt::print("{} steps, hash {:016x}\n", opt.step_count(), hash);
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): that fails the test
  so::Model model;
  model.add_param(model.add_unit("unit"), "weight", {100'003});
  so::run_ranks(3, [&](so::Group& group) { train(group, model); });
}
