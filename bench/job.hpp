#pragma once

// The training job that the benchmarks of the public interface share with peers/: no arithmetic,
// but every gradient is written in every step.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <shardopt/shardopt.hpp>

#include "beside_probe.hpp"

namespace bench {

/// On rank 0. Rank r has r + 1 times as much.
inline constexpr double gradient = 0x1p-10;

inline so::Options job_options(int threads) {
  return {.adam = {.lr = 0.125, .weight_decay = 0.5}, .max_grad_norm = 1, .threads = threads};
}

/// The file goes under TMPDIR.
inline so::Options disk_options() {
  so::Options options = job_options(1);
  options.offload_path = std::filesystem::temp_directory_path();
  return options;
}

template <class Optimizer>
void set_ones(Optimizer& opt) {
  for (const so::ParamId param : opt.model().params()) {
    opt.initialize(param, [](std::int64_t /*first*/, std::span<float> values) {
      std::ranges::fill(values, 1);
    });
  }
}

template <class Optimizer>
void forward_backward(Optimizer& opt, int rank) {
  const so::Model& model = opt.model();
  std::array<so::bfloat16, 768> row{};
  row.fill(so::bfloat16(static_cast<float>(gradient * (rank + 1))));
  for (const so::UnitId unit : model.units()) opt.forward(unit).end();
  for (auto unit = model.units().rbegin(); unit != model.units().rend(); ++unit) {
    const auto lease = opt.backward(*unit);
    for (const so::ParamId param : model.params(*unit)) {
      const auto view = lease.grad(param, so::overwrite);
      so::detail::Range{0, view.size()}.in_chunks(std::ssize(row), [&](so::detail::Range part) {
        std::memcpy(view.data() + part.begin, row.data(),
                    static_cast<std::size_t>(2 * part.size()));
      });
    }
  }
}

/// Takes the first step, in which Adam moves every weight by the rate.
template <class Optimizer>
void check_first_step(Optimizer& opt, const so::Group& group) {
  const so::Model& model = opt.model();
  forward_backward(opt, group.rank());
  require_answer(
      "the norm", opt.step().grad_norm,
      gradient * (group.size() + 1) / 2 * std::sqrt(static_cast<double>(model.elements())));
  for (const so::UnitId unit : model.units()) {
    const auto lease = opt.forward(unit);
    for (const so::ParamId param : model.params(unit)) {
      const auto weight = lease.weight(param);
      for (const std::int64_t index : {std::int64_t{0}, weight.size() - 1})
        require_answer("a weight", static_cast<float>(weight[index]), 1 - (0.125 * 0.5) - 0.125);
    }
  }
}

}  // namespace bench
