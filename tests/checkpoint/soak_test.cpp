// Random runs that change hands. SHARDOPT_SEEDS="FIRST COUNT" picks the seeds.

#include <sstream>

#include "support/checkpoints.hpp"
#include "support/deferred_device.hpp"
#include "support/reference.hpp"

namespace test {
namespace {

class Soak {
 public:
  explicit Soak(std::uint64_t seed)
      : dice_(mix(seed, 1)),
        keeps_bits_(dice_.one_in(3)),
        script_(random_script(seed, keeps_bits_, 2 + static_cast<int>(dice_.below(15)))) {
    script_.options.loss_scale.minimum = 0x1p-16;  // Out of reach, as the reference has no floor.
    const bool adam8bit = keeps_bits_ && dice_.one_in(2);
    std::vector<Policies> choices =
        adam8bit ? all_8bit_policies() : all_policies(static_cast<so::DType>(dice_.below(3)));
    if (dice_.one_in(4)) choices = all_lean_policies(adam8bit);
    for (std::size_t end = 0; end < script_.steps.size();) {
      end = std::min(end + 1 + dice_.below(6), script_.steps.size());
      Leg leg = keeps_bits_ && !legs_.empty() ? legs_.front() : random_topology();
      leg.end = end;
      leg.policies = dice_.pick(choices);
      if (leg.shard_size > 0) leg.policies.stage = std::max(1, leg.policies.stage);
      legs_.push_back(leg);
    }
  }

  void check() {
    std::size_t first = 0;
    for (const Leg& leg : legs_) play_leg(std::exchange(first, leg.end), leg);
    const Leg& any = legs_.front();
    script_.options.shard_size = any.shard_size;
    if (keeps_bits_) check_same_bits(whole_, play(script_, any.ranks, any.policies, cpu_machine()));
    if (!any.policies.adam8bit)
      check_close(whole_, reference(script_, legs_), any.policies.precision);
  }

 private:
  int random_ranks() {
    if (dice_.one_in(100)) return 64;
    return 1 + static_cast<int>(dice_.below(dice_.one_in(8) ? 20 : 5));
  }

  Leg random_topology() {
    Leg leg{.ranks = random_ranks()};
    if (dice_.one_in(2)) return leg;
    leg.shard_size = 1 + static_cast<int>(dice_.below(static_cast<std::size_t>(leg.ranks)));
    while (leg.ranks % leg.shard_size != 0) --leg.shard_size;
    return leg;
  }

  /// Resumes, plays and saves. Half the jobs then go on until a rank throws, and that work is lost.
  void play_leg(std::size_t first, const Leg& leg) {
    Script script = script_;
    if (leg.end < script.steps.size() && dice_.one_in(2)) {
      const std::size_t step = leg.end + dice_.below(script.steps.size() - leg.end);
      script.stumble = {static_cast<int>(dice_.below(static_cast<std::size_t>(leg.ranks))), step,
                        dice_.below(script.steps[step].actions.size() + 1)};
    }
    script.options.shard_size = leg.shard_size;
    script.options.threads = static_cast<int>(dice_.below(3));
    const so::SaveOptions saving{.keep = 1 + dice_.below(2), .background = dice_.one_in(2)};
    const Machine machine =
        dice_.pick(std::array{cpu_machine(), cpu_machine(), deferred_machine(WorkOrder::lazy),
                              deferred_machine(WorkOrder::newest_first)});
    std::vector<Outcome> parts(static_cast<std::size_t>(leg.ranks));
    const auto job = [&] {
      train({leg.ranks, leg.policies, script.options, machine}, script.model,
            [&](TestOptimizer& opt, so::Group& group) {
              CHECK(resume(opt, run_).has_value() == (first > 0));
              parts[static_cast<std::size_t>(group.rank())] =
                  play_part(script, opt, group, first, leg.end);
              save(opt, run_, saving);
              if (script.stumble) play_part(script, opt, group, leg.end, script.steps.size());
            });
    };
    script.stumble ? check_error<std::domain_error>(job, {"stumbles"}) : job();

    const Outcome& part = parts.front();
    for (const Outcome& other : parts) check_same_bits(other, part);
    whole_.results.insert(whole_.results.end(), part.results.begin(), part.results.end());
    whole_.leased.insert(whole_.leased.end(), part.leased.begin(), part.leased.end());
    whole_.masters = part.masters;
    whole_.averages = part.averages;
  }

  Dice dice_;
  /// One topology and single contributions, for which all policies promise the same bits.
  bool keeps_bits_;
  Script script_;
  std::vector<Leg> legs_;
  ScratchFolder run_;
  Outcome whole_;
};

TEST_CASE("a run that is saved, crashed and resumed by random jobs matches the reference") {
  std::uint64_t first = 0;
  std::uint64_t count = full_run() ? 500 : 60;
  if (sampled_run()) count = 20;
  if (const char* given = std::getenv("SHARDOPT_SEEDS"))  // NOLINT(concurrency-mt-unsafe)
    REQUIRE(static_cast<bool>(std::istringstream(given) >> first >> count));
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    CAPTURE(seed);
    Soak(seed).check();
  }
}

TEST_CASE("64 ranks resume what 3 have saved, and 3 what 64 have") {
  const Script script = standard_script(2, 2);
  const Job few{3, {1, so::DType::fp16}};
  const Job many{64, {3, so::DType::fp16}};
  check_resumes(script, 1, few, {many});
  check_resumes(script, 1, many, {few, many});
}

}  // namespace
}  // namespace test
