#include <atomic>
#include <shardopt/detail/device/host_memory.hpp>

#include "support/checks.hpp"

namespace test {
namespace {

TEST_CASE("the trainer's allocator supplies the planned bytes, and gets them back") {
  const TwoUnits m;
  for (const Policies& policies : all_stages(so::DType::bf16)) {
    std::atomic<std::int64_t> held = 0;
    so::Options options = revealing_options();
    options.allocator = [&](std::int64_t bytes) -> std::shared_ptr<std::byte> {
      const so::detail::Allocation memory = so::detail::allocate_untouched(bytes);
      std::fill_n(memory.get(), bytes, so::detail::nan_byte);
      held += bytes;
      return {memory.get(), [&, memory, bytes](std::byte*) { held -= bytes; }};
    };
    train({2, policies, options}, m.model, [&](TestOptimizer& opt, so::Group&) {
      CHECK(held == 2 * opt.memory().device_bytes());
      opt.set_all(0);
      opt.contribute(m.a, 1);
      opt.step();
      CHECK(last_gradient(opt, m.a) == TwoUnits::all(1));
    });
    CHECK(held == 0);
  }
}

TEST_CASE("an allocator that has no room, or is misaligned, fails the set-up") {
  const TwoUnits m;
  run_ranks(2, [&](so::Group& group) {
    so::Options options;
    if (group.rank() == 1) options.allocator = [](std::int64_t) { return nullptr; };
    check_error<so::MemoryError>([&] { make_optimizer({}, group, m.model, options); },
                                 {"rank 1 cannot allocate", "the trainer's allocator"});
  });
  const so::Options options{.allocator = [](std::int64_t bytes) {
    const so::detail::Allocation memory = so::detail::allocate_untouched(bytes + 8);
    return std::shared_ptr<std::byte>(memory, memory.get() + 8);
  }};
  check_error<so::Error>(
      [&] { train({1, {}, options}, m.model, [](TestOptimizer&, so::Group&) {}); },
      {"no multiple of 256"});
}

}  // namespace
}  // namespace test
