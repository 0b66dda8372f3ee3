#pragma once

#include <doctest/doctest.h>

#include <cstdlib>
#include <initializer_list>
#include <shardopt/error.hpp>
#include <string>
#include <string_view>

#include "support/test_optimizer.hpp"

namespace test {

/// Checks that `call` throws an E whose message holds each of `parts`.
template <class E = so::UsageError, class Call>
void check_error(const Call& call, std::initializer_list<std::string_view> parts) {
  try {
    call();
    FAIL_CHECK("nothing was thrown; expected: ", std::string(*parts.begin()));
  } catch (const E& error) {
    const std::string message = error.what();
    for (const std::string_view part : parts) {
      CHECK_MESSAGE(message.find(part) != std::string::npos, '"', message, "\" lacks \"",
                    std::string(part), '"');
    }
  }
}

/// Whether `tools/run test --full` asked for the long form of the tests.
inline bool full_run() {
  return std::getenv("SHARDOPT_TEST_FULL") != nullptr;  // NOLINT(concurrency-mt-unsafe)
}

/// Whether a sweep of policies and devices may play only a sample, as under the sanitizers.
inline bool sampled_run() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  return std::getenv("SHARDOPT_TEST_SAMPLE") != nullptr && !full_run();
}

/// Two units of one parameter each, long enough to reach three ranks.
struct TwoUnits {
  static constexpr std::size_t size = 700;

  so::Model model;
  so::UnitId first = model.add_unit("first");
  so::UnitId second = model.add_unit("second");
  so::ParamId a = model.add_param(first, "a", {size});
  so::ParamId b = model.add_param(second, "b", {size});

  static Values all(float value) {
    Values values(size, value);
    return values;
  }
};

/// With these, the moment "exp_avg" is the gradient that the last update saw.
inline so::Options revealing_options() {
  so::Options options;
  options.adam.beta1 = 0;
  options.loss_scale = {.initial = 1, .dynamic = false};
  return options;
}

inline Values last_gradient(TestOptimizer& opt, so::ParamId param) {
  return opt.moment(param, "exp_avg");
}

}  // namespace test
