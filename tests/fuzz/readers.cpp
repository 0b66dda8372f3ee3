// libFuzzer targets for the file readers; FUZZ_READER picks one. Any input must end in a result or
// in an so::Error.

#include <cstdlib>
#include <shardopt/config.hpp>
#include <shardopt/detail/checkpoint/manifest_text.hpp>
#include <shardopt/detail/checkpoint/weight_files.hpp>
#include <shardopt/detail/config/resolver.hpp>

#include "model_file.hpp"

namespace {

namespace so = shardopt;
using namespace so::detail::checkpoint;

void safetensors(std::string_view bytes) {
  if (bytes.starts_with('{')) return void(parse_index(so::detail::as_utf8(std::string(bytes))));
  const std::int64_t length = json_length(bytes.substr(0, length_bytes), std::ssize(bytes));
  const Header header =
      parse_header(bytes.substr(length_bytes, static_cast<std::size_t>(length)), std::ssize(bytes));
  for (const auto& [name, tensor] : header.tensors) {
    if (tensor.bytes.begin < length_bytes + length || tensor.bytes.end > std::ssize(bytes))
      std::abort();
  }
}

/// Seals the text anew, or hardly any input would get past the checksum.
void manifest(std::string_view bytes) {
  const std::string text =
      bytes.ends_with('}') ? sealed(bytes.substr(bytes.find(',') + 1)) : std::string(bytes);
  const std::string written = to_text(parse_manifest(text));
  if (to_text(parse_manifest(written)) != written) std::abort();
}

void config(std::string_view bytes) {
  const auto document =
      so::detail::config::parse_document("input", so::detail::as_utf8(std::string(bytes)));
  for (const auto& entry : document.entries()) {
    if (entry.key.ends_with("config_file")) return;  // It must not open this machine's files.
  }
  const so::Config resolved =
      so::detail::config::Resolver(document, {}, {.lr = 1, .total_steps = 9}).result();
  if (to_string(resolved).empty()) std::abort();
  so::options_of(so::with_ranks(resolved, 2));
}

void table(std::string_view bytes) {
  command::make_model(command::parse_table(so::detail::as_utf8(std::string(bytes))).tensors);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  static const char* const chosen = std::getenv("FUZZ_READER");  // NOLINT(concurrency-mt-unsafe)
  static const auto reader = std::map<std::string, void (*)(std::string_view)>{
      {"safetensors", safetensors},
      {"manifest", manifest},
      {"config", config},
      {"table", table}}.at(chosen != nullptr ? chosen : "");
  reader({reinterpret_cast<const char*>(data), size});
  return 0;
} catch (const so::Error&) {
  return 0;
}
