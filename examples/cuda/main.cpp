// A small CUDA trainer with its own kernels and stream. This file needs only a host compiler.

#include <exception>

#include "train.hpp"

namespace spirals {
namespace {

int run(const Flags& flags) {
  const so::PolicyChoice choice{flags.stage, so::DType::bf16, flags.offload};
  auto* trainer = so::with_optimizer_type<so::Bf16>(
      choice, []<class Optimizer>(std::type_identity<Optimizer>) { return &train<Optimizer>; });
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
