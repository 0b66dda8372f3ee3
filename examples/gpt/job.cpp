#include "job.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace gpt {
namespace {

Dimensions choose_dimensions(const Flags& flags, int vocabulary,
                             const std::map<std::string, so::Shape>& pretrained) {
  Dimensions sizes = flags.dimensions;
  sizes.vocabulary = vocabulary;
  sizes.context = flags.context;
  if (flags.init.empty()) return sizes;

  const std::string stem = pretrained.contains("wte.weight") ? "" : "transformer.";
  const auto shape_of = [&](const char* name) {
    const auto found = pretrained.find(stem + name);
    if (found != pretrained.end() && found->second.size() == 2) return found->second;
    throw std::runtime_error(
        fmt::format("'{}' is no GPT-2: it has no matrix {}", flags.init, name));
  };
  const so::Shape tokens = shape_of("wte.weight");
  if (tokens[0] != vocabulary) {
    throw std::runtime_error(
        fmt::format("'{}' has a vocabulary of {}, and the data one of {}. Give --data a file from "
                    "make_tokens.py",
                    flags.init, tokens[0], vocabulary));
  }
  sizes.context = static_cast<int>(shape_of("wpe.weight")[0]);
  if (flags.context > sizes.context) {
    throw std::runtime_error(fmt::format("--context {} is past the {} positions of '{}'",
                                         flags.context, sizes.context, flags.init));
  }
  sizes.width = static_cast<int>(tokens[1]);
  if (!flags.heads_given) sizes.heads = std::max(1, sizes.width / 64);
  sizes.layers = 0;
  while (pretrained.contains(fmt::format("{}h.{}.ln_1.weight", stem, sizes.layers))) ++sizes.layers;
  return sizes;
}

}  // namespace

Job::Job(Flags given, const std::map<std::string, so::Shape>& pretrained)
    : flags(std::move(given)),
      prefix(pretrained.contains("wte.weight") ? "transformer." : ""),
      corpus(flags.data, flags.context),
      parameters(choose_dimensions(flags, corpus.vocabulary(), pretrained)) {}

}  // namespace gpt
