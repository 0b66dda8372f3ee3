// A small CUDA trainer with its own kernels and stream. This file needs only a host compiler.

#include <exception>

#include "train.hpp"

namespace spirals {
namespace {

template <class Offload>
constexpr std::array by_stage = {train<so::Stage0, Offload>, train<so::Stage1, Offload>,
                                 train<so::Stage2, Offload>, train<so::Stage3, Offload>};

int run(const Flags& flags) {
  const auto stage = static_cast<std::size_t>(flags.stage);
  auto* trainer =
      flags.offload == "none" ? by_stage<so::NoOffload>[stage] : by_stage<so::CpuOffload>[stage];
  if (flags.offload == "cpu-all") trainer = train<so::Stage3, so::CpuOffloadAll>;
  const so::Model model = describe_model();
  launch::run(flags.ranks,
              [&](so::Group& host, int local_rank) { trainer(flags, model, host, local_rank); });
  return 0;
}

}  // namespace
}  // namespace spirals

int main(int argc, char** argv) try {
  const auto parsed = spirals::parse_flags(argc, argv);
  const auto* flags = std::get_if<spirals::Flags>(&parsed);
  return flags != nullptr ? spirals::run(*flags) : std::get<int>(parsed);
} catch (const std::exception& error) {
  fmt::print(stderr, "train_spirals: {}\n", error.what());
  return 1;
}
