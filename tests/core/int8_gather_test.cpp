#include "support/checks.hpp"
#include "support/deferred_device.hpp"
#include "support/gather_checks.hpp"

namespace test {
namespace {

TEST_CASE("leases show weights rounded to 8 bits, alike for any ranks, offload and device") {
  const Machine gpu = deferred_machine(WorkOrder::lazy);
  for (const so::DType precision : {so::DType::bf16, so::DType::fp16}) {
    for (const int ranks : {1, 2, 3, 11}) check_int8_gather({ranks, {3, precision}});
    check_int8_gather({4, {3, precision}, {.shard_size = 2}, gpu});
    check_int8_gather({2, {3, precision, Offload::cpu}, {}, gpu});
    check_int8_gather({4, {3, precision, Offload::cpu_all}, {.shard_size = 2}, gpu});
    check_int8_gather(
        {2, {3, precision}, {.keep_gathered = 1 << 20}, deferred_machine(WorkOrder::newest_first)});
  }
}

TEST_CASE("the same gradients give the same masters and averages as with exact gathers") {
  Script script = standard_script(2, 3);
  const Outcome exact = play(script, 3, {3, so::DType::bf16}, cpu_machine());
  script.options.gather = so::Gather::int8;
  const Outcome rounded = play(script, 3, {3, so::DType::bf16}, cpu_machine());
  CHECK(rounded.masters == exact.masters);
  CHECK(rounded.averages == exact.averages);
  CHECK(rounded.leased != exact.leased);
  script.delays = true;
  check_same_bits(
      play(script, 3, {3, so::DType::bf16, Offload::cpu}, deferred_machine(WorkOrder::lazy)),
      rounded);
}

TEST_CASE("8-bit gathers are refused where they would do nothing") {
  const TwoUnits m;
  const so::Options options{.gather = so::Gather::int8};
  check_error([&] { plan({2, so::DType::bf16}, m.model, options, 2); }, {"needs stage 3"});
  check_error([&] { plan({3, so::DType::fp32}, m.model, options, 2); }, {"16 bits"});
}

}  // namespace
}  // namespace test
