#include "support/checks.hpp"
#include "support/deferred_device.hpp"

namespace test {
namespace {

constexpr std::size_t units = 8;
constexpr std::int64_t unit_bytes = std::int64_t{1024} * 4;

/// Opens leases in `order` for two steps. Returns how many units had been gathered, in the second
/// step, by the time each lease was open. Barriers let the gathers that were started begin.
std::vector<std::int64_t> gathers_at_each_lease(const std::vector<std::size_t>& order,
                                                const so::Options& options = {}) {
  so::Model model;
  for (std::size_t unit = 0; unit < units; ++unit) {
    model.add_param(model.add_unit(std::to_string(unit)), std::to_string(unit), {1024});
  }
  std::vector<std::int64_t> gathers;
  train({2, {.stage = 3}, options, deferred_machine(WorkOrder::lazy)}, model,
        [&](TestOptimizer& opt, so::Group& group) {
          opt.set_all(1);
          std::int64_t& copied = counts_of(opt.device()).bytes_between_devices;
          for (int step = 0; step < 2; ++step) {
            copied = 0;
            if (group.rank() == 0) gathers.clear();
            for (const std::size_t unit : order) {
              const auto lease = opt.backward(model.units()[unit]);
              lease->ask_grad(model.params()[unit]);
              for (int round = 0; round < 3; ++round) group.barrier();
              if (group.rank() == 0) gathers.push_back(copied / unit_bytes);
            }
            opt.step();
          }
        });
  return gathers;
}

TEST_CASE("stage 3 gathers one unit ahead, in the order of the last step") {
  CHECK(gathers_at_each_lease({5, 2, 7, 0, 3}) == std::vector<std::int64_t>{2, 3, 4, 5, 5});
}

TEST_CASE("prefetch_depth sets how far ahead, and no unit is gathered twice for it") {
  using Counts = std::vector<std::int64_t>;
  const std::vector<std::size_t> order = {5, 2, 7, 0, 3, 1, 6, 4};
  CHECK(gathers_at_each_lease(order, {.prefetch_depth = 0}) == Counts{1, 2, 3, 4, 5, 6, 7, 8});
  CHECK(gathers_at_each_lease(order, {.prefetch_depth = 3}) == Counts{4, 5, 6, 7, 8, 8, 8, 8});
  CHECK(gathers_at_each_lease(order, {.prefetch_depth = 99}) == Counts(8, 8));
  // The lease itself takes one of the three buffers.
  CHECK(gathers_at_each_lease(order, {.max_open_leases = 1, .prefetch_depth = 3}) ==
        Counts{3, 4, 5, 6, 7, 8, 8, 8});
}

TEST_CASE("each unit of depth past the first is one more buffer in the plan") {
  so::Model model;
  for (const char* name : {"a", "b", "c", "d", "e", "f"})
    model.add_param(model.add_unit(name), name, {1024});
  const auto buffers = [&](int stage, int depth) {
    return plan({stage}, model, {.prefetch_depth = depth}, 2, {so::DeviceKind::cuda})
        .device.buffers;
  };
  CHECK(buffers(3, 0) == buffers(3, 1));
  CHECK(buffers(3, 3) == buffers(3, 1) + (2 * unit_bytes));
  CHECK(buffers(3, 99) == buffers(3, 1) + (3 * unit_bytes));
  CHECK(buffers(2, 3) == buffers(2, 1));
  check_error([&] { buffers(3, -1); }, {"prefetch_depth is -1"});
}

TEST_CASE("keep_gathered spares further units their second gather, up to the memory of stage 2") {
  so::Model model;
  for (int unit = 0; unit < 40; ++unit)
    model.add_param(model.add_unit(std::to_string(unit)), std::to_string(unit), {1024});
  const auto gathers = [&](std::int64_t kept) {
    std::int64_t count = 0;
    train({2, {.stage = 3}, {.keep_gathered = kept}, deferred_machine(WorkOrder::lazy)}, model,
          [&](TestOptimizer& opt, so::Group& group) {
            opt.set_all(1);
            for (const so::ParamId param : model.params()) (void)opt.weight(param);
            for (std::size_t left = model.params().size(); left > 0; --left)
              opt.contribute(model.params()[left - 1], 1);
            opt.step();
            if (group.rank() == 0)
              count = counts_of(opt.device()).bytes_between_devices / unit_bytes;
            group.barrier();
            CHECK(opt.weight(model.params().front()) == opt.master_weight(model.params().front()));
          });
    return count;
  };
  CHECK(gathers(0) == 80 - 3);
  CHECK(gathers((5 * 1024) + 1000) == 80 - 3 - 5);
  CHECK(gathers(1 << 30) > 80 - 20);  // Sharding saves the room of 20.
}

TEST_CASE("the last three units of forward stay gathered for backward") {
  CHECK(gathers_at_each_lease({0, 1, 2, 3, 4, 4, 3, 2, 1, 0}) ==
        std::vector<std::int64_t>{2, 3, 4, 5, 5, 5, 5, 6, 7, 7});
}

}  // namespace
}  // namespace test
