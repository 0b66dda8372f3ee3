#pragma once

// From the tree of modules to units and parameters.

#include <torch/nn/module.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/require.hpp"

namespace shardopt::detail::libtorch {

using Module = torch::nn::Module;

inline constexpr std::string_view root_name = "(root)";

struct NamedModule {
  std::string name;
  const Module* module = nullptr;
  /// From the root down to this module.
  std::vector<const Module*> lineage{};

  [[nodiscard]] std::string name_of(const std::string& member) const {
    return lineage.size() == 1 ? member : name + "." + member;
  }
};

/// Parents before children. A module that is registered twice is listed twice.
inline std::vector<NamedModule> list_modules(const Module& root) {
  std::vector<NamedModule> listed;
  std::vector<NamedModule> waiting{{std::string(root_name), &root, {&root}}};
  while (!waiting.empty()) {
    const NamedModule& parent = listed.emplace_back(waiting.back());
    waiting.pop_back();
    const auto children = parent.module->named_children();
    for (std::size_t index = children.size(); index-- > 0;) {
      const Module* child = children[index].value().get();
      waiting.push_back({parent.name_of(children[index].key()), child, parent.lineage});
      waiting.back().lineage.push_back(child);
    }
  }
  return listed;
}

struct NamedParam {
  torch::Tensor tensor;
  /// Several if it is tied.
  std::vector<std::string> names;
  /// The modules that enclose it under all its names, from the root down.
  std::vector<const Module*> lineage;
};

inline std::vector<NamedParam> list_params(const std::vector<NamedModule>& modules) {
  std::vector<NamedParam> params;
  std::map<const void*, std::size_t> seen;
  for (const NamedModule& owner : modules) {
    for (const auto& member : owner.module->named_parameters(false)) {
      const auto [found, is_new] = seen.emplace(member->unsafeGetTensorImpl(), params.size());
      if (is_new) params.push_back({member.value(), {}, owner.lineage});
      NamedParam& param = params[found->second];
      param.names.push_back(owner.name_of(member.key()));
      std::erase_if(param.lineage, [&](const Module* module) {
        return std::ranges::find(owner.lineage, module) == owner.lineage.end();
      });
    }
  }
  return params;
}

/// Two tensors over the same memory would each get their own copy, and drift apart.
inline void require_shardable(const std::vector<NamedParam>& params) {
  std::map<const void*, const NamedParam*> by_address;
  for (const NamedParam& param : params) {
    const torch::Tensor& tensor = param.tensor;
    if (!tensor.is_floating_point() || tensor.layout() != torch::kStrided) {
      fail("'{}' is no dense floating-point tensor. Register it as a buffer", param.names.front());
    }
    if (tensor.numel() == 0) continue;
    const auto [other, is_new] = by_address.emplace(tensor.const_data_ptr(), &param);
    if (is_new) continue;
    fail("'{}' and '{}' are two tensors that share memory. To tie them, register one tensor twice",
         other->second->names.front(), param.names.front());
  }
}

/// Compares the parts between dots. A `*` stands for any one part.
inline bool matches(std::string_view pattern, std::string_view name) {
  for (;;) {
    const std::string_view wanted = pattern.substr(0, pattern.find('.'));
    const std::string_view part = name.substr(0, name.find('.'));
    if (wanted != "*" && wanted != part) return false;
    if (wanted == pattern || part == name) return wanted == pattern && part == name;
    pattern.remove_prefix(wanted.size() + 1);
    name.remove_prefix(part.size() + 1);
  }
}

}  // namespace shardopt::detail::libtorch
