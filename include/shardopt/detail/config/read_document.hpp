#pragma once

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <string>
#include <utility>

#include "shardopt/detail/config/document.hpp"
#include "shardopt/detail/config/hjson.hpp"
#include "shardopt/detail/files/text.hpp"

namespace shardopt::detail::config {

// NOLINTNEXTLINE(misc-no-recursion): Document bounds the depth, and with it what aliases expand to
inline void flatten(const YAML::Node& node, const std::string& key, int depth, Document& document) {
  if (node.IsScalar()) return document.add(key, node.Scalar(), node.Mark().line + 1);
  int index = 0;
  for (const auto& child : node) {
    const YAML::Node value = node.IsMap() ? child.second : YAML::Node(child);
    const std::string name = node.IsMap() ? child.first.Scalar() : std::to_string(index++);
    const int line = (node.IsMap() ? child.first : value).Mark().line + 1;
    flatten(value, document.child(key, name, depth + 1, line), depth + 1, document);
  }
}

/// Tells JSON from YAML by the first mark.
inline Document parse_document(std::string file, std::string text) {
  Document document(std::move(file));
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  if (HjsonParser(text, document).parse()) return document;
  try {
    const YAML::Node root = YAML::Load(text);
    if (root.IsMap()) flatten(root, "", 0, document);
  } catch (const YAML::Exception& error) {
    document.fail_at(error.mark.line + 1,
                     formatted("this is neither JSON nor YAML: {}", shortened(error.msg)));
  }
  return document;
}

inline Document read_document(const Path& path) {
  return parse_document(path.string(), read_text(path, max_file_bytes));
}

}  // namespace shardopt::detail::config
