#include <shardopt/shardopt.hpp>

#include "support/checks.hpp"
#include "support/deferred_device.hpp"
#include "support/reference.hpp"

namespace test {
namespace {

TEST_CASE("units that mix types match the reference, with the same bits under every policy") {
  const std::vector machines = {cpu_machine(), deferred_machine(WorkOrder::newest_first)};
  check_conformance(typed_script(1, 4), 1, all_policies(so::DType::fp16), machines);
  check_conformance(typed_script(1, 4), 2, all_lean_policies(), machines);
  check_conformance(typed_script(2, 4), 3, all_policies(so::DType::bf16), machines);
  check_conformance(typed_script(1, 2), 11, all_stages(so::DType::fp32), machines);
  Script hybrid = typed_script(2, 3);
  hybrid.options.shard_size = 2;
  check_conformance(hybrid, 4, {{2, so::DType::bf16}, {3, so::DType::bf16, Offload::cpu_all}},
                    machines);
}

TEST_CASE("a lease and a snapshot show each parameter in its own type, and in no other") {
  so::Model model;
  const so::UnitId unit = model.add_unit("block");
  const so::ParamId weight = model.add_param(unit, "weight", {600});
  const so::ParamId norm = model.add_param(unit, "norm", {600}, {.type = so::DType::fp32});
  const so::ParamId codes =
      model.add_param(unit, "codes", {600}, {.frozen = true, .type = so::DType::int8});
  constexpr float fine = 1 + 0x1p-20F;
  run_ranks(2, [&](so::Group& group) {
    so::Optimizer<so::Stage3, so::Bf16> opt(group, model, {});
    const Values values(600, fine);
    const std::vector<std::int8_t> given(600, -128);
    for (const so::ParamId param : {weight, norm}) opt.set_weight(param, {values.data(), {600}});
    check_error([&] { opt.set_weight(codes, {values.data(), {600}}); }, {"'codes'", "no int8"});
    opt.set_weight(codes, so::TensorView<const std::int8_t>(given.data(), {600}));
    {
      const auto lease = opt.backward(unit);
      CHECK(static_cast<float>(lease.weight(weight)[599]) == 1);
      CHECK(lease.weight<float>(norm)[599] == fine);
      CHECK(lease.weight<std::int8_t>(codes)[599] == -128);
      check_error([&] { (void)lease.weight(norm); }, {"'norm' is fp32, and not bf16"});
      check_error([&] { (void)lease.grad<float>(weight); }, {"'weight' is bf16"});
      lease.grad<float>(norm)[599] = fine;
    }
    CHECK(opt.step().grad_norm == fine);
    if (const auto copy = opt.snapshot()) {
      CHECK(copy.weight<std::int8_t>(codes)[599] == -128);
      check_error([&] { (void)copy.weight(codes); }, {"'codes' is int8"});
    }
  });
  check_error([&] { model.add_param(unit, "trained", {1}, {.type = so::DType::uint8}); },
              {"must be frozen"});
}

TEST_CASE("each type is planned at its own size") {
  constexpr std::int64_t size = 1 << 16;
  const auto planned = [&](const so::ParamOptions& options) {
    so::Model model;
    model.add_param(model.add_unit("unit"), "param", {size}, options);
    return so::Optimizer<so::Stage3, so::Bf16>::plan(model, {}, 4);
  };
  CHECK(planned({.frozen = true, .type = so::DType::uint8}).device.weights == size / 4);
  CHECK(planned({.type = so::DType::fp32}).device.weights == size);
  CHECK(planned({.type = so::DType::fp32}).device.master == 0);
  const so::MemoryPlan unrounded = planned({.frozen = true, .keeps_master = true});
  CHECK(unrounded.device_bytes() == planned({.frozen = true}).device_bytes());
  CHECK(unrounded.host.master == size);
}

}  // namespace
}  // namespace test
