// Forked children, such as a data loader's workers, and the end of the process.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <shardopt/detail/comm/processes/local_socket.hpp>
#include <shardopt/shardopt.hpp>

#include "support/checkpoints.hpp"
#include "support/counted_heap.hpp"

namespace test {
namespace {

/// The exit status of a child that runs `body`.
int status_of_child(const std::function<int()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    std::exit(body());  // NOLINT(concurrency-mt-unsafe)
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

TEST_CASE("a forked child has none of the state, gets an error, and can end the optimizer") {
  so::Model model;
  model.add_param(model.add_unit("unit"), "large", {1 << 23});
  const ScratchFolder run;
  std::optional group = so::single_rank_group();
  auto opt = make_optimizer({}, *group, model, {.threads = 2});
  opt->set_all(1);
  for (int lease = 0; lease < 2; ++lease) opt->contribute(model.params().front(), 1);
  opt->step();  // All its pages are now in use.
  save(*opt, run, {.background = true});
  const std::int64_t parent = process_bytes("RssAnon:");
  CHECK(status_of_child([&] {
          if (parent - process_bytes("RssAnon:") < opt->memory().device_bytes() * 9 / 10) return 2;
          try {
            opt->step();
          } catch (const so::GroupError& error) {
            opt.reset();
            group.reset();
            return std::string_view(error.what()).starts_with("a forked child") ? 0 : 3;
          }
          return 4;
        }) == 0);
  wait_for_save(*opt);
  CHECK(list_checkpoints(run).size() == 1);
}

TEST_CASE("a forked child keeps none of the sockets") {
  const so::detail::Descriptor socket = so::detail::processes::new_socket();
  const int number = socket.get();
  CHECK(status_of_child([&] { return fcntl(number, F_GETFD) < 0 ? 0 : 1; }) == 0);
  CHECK(fcntl(number, F_GETFD) >= 0);
}

TEST_CASE("a last background save that fails makes the exit status 1") {
  const ScratchFolder run;
  for (const rlim_t room : {rlim_t{1000}, rlim_t{1'000'000}}) {
    CHECK(status_of_child([&] {
            so::Group group = so::single_rank_group();
            const auto opt = make_optimizer({}, group, TwoUnits().model);
            opt->set_all(1);
            const rlimit limit{room, room};
            std::signal(SIGXFSZ, SIG_IGN);
            setrlimit(RLIMIT_FSIZE, &limit);
            save(*opt, run, {.background = true});
            return 0;
          }) == (room == 1000 ? 1 : 0));
  }
}

}  // namespace
}  // namespace test
