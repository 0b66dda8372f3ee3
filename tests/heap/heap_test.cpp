#include <shardopt/shardopt.hpp>

#include "support/checkpoints.hpp"
#include "support/counted_heap.hpp"

namespace test {
namespace {

template <class Optimizer>
void take_step(Optimizer& opt, bool overflow) {
  const so::Model& model = opt.model();
  for (int micro = 0; micro < 2; ++micro) {
    for (const so::UnitId unit : model.units()) opt.forward(unit, {.ema = micro == 1}).end();
    for (const so::UnitId unit : model.units()) {
      const auto lease = opt.backward(unit);
      lease.grad(model.params(unit).front())[0] =
          so::float16(overflow ? HUGE_VALF : static_cast<float>(opt.loss_scale() / 65536));
    }
  }
  opt.step({.weight = 2});
}

TEST_CASE_TEMPLATE("a step allocates nothing, not even the first", Stage, so::Stage0, so::Stage1,
                   so::Stage2, so::Stage3) {
  const so::Model model = read_shapes("gpt2-small", 64);
  run_ranks(3, [&](so::Group& group) {
    so::Optimizer<Stage, so::Fp16, so::CpuOffload> opt(group, model,
                                                       {.max_grad_norm = 1,
                                                        .schedule = so::schedule::cosine(1, 9),
                                                        .ema = {.decay = 0.9},
                                                        .threads = 2});
    for (const so::ParamId param : model.params())
      opt.initialize(param, [](std::int64_t, std::span<float>) {});
    const std::int64_t before = allocated_bytes;
    for (int step = 0; step < 4; ++step) take_step(opt, step == 2);
    group.sum(1);
    const std::int64_t after = allocated_bytes;
    CHECK(after == before);
    CHECK(opt.step_count() == 3);
  });
}

TEST_CASE("nor does it with replicas, in a model of two parts") {
  const so::Model model = read_shapes("gpt2-small", 256);
  run_ranks(8, [&](so::Group& world) {
    so::Group data = world.split(world.rank() % 2);
    so::Optimizer<so::Stage3, so::Fp16> opt(
        data, model,
        {.ema = {.decay = 0.9}, .shard_size = 2, .model_parallel = world.split(world.rank() / 2)});
    for (const so::ParamId param : model.params())
      opt.initialize(param, [](std::int64_t, std::span<float>) {});
    const std::int64_t before = allocated_bytes;
    for (int step = 0; step < 3; ++step) take_step(opt, step == 1);
    const std::int64_t after = allocated_bytes;
    CHECK(after == before);
  });
}

TEST_CASE("nor does one with Muon, each tensor's norms and its timings") {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  model.add_param(unit, "matrix", {300, 520});
  model.add_param(unit, "bias", {300});
  run_ranks(2, [&](so::Group& group) {
    so::Optimizer<so::Stage3> opt(
        group, model, {.groups = {{"muon", {.rule = so::Muon(), .match = so::is_hidden_matrix}}}});
    for (const so::ParamId param : model.params())
      opt.initialize(param, [](std::int64_t, std::span<float>) {});
    const std::int64_t before = allocated_bytes;
    auto lease = opt.backward(unit);
    lease.grad(model.params().front())[0] = 1;
    lease.end();
    opt.step({.tensor_norms = true});
    const double waited = opt.timings().update;
    const std::int64_t after = allocated_bytes;
    CHECK(after == before);
    CHECK(waited > 0);
  });
}

TEST_CASE("a sixteenth of the Stable Diffusion 1.5 UNet allocates what was planned") {
  const so::Model model = read_shapes("sd15-unet", 16);
  // Names, layout and the like, which grow with the number of tensors and not with their size.
  const std::int64_t bookkeeping = 3000 * std::ssize(model.params());
  for (const int stage : {1, 2, 3}) {
    const Policies policies{stage, so::DType::bf16};
    const std::int64_t planned = plan(policies, model, {}, 6).device_bytes();
    REQUIRE(bookkeeping < planned / 50);
    run_ranks(6, [&](so::Group& group) {
      const std::int64_t before = allocated_bytes;
      const auto opt = make_optimizer(policies, group, model);
      // At stage 3, one rank allocates the weights of all.
      const auto allocated =
          static_cast<std::int64_t>(group.sum(static_cast<double>(allocated_bytes - before)) / 6);
      CHECK(allocated >= planned);
      CHECK(allocated < planned + bookkeeping);
    });
  }
}

TEST_CASE("the state's pages come as it is filled, so a whole model can go meanwhile") {
  so::Model model;
  const so::ParamId param = model.add_param(model.add_unit("unit"), "large", {1 << 23});
  std::optional group = so::single_rank_group();
  const auto resident = [] { return process_bytes("RssAnon:"); };
  const auto opt = make_optimizer({3}, *group, model);
  const std::int64_t before = resident();
  opt->initialize(param, [](std::int64_t, std::span<float>) {});
  opt->backward(model.unit(param))->ask_grad(param);
  opt->step();
  CHECK(resident() - before > opt->memory().device_bytes() * 8 / 10);
}

TEST_CASE("with initialize, no rank allocates room for a whole tensor at stage 3") {
  constexpr std::int64_t size = 1 << 24;
  so::Model model;
  const so::ParamId param =
      model.add_param(model.add_unit("large"), "large", {size}, {.frozen = true});
  train({4, {.stage = 3}}, model, [&](TestOptimizer& opt, so::Group&) {
    const std::int64_t before = allocated_bytes;
    opt.initialize(param, [](std::int64_t, std::span<float>) {});
    CHECK(allocated_bytes - before < 1 << 20);
  });
}

TEST_CASE("and all that a rank allocates to train a model is less than its fp32 weights") {
  so::Model model;
  for (int layer = 0; layer < 32; ++layer)
    model.add_param(model.add_unit(std::to_string(layer)), std::to_string(layer), {1 << 19});
  run_ranks(16, [&](so::Group& group) {
    const std::int64_t before = allocated_bytes;
    const auto opt = make_optimizer({3, so::DType::bf16}, group, model);
    for (const so::ParamId param : model.params())
      opt->initialize(param, [](std::int64_t, std::span<float>) {});
    CHECK(allocated_bytes - before < 4 * model.elements());
  });
}

TEST_CASE("files pass through a few MiB, and a background save takes one copy of the shard") {
  constexpr std::int64_t size = 1 << 24;
  so::Model model;
  const so::ParamId param = model.add_param(model.add_unit("large"), "large", {size});
  const ScratchFolder run;
  train({2, {3, so::DType::bf16}}, model, [&](TestOptimizer& opt, so::Group&) {
    opt.initialize(param, [](std::int64_t, std::span<float>) {});
    const auto allocated_by = [](const auto& work) {
      const std::int64_t before = allocated_bytes;
      work();
      return allocated_bytes - before;
    };
    constexpr std::int64_t bound = 4 << 20;
    CHECK(allocated_by([&] { save(opt, run); }) < bound);
    CHECK(allocated_by([&] { resume(opt, run); }) < bound);
    CHECK(allocated_by([&] { export_weights(opt, run / "model.safetensors"); }) < bound);
    CHECK(allocated_by([&] { load_weights(opt, run); }) < bound);
    CHECK(allocated_by([&] { save(opt, run, {.background = true}); }) < (12 * size / 2) + bound);
    const so::SaveOptions with_state{.state = std::string(size, 's')};
    CHECK(allocated_by([&] { save(opt, run, with_state); }) < bound);
    CHECK(allocated_by([&] { resume(opt, run); }) < (2 * size) + bound);  // One for each rank.
  });
}

TEST_CASE("memory that cannot be had is a MemoryError") {
  so::Model model;
  model.add_param(model.add_unit("vast"), "vast", {1 << 24, 1 << 24});
  check_error<so::MemoryError>([&] { train({}, model, [](TestOptimizer&, so::Group&) {}); },
                               {"cannot allocate", "PiB"});
}

}  // namespace
}  // namespace test
