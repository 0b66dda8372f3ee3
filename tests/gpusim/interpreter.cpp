#include "interpreter.hpp"

#include <algorithm>
#include <numeric>

#include "fault.hpp"
#include "instructions.hpp"

namespace gpusim {
namespace {

/// The lanes of a warp that are at the same instruction.
struct Path {
  std::size_t next;
  Mask lanes;
};

/// Runs the path that is furthest behind, so that lanes which have branched apart meet again.
class WarpRunner {
 public:
  WarpRunner(const Kernel& kernel, Warp& warp, Mask lanes)
      : code_(kernel.code), warp_(warp), paths_{{0, lanes}} {}

  /// Runs until every lane has ended, or waits at a barrier.
  void run() {
    constexpr std::uint64_t patience = 200'000'000;
    for (std::uint64_t steps = 0; steps < patience; ++steps) {
      const auto path = std::ranges::find_if(paths_, [&](const Path& p) { return can_run(p); });
      if (path == paths_.end()) return require_all_at_barrier();
      const Path taken = *path;
      paths_.erase(path);
      step(taken);
    }
    fault("endless loop");
  }

  /// Null once the warp has ended.
  [[nodiscard]] const Instruction* barrier() const {
    return paths_.empty() ? nullptr : &code_[paths_[0].next];
  }

  /// For bar.red.or: whether any lane's predicate is set.
  [[nodiscard]] bool votes() const {
    if (barrier() == nullptr || barrier()->flow != Flow::barrier_or) return false;
    return lanes_where(barrier()->rows.back(), paths_[0].lanes) != 0;
  }

  void pass_barrier(bool vote) {
    if (barrier() == nullptr) return;
    if (barrier()->flow == Flow::barrier_or) warp_.rows[barrier()->rows[0]].fill(to_bits(vote));
    ++paths_[0].next;
  }

 private:
  static bool is_barrier(Flow flow) { return flow == Flow::barrier || flow == Flow::barrier_or; }

  [[nodiscard]] bool can_run(const Path& path) const {
    if (path.next >= code_.size()) fault("a kernel runs past its end");
    const Instruction& instruction = code_[path.next];
    if (instruction.flow != Flow::shuffle) return !is_barrier(instruction.flow);
    const auto members = static_cast<Mask>(
        warp_.rows[instruction.rows.back()][static_cast<unsigned>(std::countr_zero(path.lanes))]);
    return std::ranges::none_of(
        paths_, [&](const Path& p) { return &p != &path && (p.lanes & members) != 0; });
  }

  void require_all_at_barrier() const {
    if (paths_.size() > 1) fault("the lanes of a warp wait at different barriers or shuffles");
    if (barrier() != nullptr && barrier()->guard != 0) fault("a guarded barrier is not simulated");
  }

  [[nodiscard]] Mask lanes_where(std::size_t predicate, Mask lanes) const {
    Mask set = 0;
    for_each_lane(lanes, [&](unsigned lane) {
      set |= static_cast<Mask>(warp_.rows[predicate][lane] & 1U) << lane;
    });
    return set;
  }

  void step(Path path) {
    const Instruction& instruction = code_[path.next];
    Mask active = path.lanes;
    if (instruction.guard != 0) {
      active =
          lanes_where(instruction.guard, path.lanes) ^ (instruction.guard_negated ? path.lanes : 0);
    }
    if (instruction.handler != nullptr) instruction.handler(instruction, warp_, active);
    if (instruction.flow == Flow::branch) join({instruction.target, active});
    const bool leaves = instruction.flow == Flow::branch || instruction.flow == Flow::exit;
    join({path.next + 1, leaves ? path.lanes & ~active : path.lanes});
  }

  void join(Path path) {
    if (path.lanes == 0) return;
    const auto place = std::ranges::lower_bound(paths_, path.next, {}, &Path::next);
    if (place != paths_.end() && place->next == path.next) {
      place->lanes |= path.lanes;
    } else {
      paths_.insert(place, path);
    }
  }

  const std::vector<Instruction>& code_;
  Warp& warp_;
  /// In order of `next`.
  std::vector<Path> paths_;
};

void run_block(const Launch& launch, std::vector<Warp>& warps, SharedMemory& shared) {
  std::vector<WarpRunner> runners;
  runners.reserve(warps.size());
  for (unsigned first = 0; first < launch.threads; first += warp_size) {
    const Mask lanes = ~Mask{0} >> (warp_size - std::min(warp_size, launch.threads - first));
    runners.emplace_back(*launch.kernel, warps[first / warp_size], lanes);
  }
  shared.start_block();
  for (;;) {
    const Instruction* barrier = nullptr;
    for (WarpRunner& runner : runners) {
      runner.run();
      if (runner.barrier() == nullptr) continue;
      if (barrier != nullptr && barrier != runner.barrier())
        fault("the warps of a block wait at different barriers");
      barrier = runner.barrier();
    }
    if (barrier == nullptr) return;
    const bool vote = std::ranges::any_of(runners, &WarpRunner::votes);
    for (WarpRunner& runner : runners) runner.pass_barrier(vote);
    shared.pass_barrier();
  }
}

}  // namespace

Operation find_operation(std::string_view opcode) {
  static const Operations table = [] {
    Operations all = {{"bra", {nullptr, Flow::branch}},
                      {"bra.uni", {nullptr, Flow::branch}},
                      {"ret", {nullptr, Flow::exit}},
                      {"bar.sync", {nullptr, Flow::barrier}},
                      {"bar.red.or.pred", {nullptr, Flow::barrier_or}}};
    add_arithmetic(all);
    add_data_movement(all);
    return all;
  }();
  const auto found = table.find(opcode);
  if (found == table.end()) fault("PTX: unknown instruction {}", opcode);
  return found->second;
}

void run_kernel(const Launch& launch, std::span<const std::byte> parameters, Memory& memory) {
  // Kept between launches, which never overlap: fresh pages would cost more than a small kernel.
  static auto& scratch = *new std::map<const Kernel*, std::pair<std::vector<Warp>, SharedMemory>>();
  auto found = scratch.find(launch.kernel);
  if (found == scratch.end()) {
    found = scratch
                .try_emplace(launch.kernel, std::vector<Warp>(),
                             SharedMemory(launch.kernel->shared_bytes))
                .first;
  }
  auto& [warps, shared] = found->second;
  warps.resize((launch.threads + warp_size - 1) / warp_size,
               Warp{launch.kernel->rows, {}, &shared, &memory});

  for (unsigned first_thread = 0; Warp & warp : warps) {
    warp.parameters = parameters;
    warp.device = launch.device;
    std::iota(warp.rows[thread_index].begin(), warp.rows[thread_index].end(), first_thread);
    std::iota(warp.rows[lane_index].begin(), warp.rows[lane_index].end(), 0U);
    warp.rows[block_size].fill(launch.threads);
    warp.rows[grid_size].fill(launch.blocks);
    first_thread += warp_size;
  }
  for (unsigned block = launch.blocks; block-- > 0;) {
    for (Warp& warp : warps) warp.rows[block_index].fill(block);
    run_block(launch, warps, shared);
  }
}

}  // namespace gpusim
