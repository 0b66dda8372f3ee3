#pragma once

// Where format 1, which version 0.1.0 wrote, differs from the later ones.

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/checkpoint/manifest.hpp"
#include "shardopt/detail/engine/buffers.hpp"

namespace shardopt::detail::checkpoint {

/// After the checksum of a manifest, where later formats have the order.
inline constexpr std::string_view format_1_first_key = R"("ema_steps":)";
inline constexpr std::string_view format_1_buffers = "attachment";

/// Format 1 has one rule, and lists the master weights before its slots and the EMA after them. A
/// moment could have the EMA's name, so that slot stays in the list.
inline void take_format_1_rule(SavedRule rule, Manifest& manifest) {
  manifest.order = SaveOrder::by_step(manifest.step);
  std::vector<SlotArray>& slots = manifest.rules.emplace_back(std::move(rule)).slots;
  if (std::erase(slots, SlotArray{std::string(slot::master)}) == 0)
    fail<FileError>("it lists no master weights");
  manifest.has_ema = !slots.empty() && slots.back() == SlotArray{std::string(slot::ema)};
}

/// A line "name [shape] type", with LibTorch's name for the type.
inline std::pair<std::string, Buffer> parse_format_1_buffer(std::string_view line) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 12> types = {
      {{"Float", "F32"},
       {"Double", "F64"},
       {"Half", "F16"},
       {"Long", "I64"},
       {"Int", "I32"},
       {"Short", "I16"},
       {"Char", "I8"},
       {"Byte", "U8"},
       {"Bool", "BOOL"},
       {"UInt16", "U16"},
       {"UInt32", "U32"},
       {"UInt64", "U64"}}};
  const std::size_t shape = line.rfind(" [");
  const std::size_t last = line.rfind(' ');
  std::string_view type = line.substr(last + 1);
  const bool is_complex = type.starts_with("Complex");
  if (is_complex) type.remove_prefix(7);
  const auto* known = std::ranges::find(types, type, &decltype(types)::value_type::first);
  if (shape == std::string_view::npos || known == types.end())
    fail<FileError>("the buffer '{}' cannot be read", shortened(line));
  const Json dimensions = parse_json(line.substr(shape, last - shape));
  Buffer buffer{std::string(known->second), parse_dimensions({dimensions, "a buffer's shape"})};
  if (is_complex) buffer.shape.push_back(2);
  return {std::string(line.substr(0, shape)), std::move(buffer)};
}

/// Format 1 has one tensor for all: a line for each buffer, an empty line, and then their values.
inline BufferMap parse_format_1_buffers(std::string_view bytes) {
  BufferMap buffers;
  if (bytes.empty()) return buffers;
  const std::size_t end = bytes.find("\n\n");
  if (end == std::string_view::npos) fail<FileError>("the list of buffers has no end");
  std::string_view values = bytes.substr(end + 2);
  for (std::size_t at = 0; at <= end; at = bytes.find('\n', at) + 1) {
    auto [name, buffer] = parse_format_1_buffer(bytes.substr(at, bytes.find('\n', at) - at));
    const auto size = static_cast<std::size_t>(stored_bytes({buffer.dtype, buffer.shape}));
    if (size > values.size()) fail<FileError>("the buffer '{}' is cut short", shortened(name));
    buffer.bytes = values.substr(0, size);
    values.remove_prefix(size);
    buffers.emplace(std::move(name), std::move(buffer));
  }
  return buffers;
}

}  // namespace shardopt::detail::checkpoint
