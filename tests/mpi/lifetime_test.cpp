#include <sys/resource.h>

#include <csignal>
#include <shardopt/detail/comm/lost_save.hpp>
#include <shardopt/shardopt.hpp>

#include "mpi/world.hpp"
#include "support/checkpoints.hpp"

namespace test {
namespace {

TEST_CASE("a lease that outlives mpi::run gives errors, and its views stay readable") {
  const TwoUnits m;
  for (const so::mpi::GroupOptions& placement : all_placements()) {
    for (const int stage : {1, 3}) {
      std::optional<so::BackwardLease<float>> lease;
      so::TensorView<const float> view;
      const auto body = [&](so::Group& group) {
        so::DynamicOptimizer opt(group, m.model, {}, stage);
        for (const so::ParamId param : m.model.params()) {
          opt.initialize(param,
                         [](std::int64_t, std::span<float> all) { std::ranges::fill(all, 3); });
        }
        view = lease.emplace(opt.backward(m.first)).weight(m.a);
      };
      so::mpi::run(world(), body, placement);
      CHECK(Values(view.begin(), view.end()) == TwoUnits::all(3));
      check_error<so::GroupError>([&] { lease->end(); }, {"has ended"});
    }
  }
}

TEST_CASE("a lost background save is thrown by mpi::run, and else printed and noted for the exit") {
  const ScratchFolder own;
  const auto lose_a_save = [&](so::Group& group) {
    auto opt = make_optimizer({}, group, TwoUnits().model);
    opt->set_all(1);
    rlimit before{};
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit small{1000, before.rlim_max};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &small);
    save(*opt, own, {.background = true});
    opt.reset();
    setrlimit(RLIMIT_FSIZE, &before);
  };
  world();
  CHECK(stderr_of([&] {
          check_error<so::GroupError>([&] { so::mpi::run(MPI_COMM_SELF, lose_a_save); },
                                      {"background save"});
        }).empty());
  CHECK(stderr_of([&] {
          so::mpi::Group group(MPI_COMM_SELF);
          lose_a_save(group);
        }).starts_with("shardopt: the background save of rank 0 failed"));
  CHECK(so::detail::has_lost_save.exchange(false));
}

}  // namespace
}  // namespace test
