#include "corpus.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <stdexcept>

#include "random.hpp"

namespace gpt {
namespace {

namespace fs = std::filesystem;

std::string read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file || fs::is_directory(path)) {
    throw std::runtime_error(
        fmt::format("cannot read '{}': give --data a text file", path.string()));
  }
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

std::string read_own_text() {
  const fs::path root = SHARDOPT_SOURCE_DIR;
  std::string text = read_file(root / "README.md");
  std::set<fs::path> sorted;
  for (const char* folder : {"docs", "include"}) {
    for (const auto& entry : fs::recursive_directory_iterator(root / folder)) {
      const fs::path& path = entry.path();
      if (path.extension() == ".md" || path.extension() == ".hpp") sorted.insert(path);
    }
  }
  for (const fs::path& path : sorted) text += read_file(path);
  return text;
}

}  // namespace

Corpus::Corpus(const std::string& path, int length) : length_(length) {
  const std::string bytes = path.empty() ? read_own_text() : read_file(path);
  constexpr std::string_view magic =
      "shardopt tokens\n";  // Then the vocabulary and the tokens, as int32.
  const bool tokenised = bytes.starts_with(magic);
  if (tokenised) {
    tokens_.resize((bytes.size() - magic.size()) / sizeof(std::int32_t));
    const auto is_unknown = [&](std::int32_t token) { return token < 0 || token >= vocabulary_; };
    if (!tokens_.empty()) {
      std::memcpy(tokens_.data(), bytes.data() + magic.size(),
                  tokens_.size() * sizeof(std::int32_t));
      vocabulary_ = tokens_.front();
      tokens_.erase(tokens_.begin());
    }
    if (bytes.size() % sizeof(std::int32_t) != 0 || std::ranges::any_of(tokens_, is_unknown)) {
      throw std::runtime_error(fmt::format("'{}' is a damaged token file", path));
    }
  } else {
    for (const char byte : bytes) tokens_.push_back(static_cast<unsigned char>(byte));
  }
  if (std::ssize(tokens_) <= length) {
    throw std::runtime_error(fmt::format("'{}' has {} {}, but --context {} needs more than that",
                                         path, tokens_.size(), tokenised ? "tokens" : "bytes",
                                         length));
  }
}

Batch Corpus::batch(std::uint64_t seed, std::int64_t begin, std::int64_t end) const {
  Batch batch{length_};
  const auto length = static_cast<std::size_t>(length_);
  for (std::int64_t sequence = begin; sequence < end; ++sequence) {
    const std::size_t start =
        random_bits(~seed, static_cast<std::uint64_t>(sequence)) % (size() - length);
    for (std::size_t at = start; at < start + length; ++at) {
      batch.inputs.push_back(tokens_[at]);
      batch.targets.push_back(tokens_[at + 1]);
    }
  }
  return batch;
}

}  // namespace gpt
